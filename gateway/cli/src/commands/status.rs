//! `bulkhead status`

use anyhow::{Result, bail};
use bulkhead_proto::gateway::v1 as pb;

use super::App;
use super::session::runtime_name;
use crate::json::{self, Word};
use crate::output::{self, Text};

/// Show the posture, the engine and the health of each service
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  bulkhead status --json\n\nIt fails unless every service is ready."
)]
pub struct Status;

impl Status {
    pub async fn run(self, app: &App) -> Result<()> {
        let mut service = app.connect().await?.status();
        let status = service.get_status(pb::GetStatusRequest {}).await?;
        let status = status.into_inner();
        let printed = if app.json {
            output::json(&json::status(&status))
        } else {
            describe(&status, &app.home.address()?).print()
        };
        if let Some(service) = status.services.iter().find(|service| !service.ready) {
            bail!("the {} is not ready: {}", service.name, service.problem);
        }
        printed
    }
}

fn describe(status: &pb::GetStatusResponse, address: &str) -> Text {
    let mut text = Text::default();
    text.field("Deployment", &status.deployment_id)
        .field("Address", address)
        .field("Version", &status.version)
        .field("Posture", status.posture().text())
        .field(
            "You",
            format!("{} ({})", status.operator, status.role().text()),
        )
        .field("Quorum", status.quorum);
    if let Some(engine) = &status.engine {
        let version = format!("{} (API {})", engine.version, engine.api_version);
        text.field("Engine", version)
            .field("Runtime", runtime_name(engine.default_runtime()));
    }
    if let Some(pool) = &status.pool {
        let entries = pool.groups.iter().map(|entry| {
            let (group, runtime) = (&entry.group, entry.runtime().text());
            format!("{group} ({runtime}) {}/{}", entry.ready, pool.size)
        });
        text.field("Warm pool", entries.collect::<Vec<_>>().join(", "));
    }
    for (ready, label) in [(true, "Ready"), (false, "Not ready")] {
        let services = status
            .services
            .iter()
            .filter(|service| service.ready == ready);
        let names: Vec<_> = services.map(|service| service.name.as_str()).collect();
        text.field(label, names.join(", "));
    }
    text
}
