use bulkhead_collector::{Upstream, serve};
use bulkhead_mesh::Service;

fn main() -> std::process::ExitCode {
    bulkhead_mesh::run(Service::Collector, async |mesh| {
        // A bad setting must not cost the dashboard its traces.
        let upstream = Upstream::from_env().unwrap_or_else(|error| {
            tracing::error!("nothing is forwarded: {error}");
            None
        });
        serve(mesh, upstream).await
    })
}
