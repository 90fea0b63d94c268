//! Builds sandboxes; the only holder of the Docker socket.
//!
//! A caller names a group and nothing else. `plan` reads the image, workspace and limits from
//! grants that this service has verified, `engine` turns them into a container and checks what it
//! got, and `sandboxes` runs each session's life.

mod api;
mod config;
mod engine;
mod error;
mod images;
mod leaves;
pub mod meter;
mod plan;
mod publish;
mod runtimes;
mod sandboxes;
mod store;

use bulkhead_enforcer::{Enforcer, Ledger, Outbox};
use bulkhead_mesh::Service::Gateway;
use bulkhead_mesh::{AccessTable, Database, Mesh};
use bulkhead_proto::isolator::v1::copier_service_server::CopierServiceServer;
use bulkhead_proto::isolator::v1::isolator_service_server::IsolatorServiceServer;
use tonic::service::Routes;

pub use config::{Config, HostPaths, PoolConfig};

use crate::sandboxes::Sandboxes;
use crate::store::Store;

#[rustfmt::skip]
pub const ACCESS: AccessTable = &[
    (Gateway, "/bulkhead.enforcer.v1.EnforcerService/Apply"),
    (Gateway, "/bulkhead.enforcer.v1.EnforcerService/DrainOutbox"),
    (Gateway, "/bulkhead.enforcer.v1.EnforcerService/ListActiveGrants"),
    (Gateway, "/bulkhead.isolator.v1.CopierService/StartCopier"),
    (Gateway, "/bulkhead.isolator.v1.CopierService/StopCopier"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/ClaimSandbox"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/CreateSandbox"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/GetEngine"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/GetSandbox"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/ListSandboxes"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/RemoveSandbox"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/ResolveImage"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/StartSandbox"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/StopSandbox"),
    (Gateway, "/bulkhead.isolator.v1.IsolatorService/WatchPool"),
];

/// Serves until shutdown. Running sandboxes outlive it, and the next run adopts them.
pub async fn serve(mesh: Mesh, config: Config) -> anyhow::Result<()> {
    let database = Database::open(&mesh.layout.state(mesh.service)).await?;
    let ledger = Ledger::open(&mesh, &database).await?;
    let outbox = Outbox::open(&database).await?;
    let store = Store::open(database, outbox.clone()).await?;
    let sandboxes = Sandboxes::open(&mesh, config, ledger.clone(), store).await?;

    let enforcing = sandboxes.clone();
    let enforcer = Enforcer::server(&mesh, ledger, outbox, move || {
        let sandboxes = enforcing.clone();
        async move { Ok(sandboxes.enforce().await?) }
    });
    let isolator = IsolatorServiceServer::new(api::Api(sandboxes.clone()));
    let copier = CopierServiceServer::new(api::Api(sandboxes.clone()));
    let routes = Routes::new(enforcer)
        .add_service(isolator)
        .add_service(copier);
    let served = mesh.serve(ACCESS, routes).await;
    sandboxes.close().await;
    served
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_rpc_has_a_row_in_the_access_table() {
        let packages = ["bulkhead.enforcer.v1", "bulkhead.isolator.v1"];
        bulkhead_testkit::assert_table_covers(super::ACCESS, &packages);
    }
}
