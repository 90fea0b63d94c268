use std::process::ExitCode;

use bulkhead_isolator::{Config, meter, serve};
use bulkhead_mesh::Service;

fn main() -> ExitCode {
    if let Some(exit) = meter::run_if_asked() {
        return exit;
    }
    bulkhead_mesh::run(Service::Isolator, async |mesh| {
        serve(mesh, Config::from_env()?).await
    })
}
