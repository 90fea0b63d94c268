//! `bulkhead usage`

use std::collections::BTreeMap;

use anyhow::Result;
use bulkhead_grants::GroupName;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::time::to_proto;
use jiff::Timestamp;

use super::{App, when};
use crate::lookup::{self, Prefix};
use crate::{json, output};

/// Report model requests and tokens, by session, group and model
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead usage --group dev-agent --since 7d
  bulkhead usage --per model

ESTIMATED counts the requests whose reply gave no usage, and which were charged an estimate.")]
pub struct Usage {
    /// Only this group's
    #[arg(long, short)]
    group: Option<GroupName>,
    /// Only this session's
    #[arg(long, value_name = "ID")]
    session: Option<Prefix>,
    /// Count from the start of this UTC day: a date, or a duration ago
    #[arg(long, value_name = "TIME", value_parser = when::parse)]
    since: Option<Timestamp>,
    /// Add up the rows of each session, group or model
    #[arg(long)]
    per: Option<Per>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Per {
    Session,
    Group,
    Model,
}

impl Usage {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect().await?;
        let request = pb::GetUsageRequest {
            session_id: lookup::session_filter(&client, self.session.as_ref()).await?,
            group: lookup::filter(self.group.as_ref()),
            start_time: self.since.map(to_proto),
        };
        let mut usage = client.audit().get_usage(request).await?.into_inner().usage;
        if let Some(per) = self.per {
            usage = totals(usage, per);
        }
        if app.json {
            return output::json(&usage.iter().map(json::usage).collect());
        }
        let header = [
            "SESSION",
            "GROUP",
            "MODEL",
            "REQUESTS",
            "INPUT",
            "OUTPUT",
            "ESTIMATED",
        ];
        let rows = usage.into_iter().map(|usage| {
            [
                usage.session_id,
                usage.group,
                usage.model,
                usage.requests.to_string(),
                usage.input_tokens.to_string(),
                usage.output_tokens.to_string(),
                usage.estimated_requests.to_string(),
            ]
        });
        output::table(header, rows, "No model requests.")
    }
}

fn totals(usage: Vec<pb::Usage>, per: Per) -> Vec<pb::Usage> {
    let mut totals = BTreeMap::new();
    for row in usage {
        let key = match per {
            Per::Session => [row.session_id, row.group, String::new()],
            Per::Group => [String::new(), row.group, String::new()],
            Per::Model => [String::new(), String::new(), row.model],
        };
        let [session_id, group, model] = key.clone();
        let total = totals.entry(key).or_insert(pb::Usage {
            session_id,
            group,
            model,
            ..Default::default()
        });
        for (sum, part) in [
            (&mut total.requests, row.requests),
            (&mut total.input_tokens, row.input_tokens),
            (&mut total.output_tokens, row.output_tokens),
            (&mut total.estimated_requests, row.estimated_requests),
        ] {
            *sum = sum.saturating_add(part);
        }
    }
    totals.into_values().collect()
}
