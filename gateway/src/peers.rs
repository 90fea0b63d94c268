//! The services that the gateway calls. Every call has a deadline.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_mesh::{Channel, Mesh, Service};
use bulkhead_proto::collector::v1::collector_service_client::CollectorServiceClient;
use bulkhead_proto::egress::v1::egress_service_client::EgressServiceClient;
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_proto::isolator::v1::copier_service_client::CopierServiceClient;
use bulkhead_proto::isolator::v1::isolator_service_client::IsolatorServiceClient;
use bulkhead_proto::keyvault::v1::keyvault_service_client::KeyvaultServiceClient;
use tokio::sync::Notify;
use tonic::{Response, Status};

use crate::error::{Error, Result};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The engine can be slow to start or remove a container.
const ISOLATOR_TIMEOUT: Duration = Duration::from_secs(120);
const COLLECTOR_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Peers {
    isolator: Peer,
    keyvault: Peer,
    proxy: Peer,
    collector: Peer,
}

pub struct Peer {
    pub service: Service,
    /// Notified when it may have missed a decision.
    pub stale: Notify,
    channel: Channel,
    timeout: Duration,
}

impl Peers {
    pub fn new(mesh: &Mesh) -> Arc<Self> {
        let peer = |service, timeout| Peer {
            service,
            stale: Notify::new(),
            channel: mesh.connect(service),
            timeout,
        };
        Arc::new(Self {
            isolator: peer(Service::Isolator, ISOLATOR_TIMEOUT),
            keyvault: peer(Service::Keyvault, CALL_TIMEOUT),
            proxy: peer(Service::EgressProxy, CALL_TIMEOUT),
            collector: peer(Service::Collector, COLLECTOR_TIMEOUT),
        })
    }

    /// The enforcers.
    pub fn all(&self) -> [&Peer; 3] {
        [&self.isolator, &self.keyvault, &self.proxy]
    }

    pub async fn isolator<T, F>(
        &self,
        call: impl FnOnce(IsolatorServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let peer = &self.isolator;
        let client = IsolatorServiceClient::new(peer.channel.clone());
        peer.reply(peer.timeout, call(client)).await
    }

    pub async fn copier<T, F>(
        &self,
        call: impl FnOnce(CopierServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let peer = &self.isolator;
        let client = CopierServiceClient::new(peer.channel.clone());
        peer.reply(peer.timeout, call(client)).await
    }

    pub async fn keyvault<T, F>(
        &self,
        call: impl FnOnce(KeyvaultServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let peer = &self.keyvault;
        let client = KeyvaultServiceClient::new(peer.channel.clone());
        peer.reply(peer.timeout, call(client)).await
    }

    pub async fn proxy<T, F>(
        &self,
        call: impl FnOnce(EgressServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let peer = &self.proxy;
        let client = EgressServiceClient::new(peer.channel.clone());
        peer.reply(peer.timeout, call(client)).await
    }

    pub async fn collector<T, F>(
        &self,
        call: impl FnOnce(CollectorServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let peer = &self.collector;
        let client = CollectorServiceClient::new(peer.channel.clone());
        peer.reply(peer.timeout, call(client)).await
    }
}

impl Peer {
    pub fn enforcer(&self) -> EnforcerServiceClient<Channel> {
        EnforcerServiceClient::new(self.channel.clone())
    }

    pub async fn reply<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        match tokio::time::timeout(timeout, call).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) => Err(Error::from_peer(self.service, &status)),
            Err(_) => Err(Error::Down(self.service)),
        }
    }
}

/// Makes one call to a peer: `call!(peers, isolator.get_engine(request)).await`.
macro_rules! call {
    ($peers:expr, $peer:ident.$rpc:ident($request:expr)) => {{
        let request = $request;
        $peers.$peer(move |mut client| async move { client.$rpc(request).await })
    }};
}
pub(crate) use call;
