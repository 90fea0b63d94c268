//! `bulkhead audit`

use anyhow::{Result, ensure};
use bulkhead_grants::GroupName;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::time::to_proto;
use jiff::Timestamp;

use super::{App, verify, when};
use crate::exit::BadUsage;
use crate::json;
use crate::lookup::{self, Prefix};
use crate::output::{self, BOLD, DIM, PLAIN, Text};

/// Read and verify the record of what happened
#[derive(clap::Subcommand)]
pub enum Command {
    List(List),
    /// Check the hash chain, and name the first bad record
    #[command(after_help = "Example:\n  bulkhead audit verify")]
    Verify,
}

/// Print records, oldest first
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead audit list --kind request.blocked --since 1h
  bulkhead audit list --session 3fa9 --follow
  bulkhead audit list --jsonl > audit.jsonl")]
pub struct List {
    /// Only this session's
    #[arg(long, value_name = "ID")]
    session: Option<Prefix>,
    /// Only this group's
    #[arg(long, short)]
    group: Option<GroupName>,
    /// Only this kind, such as change.approved, or this subject, such as change
    #[arg(long)]
    kind: Option<String>,
    /// From this time: RFC 3339, a UTC date, or a duration ago
    #[arg(long, value_name = "TIME", value_parser = when::parse)]
    since: Option<Timestamp>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = when::parse)]
    until: Option<Timestamp>,
    /// Begin with only the newest N matches
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    last: Option<u32>,
    /// Keep printing new records
    #[arg(long, short, conflicts_with = "until")]
    follow: bool,
    /// Print one JSON object a line
    #[arg(long)]
    jsonl: bool,
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        match self {
            Self::List(list) => list.run(app).await,
            Self::Verify => verify::run(app).await,
        }
    }
}

impl List {
    /// Records are printed as they come, since the log may be larger than memory.
    async fn run(self, app: &App) -> Result<()> {
        if let (Some(since), Some(until)) = (self.since, self.until) {
            ensure!(
                since <= until,
                BadUsage("--since is later than --until; swap them")
            );
        }
        let client = app.connect().await?;
        let request = pb::ReadRecordsRequest {
            session_id: lookup::session_filter(&client, self.session.as_ref()).await?,
            group: lookup::filter(self.group.as_ref()),
            kind: self.kind.unwrap_or_default().to_ascii_lowercase(),
            start_time: self.since.map(to_proto),
            end_time: self.until.map(to_proto),
            after_sequence: 0,
            before_sequence: 0,
            last: self.last.unwrap_or_default(),
            follow: self.follow,
        };
        let mut frames = client.audit().read_records(request).await?.into_inner();
        let (as_lines, mut any) = (self.jsonl, false);
        while let Some(frame) = frames.message().await? {
            for record in &frame.records {
                if as_lines {
                    output::json_text(&format!("{}\n", json::record(record)))?;
                } else if app.json {
                    let before = if any { ',' } else { '[' };
                    output::json_text(&format!("{before}\n  {}", json::record(record)))?;
                } else {
                    describe(record).print()?;
                }
                any = true;
            }
        }
        if app.json && !as_lines {
            return output::json_text(if any { "\n]\n" } else { "[]\n" });
        }
        if !any && !as_lines {
            output::note("No records match.");
        }
        Ok(())
    }
}

fn describe(record: &pb::AuditRecord) -> Text {
    let mut text = Text::default();
    text.span(
        DIM,
        format!("{:>6}  {}  ", record.sequence, when::exact(record.time)),
    )
    .span(BOLD, format!("{:<17}", record.kind));
    let subjects = [
        ("by", &record.operator),
        ("group", &record.group),
        ("session", &record.session_id),
    ];
    let details = record
        .details
        .iter()
        .map(|(key, value)| (key.as_str(), value));
    for (key, value) in subjects.into_iter().chain(details) {
        // Quoted, so that one value cannot pass for several.
        if value.contains([' ', '"']) {
            text.span(DIM, format!(" {key}="))
                .span(PLAIN, format!("{value:?}"));
        } else if !value.is_empty() {
            text.span(DIM, format!(" {key}=")).span(PLAIN, value);
        }
    }
    text.line(PLAIN, "");
    text
}
