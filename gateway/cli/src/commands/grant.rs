//! `bulkhead grant`

use anyhow::{Context, Result};
use bulkhead_client::Checked;
use bulkhead_grants::{Change, GrantId, GroupName};
use bulkhead_policy::describe;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::time::to_proto;

use super::{App, required, when};
use crate::client::Client;
use crate::json::{self, Word};
use crate::lookup::{self, Prefix};
use crate::output;

const SHORT_ID_DIGITS: usize = 12;
const LISTED_CHARS: usize = 120;

/// List and revoke what has been approved
#[derive(clap::Subcommand)]
pub enum Command {
    /// List the grants in force, oldest first
    #[command(after_help = "Example:\n  bulkhead grant list --group dev-agent --all")]
    List {
        /// Only this group's
        #[arg(long, short)]
        group: Option<GroupName>,
        /// Only those that reach this session: its own and its group's
        #[arg(long, value_name = "ID")]
        session: Option<Prefix>,
        /// Also list those that no longer count
        #[arg(long, short)]
        all: bool,
    },
    /// End a grant for good, in running sessions too
    #[command(after_help = "Example:\n  bulkhead grant revoke 3fa9.0")]
    Revoke {
        /// A change's id or its start, then a dot and the grant's number if it has several
        id: Prefix,
    },
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect_to_review().await?;
        match self {
            Self::List {
                group,
                session,
                all,
            } => {
                let filter = pb::ListGrantsRequest {
                    group: lookup::filter(group.as_ref()),
                    session_id: lookup::session_filter(&client, session.as_ref()).await?,
                    include_inactive: all,
                    ..Default::default()
                };
                print(app, read(&client, filter).await?)
            }
            Self::Revoke { id } => {
                let id = id.grant(&client).await?;
                let request = pb::RevokeGrantRequest { id: id.to_string() };
                let mut changes = client.changes();
                let reply =
                    output::with_progress("Revoking", changes.revoke_grant(request)).await?;
                let grant = required(reply.into_inner().grant)?;
                app.report(format!("Revoked grant {id}."), json::grant(&grant))
            }
        }
    }
}

/// A grant as its change's bytes have it.
pub struct Listed {
    pub id: GrantId,
    pub grant: pb::Grant,
    pub approved_by: Vec<String>,
}

impl Listed {
    pub fn short_id(&self) -> String {
        format!("{:.SHORT_ID_DIGITS$}.{}", self.id.change, self.id.index)
    }

    pub fn summary(&self) -> String {
        bulkhead_grants::text::excerpt(&self.grant.summary, LISTED_CHARS)
    }
}

pub async fn read(client: &Client, filter: pb::ListGrantsRequest) -> Result<Vec<Listed>> {
    let claims = client.list_grants(filter).await?;
    let ids: Vec<GrantId> = claims
        .iter()
        .map(|claim| claim.id.parse())
        .collect::<Result<_, _>>()?;
    let changes = client.changes_of(&ids).await?;
    let read = |(id, claim): (GrantId, pb::Grant)| {
        let unknown = || format!("the gateway lists grant {id}, and has no change that holds it");
        let Checked { change, progress } = changes.get(&id.change).with_context(unknown)?;
        Ok(Listed {
            grant: reread(change, &id, &claim).with_context(unknown)?,
            approved_by: progress.approved_by.clone(),
            id,
        })
    };
    ids.into_iter().zip(claims).map(read).collect()
}

/// Keeps only the state and the uses left from what the gateway says.
fn reread(change: &Change, id: &GrantId, claim: &pb::Grant) -> Option<pb::Grant> {
    let proposal = change.proposal();
    let grant = proposal.grants.get(id.index)?;
    Some(pb::Grant {
        id: id.to_string(),
        change_id: id.change.to_string(),
        state: claim.state,
        group: proposal.group.to_string(),
        session_id: lookup::filter(proposal.session.as_ref()),
        kind: grant.rule.kind().to_string(),
        summary: describe::rule(&grant.rule),
        rule_json: serde_json::to_string(&grant.rule).ok()?,
        expire_time: grant.expires_at.map(to_proto),
        uses_left: claim.uses_left,
    })
}

fn print(app: &App, grants: Vec<Listed>) -> Result<()> {
    if app.json {
        return output::json(
            &grants
                .iter()
                .map(|listed| json::grant(&listed.grant))
                .collect(),
        );
    }
    let header = ["ID", "GROUP", "SESSION", "STATE", "ENDS", "USES", "ALLOWS"];
    let rows = grants.iter().map(|listed| {
        [
            listed.short_id(),
            listed.grant.group.clone(),
            listed.grant.session_id.clone(),
            listed.grant.state().text().replace('_', " "),
            when::roughly(listed.grant.expire_time),
            lookup::filter(listed.grant.uses_left.as_ref()),
            listed.summary(),
        ]
    });
    output::table(header, rows, "No grants.")
}
