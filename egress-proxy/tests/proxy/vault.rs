//! A stand-in for the keyvault's two RPCs that the proxy calls.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_mesh::{AccessTable, Mesh, Service};
use bulkhead_proto::keyvault::v1 as pb;
use bulkhead_proto::keyvault::v1::keyvault_service_server::{
    KeyvaultService, KeyvaultServiceServer,
};
use bulkhead_testkit::eventually;
use futures::StreamExt;
use futures::channel::mpsc;
use futures::stream::BoxStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

const ACCESS: AccessTable = &[
    (
        Service::EgressProxy,
        "/bulkhead.keyvault.v1.KeyvaultService/LeaseSecret",
    ),
    (
        Service::EgressProxy,
        "/bulkhead.keyvault.v1.KeyvaultService/WatchRecalls",
    ),
];

type Recalls = mpsc::UnboundedSender<Result<pb::WatchRecallsResponse, Status>>;

pub struct Vault {
    /// What every lease gets.
    pub answer: Mutex<Result<String, Status>>,
    pub leases: AtomicUsize,
    /// While a test holds this, a lease that has read its value waits.
    pub gate: tokio::sync::Mutex<()>,
    /// `None` refuses watchers.
    watchers: Mutex<Option<Vec<Recalls>>>,
    acknowledged: AtomicUsize,
}

impl Vault {
    pub fn start(mesh: Mesh, secret: &str) -> Arc<Self> {
        let vault = Arc::new(Self {
            answer: Mutex::new(Ok(secret.to_owned())),
            leases: AtomicUsize::new(0),
            gate: tokio::sync::Mutex::default(),
            watchers: Mutex::new(Some(Vec::new())),
            acknowledged: AtomicUsize::new(0),
        });
        let routes = Routes::new(KeyvaultServiceServer::new(Served(vault.clone())));
        tokio::spawn(async move { mesh.serve(ACCESS, routes).await.unwrap() });
        vault
    }

    pub async fn rotate(&self, secret: &str) {
        *self.answer.lock().unwrap() = Ok(secret.to_owned());
        let before = self.acknowledged.load(Ordering::SeqCst);
        (self.watchers.lock().unwrap().iter().flatten()).for_each(recall);
        self.until_acknowledged(before + 1).await;
    }

    pub fn break_watch(&self) {
        *self.watchers.lock().unwrap() = None;
    }

    pub async fn until_acknowledged(&self, count: usize) {
        let done = async || (self.acknowledged.load(Ordering::SeqCst) >= count).then_some(());
        eventually("the recall is acknowledged", done).await;
    }
}

fn recall(watcher: &Recalls) {
    let _ = watcher.unbounded_send(Ok(pb::WatchRecallsResponse { recall: 1 }));
}

struct Served(Arc<Vault>);

macro_rules! keyvault {
    ($($unused:ident($request:ident) -> $response:ident;)*) => {
        #[tonic::async_trait]
        impl KeyvaultService for Served {
            type WatchRecallsStream = BoxStream<'static, Result<pb::WatchRecallsResponse, Status>>;

            async fn lease_secret(
                &self,
                _: Request<pb::LeaseSecretRequest>,
            ) -> Result<Response<pb::LeaseSecretResponse>, Status> {
                let answer = self.0.answer.lock().unwrap().clone();
                self.0.leases.fetch_add(1, Ordering::SeqCst);
                drop(self.0.gate.lock().await);
                Ok(Response::new(pb::LeaseSecretResponse { value: answer?.into() }))
            }

            async fn watch_recalls(
                &self,
                request: Request<Streaming<pb::WatchRecallsRequest>>,
            ) -> Result<Response<Self::WatchRecallsStream>, Status> {
                let (watcher, recalls) = mpsc::unbounded();
                recall(&watcher);
                let mut watchers = self.0.watchers.lock().unwrap();
                watchers.as_mut().ok_or(Status::unavailable("down"))?.push(watcher);
                let (vault, mut acknowledgements) = (self.0.clone(), request.into_inner());
                tokio::spawn(async move {
                    while let Some(Ok(_)) = acknowledgements.next().await {
                        vault.acknowledged.fetch_add(1, Ordering::SeqCst);
                    }
                });
                Ok(Response::new(recalls.boxed()))
            }

            $(async fn $unused(&self, _: Request<pb::$request>) -> Result<Response<pb::$response>, Status> {
                Err(Status::permission_denied("not for the proxy"))
            })*
        }
    };
}

keyvault! {
    create_session_key(CreateSessionKeyRequest) -> CreateSessionKeyResponse;
    get_session_key(GetSessionKeyRequest) -> GetSessionKeyResponse;
    destroy_session_key(DestroySessionKeyRequest) -> DestroySessionKeyResponse;
    set_secret(SetSecretRequest) -> SetSecretResponse;
    list_secrets(ListSecretsRequest) -> ListSecretsResponse;
    delete_secret(DeleteSecretRequest) -> DeleteSecretResponse;
    advance_audit_head(AdvanceAuditHeadRequest) -> AdvanceAuditHeadResponse;
    get_audit_head(GetAuditHeadRequest) -> GetAuditHeadResponse;
}
