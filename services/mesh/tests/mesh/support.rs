use std::fs;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_mesh::pki::Authority;
use bulkhead_mesh::{AccessTable, Channel, Layout, Mesh, Service, telemetry};
use bulkhead_proto::enforcer::v1 as pb;
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_proto::enforcer::v1::enforcer_service_server::{
    EnforcerService, EnforcerServiceServer,
};
use tempfile::TempDir;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

pub const SERVER: Service = Service::Keyvault;

/// `Apply` is served, but has no row.
const ACCESS: AccessTable = &[
    (
        Service::Gateway,
        "/bulkhead.enforcer.v1.EnforcerService/ListActiveGrants",
    ),
    (
        Service::Gateway,
        "/bulkhead.enforcer.v1.EnforcerService/DrainOutbox",
    ),
];

/// Identities for every service, in a temporary folder.
pub struct Site {
    pub layout: Layout,
    pub authority: Authority,
    pub probe: Arc<Probe>,
    _dir: TempDir,
}

impl Site {
    pub fn new() -> Self {
        telemetry::init();
        let dir = TempDir::new().unwrap();
        let site = Self {
            layout: Layout::new(dir.path()),
            authority: Authority::generate().unwrap(),
            probe: Arc::default(),
            _dir: dir,
        };
        fs::create_dir_all(site.layout.sockets(SERVER)).unwrap();
        site.issue_all();
        site
    }

    pub fn issue_all(&self) {
        for service in Service::MEMBERS {
            fs::create_dir_all(self.layout.identity(service)).unwrap();
            self.issue(service, service.name());
        }
    }

    pub fn issue(&self, service: Service, name: &str) {
        let identity = self.authority.issue(name).unwrap();
        fs::write(self.layout.identity_file(service), identity).unwrap();
    }

    pub fn mesh(&self, service: Service) -> Mesh {
        Mesh::new(service, self.layout.clone())
    }

    pub fn channel(&self, caller: Service) -> Channel {
        self.mesh(caller).connect(SERVER)
    }

    pub async fn serve(&self) -> (Mesh, JoinHandle<anyhow::Result<()>>) {
        let mesh = self.mesh(SERVER);
        let serving = mesh.clone();
        let routes = Routes::new(EnforcerServiceServer::from_arc(self.probe.clone()));
        let task = tokio::spawn(async move { serving.serve(ACCESS, routes).await });
        until(async || mesh.check_health(SERVER).await.is_ok()).await;
        (mesh, task)
    }
}

pub async fn until(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let poll = tokio::time::timeout(Duration::from_secs(60), poll);
    poll.await.expect("the condition comes true");
}

/// Makes the gateway's call, which answers with the server's trace id.
pub async fn call(channel: Channel) -> Result<String, Status> {
    let mut client = EnforcerServiceClient::new(channel);
    let reply = client.list_active_grants(pb::ListActiveGrantsRequest {});
    Ok(reply.await?.into_inner().grant_ids.concat())
}

/// A service whose `DrainOutbox` says that it has begun, then waits to be released.
#[derive(Default)]
pub struct Probe {
    pub begun: Notify,
    pub release: Notify,
}

#[tonic::async_trait]
impl EnforcerService for Probe {
    async fn apply(
        &self,
        _: Request<pb::ApplyRequest>,
    ) -> Result<Response<pb::ApplyResponse>, Status> {
        Ok(Response::new(pb::ApplyResponse::default()))
    }

    async fn list_active_grants(
        &self,
        _: Request<pb::ListActiveGrantsRequest>,
    ) -> Result<Response<pb::ListActiveGrantsResponse>, Status> {
        let grant_ids = vec![telemetry::trace_id()];
        Ok(Response::new(pb::ListActiveGrantsResponse { grant_ids }))
    }

    async fn drain_outbox(
        &self,
        _: Request<pb::DrainOutboxRequest>,
    ) -> Result<Response<pb::DrainOutboxResponse>, Status> {
        self.begun.notify_one();
        self.release.notified().await;
        Ok(Response::new(pb::DrainOutboxResponse::default()))
    }
}
