//! `StatusService`.

use std::time::Duration;

use bulkhead_grants::Posture;
use bulkhead_grants::operators::Role;
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::status_service_server::StatusService;
use bulkhead_proto::isolator::v1 as isolator;
use tonic::Request;

use super::{Api, Reply, open, reply};
use crate::error::{Error, Result};
use crate::peers::call;

const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);

#[tonic::async_trait]
impl StatusService for Api {
    async fn get_status(
        &self,
        request: Request<pb::GetStatusRequest>,
    ) -> Reply<pb::GetStatusResponse> {
        let (caller, _) = open(request)?;
        let deployment = self.changes.trust().await?.deployment;
        let (links, engine) = tokio::join!(self.links.health(), self.engine());

        let unseeded = "it is importing trust/seed, and waits for the keyvault";
        let own = (!self.changes.is_seeded()).then(|| unseeded.to_owned());
        let mut services = vec![health(Service::Gateway, own)];
        for (service, link) in links {
            let engine = engine
                .as_ref()
                .err()
                .filter(|_| service == Service::Isolator);
            services.push(health(
                service,
                link.as_ref().err().or(engine).map(ToString::to_string),
            ));
        }
        let posture = match deployment.posture {
            Posture::Hardened => pb::Posture::Hardened,
            Posture::Demo => pb::Posture::Demo,
        };
        let role = match caller.role {
            Role::Viewer => pb::Role::Viewer,
            Role::Operator => pb::Role::Operator,
        };
        reply(pb::GetStatusResponse {
            deployment_id: deployment.id.to_string(),
            posture: posture.into(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            operator: caller.name.to_string(),
            role: role.into(),
            quorum: deployment.quorum.get().try_into().unwrap_or(u32::MAX),
            engine: engine.ok().flatten(),
            services,
            pool: self.sessions.pool_status(),
        })
    }

    async fn resolve_image(
        &self,
        request: Request<pb::ResolveImageRequest>,
    ) -> Reply<pb::ResolveImageResponse> {
        let request = isolator::ResolveImageRequest {
            name: request.into_inner().name,
        };
        let id = call!(self.peers, isolator.resolve_image(request)).await?.id;
        reply(pb::ResolveImageResponse { id })
    }
}

impl Api {
    async fn engine(&self) -> Result<Option<pb::Engine>> {
        let asked = call!(
            self.peers,
            isolator.get_engine(isolator::GetEngineRequest {})
        );
        let reply = tokio::time::timeout(ENGINE_TIMEOUT, asked).await;
        Ok(reply.map_err(|_| Error::Down(Service::Isolator))??.engine)
    }
}

fn health(service: Service, problem: Option<String>) -> pb::ServiceHealth {
    pb::ServiceHealth {
        name: service.to_string(),
        ready: problem.is_none(),
        problem: problem.unwrap_or_default(),
    }
}
