//! `EnforcerService`: how decisions come in and audit events go out.

use std::time::Duration;

use bulkhead_mesh::Mesh;
use bulkhead_proto::enforcer::v1 as pb;
use bulkhead_proto::enforcer::v1::enforcer_service_server::{
    EnforcerService, EnforcerServiceServer,
};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::{Ledger, Outbox};

const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct Enforcer {
    ledger: Ledger,
    outbox: Outbox,
    shutdown: CancellationToken,
    act: Hook<Result<(), Status>>,
    flush: Hook<()>,
}

type Hook<T> = Box<dyn Fn() -> BoxFuture<'static, T> + Send + Sync>;

impl Enforcer {
    /// `act` ends whatever the grants no longer allow. Each `Apply` waits for it.
    pub fn server<F>(
        mesh: &Mesh,
        ledger: Ledger,
        outbox: Outbox,
        act: impl Fn() -> F + Send + Sync + 'static,
    ) -> EnforcerServiceServer<Self>
    where
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        Self::server_with_flush(mesh, ledger, outbox, act, || async {})
    }

    /// For a service whose events reach the outbox late. `flush` puts them there now, for a drain
    /// that will not wait.
    pub fn server_with_flush<F, G>(
        mesh: &Mesh,
        ledger: Ledger,
        outbox: Outbox,
        act: impl Fn() -> F + Send + Sync + 'static,
        flush: impl Fn() -> G + Send + Sync + 'static,
    ) -> EnforcerServiceServer<Self>
    where
        F: Future<Output = Result<(), Status>> + Send + 'static,
        G: Future<Output = ()> + Send + 'static,
    {
        EnforcerServiceServer::new(Self {
            ledger,
            outbox,
            shutdown: mesh.shutdown.clone(),
            act: Box::new(move || act().boxed()),
            flush: Box::new(move || flush().boxed()),
        })
    }
}

#[tonic::async_trait]
impl EnforcerService for Enforcer {
    async fn apply(
        &self,
        request: Request<pb::ApplyRequest>,
    ) -> Result<Response<pb::ApplyResponse>, Status> {
        let applied = self.ledger.apply(request.into_inner()).await;
        // Even when the ledger could not be written, its revocations hold and must be acted on.
        let acted = (self.act)().await;
        let refused = applied?;
        acted?;
        for (change, why) in &refused {
            tracing::warn!(change, why, "refused a change");
        }
        Ok(Response::new(pb::ApplyResponse { refused }))
    }

    async fn list_active_grants(
        &self,
        _: Request<pb::ListActiveGrantsRequest>,
    ) -> Result<Response<pb::ListActiveGrantsResponse>, Status> {
        // Trust files that cannot be read show here as no grants.
        let _ = self.ledger.trust().await;
        let grants = self.ledger.grants().await?;
        let active = grants.all().filter(|held| held.is_active());
        let grant_ids = active.map(|held| held.id().to_string()).collect();
        Ok(Response::new(pb::ListActiveGrantsResponse { grant_ids }))
    }

    async fn drain_outbox(
        &self,
        request: Request<pb::DrainOutboxRequest>,
    ) -> Result<Response<pb::DrainOutboxResponse>, Status> {
        let pb::DrainOutboxRequest {
            stored_sequence,
            wait,
        } = request.into_inner();
        self.outbox.forget(stored_sequence).await?;
        if !wait {
            (self.flush)().await;
        }

        // Taken before the read, so that an event between the two still wakes this call.
        let recorded = self.outbox.recorded();
        let (mut events, mut more) = self.outbox.after(stored_sequence).await?;
        if events.is_empty() && wait && self.ledger.is_caught_up() {
            self.shutdown
                .run_until_cancelled(tokio::time::timeout(LONGEST_WAIT, recorded))
                .await;
            (events, more) = self.outbox.after(stored_sequence).await?;
        }
        Ok(Response::new(pb::DrainOutboxResponse {
            events,
            more,
            caught_up: self.ledger.is_caught_up(),
        }))
    }
}
