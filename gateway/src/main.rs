use std::process::ExitCode;

use bulkhead_gateway::Settings;
use bulkhead_mesh::Service;

fn main() -> ExitCode {
    bulkhead_mesh::run(Service::Gateway, async |mesh| {
        let settings = Settings::from_env()?;
        let listener = settings.listen().await?;
        bulkhead_gateway::serve(mesh, settings, listener).await
    })
}
