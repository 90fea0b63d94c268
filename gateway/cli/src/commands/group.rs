//! `bulkhead group`

use anyhow::Result;
use bulkhead_proto::gateway::v1 as pb;
use serde_json::json;

use super::App;
use crate::output;

/// List the named agent configurations
#[derive(clap::Subcommand)]
pub enum Command {
    /// List groups. Approving a change for a new name creates one
    #[command(after_help = "Example:\n  bulkhead group list")]
    List,
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        let mut changes = app.connect().await?.changes();
        let reply = changes.list_groups(pb::ListGroupsRequest {}).await?;
        let names = reply
            .into_inner()
            .groups
            .into_iter()
            .map(|group| group.name);
        if app.json {
            return output::json(
                &names
                    .map(|name| json!({ "id": name, "name": name }))
                    .collect(),
            );
        }
        let if_empty = "No groups. Propose one with `bulkhead change submit`.";
        output::table(["NAME"], names.map(|name| [name]), if_empty)
    }
}
