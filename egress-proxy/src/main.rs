use bulkhead_egress_proxy::{OwnPorts, serve};
use bulkhead_mesh::Service;

fn main() -> std::process::ExitCode {
    bulkhead_mesh::run(Service::EgressProxy, async |mesh| {
        serve(mesh, OwnPorts::from_env()?).await
    })
}
