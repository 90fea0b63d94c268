//! The audit log: a page at a time from its end, and news of its growth.

use std::collections::VecDeque;
use std::time::Duration;

use axum::extract::{Query, State};
use bulkhead_proto::gateway::v1 as pb;
use serde::Deserialize;
use serde_json::{Value, json};

use super::PAGE;
use crate::Gateway;
use crate::reply::{Error, Reply, Result, time, timestamp};

/// The longest that a page waits for news. It then looks again at what leaves no record.
const LONG_POLL: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    session: String,
    group: String,
    kind: String,
    /// In seconds since 1970.
    from: Option<i64>,
    to: Option<i64>,
    page: String,
}

/// Where a page ends: `BEFORE.NEWER`.
struct Cursor {
    before: u64,
    /// How many matches were newer when the cursor was made.
    newer: u32,
}

impl Cursor {
    fn parse(token: &str) -> Option<Self> {
        let (before, newer) = match token {
            "" => (u64::MAX, 0),
            _ => {
                let (before, newer) = token.split_once('.')?;
                (before.parse().ok()?, newer.parse().ok()?)
            }
        };
        Some(Self { before, newer })
    }
}

/// Newest first.
///
/// The gateway streams forwards from the Nth newest match, so this starts just far enough back and
/// hangs up at the cursor. If new records have pushed the page out of reach, it starts further back.
pub async fn list(State(gateway): State<Gateway>, Query(filter): Query<Filter>) -> Result {
    let bad_token = || Error::Conflict("that page does not exist; start from the newest".into());
    let Cursor { before, newer } = Cursor::parse(&filter.page).ok_or_else(bad_token)?;
    let mut request = pb::ReadRecordsRequest {
        session_id: filter.session,
        group: filter.group,
        kind: filter.kind,
        start_time: filter.from.map(timestamp),
        end_time: filter.to.map(timestamp),
        last: newer.saturating_add(PAGE + 1),
        ..Default::default()
    };
    let (page, mut slack, mut oldest) = (PAGE as usize, PAGE, None);
    let kept = loop {
        let found = scan(&gateway, request.clone(), before, page + 1, |_| true).await?;
        let is_whole = newer == 0 || found.oldest == oldest || request.last == u32::MAX;
        if found.kept.len() > page || is_whole {
            break found.kept;
        }
        (oldest, slack) = (found.oldest, slack.saturating_mul(4));
        request.last = request.last.saturating_add(slack);
    };
    let next = kept.get(1).filter(|_| kept.len() > page);
    let next = next.map(|record| format!("{}.{}", record.sequence, newer.saturating_add(PAGE)));
    let items: Value = kept.iter().rev().take(page).map(view).collect();
    Ok(Reply(
        json!({ "items": items, "next": next.unwrap_or_default() }),
    ))
}

#[derive(Default)]
pub struct Found {
    /// Oldest first.
    pub kept: VecDeque<pb::AuditRecord>,
    /// Where the stream began.
    oldest: Option<u64>,
}

/// Reads up to the sequence `before`, and keeps the last `count` records that are wanted.
pub async fn scan(
    gateway: &Gateway,
    request: pb::ReadRecordsRequest,
    before: u64,
    count: usize,
    is_wanted: impl Fn(&pb::AuditRecord) -> bool,
) -> Result<Found> {
    let mut frames = gateway.audit().read_records(request).await?.into_inner();
    let mut found = Found::default();
    while let Some(frame) = frames.message().await? {
        for record in frame.records {
            found.oldest.get_or_insert(record.sequence);
            if record.sequence >= before {
                return Ok(found);
            }
            if is_wanted(&record) {
                found.kept.push_back(record);
            }
            if found.kept.len() > count {
                found.kept.pop_front();
            }
        }
    }
    Ok(found)
}

#[derive(Deserialize)]
pub struct Seen {
    after: u64,
}

/// Answers as soon as the log has grown past `after`, with how far.
pub async fn newest(State(gateway): State<Gateway>, Query(Seen { after }): Query<Seen>) -> Result {
    let request = pb::ReadRecordsRequest {
        after_sequence: after,
        last: 1,
        follow: true,
        ..Default::default()
    };
    let mut frames = gateway.audit().read_records(request).await?.into_inner();
    let frame = tokio::time::timeout(LONG_POLL, frames.message()).await;
    let record = frame
        .unwrap_or(Ok(None))?
        .and_then(|mut it| it.records.pop());
    Ok(Reply(record.map_or(after, |it| it.sequence).into()))
}

pub async fn verify(State(gateway): State<Gateway>) -> Result {
    let request = pb::VerifyChainRequest {};
    let chain = gateway.audit().verify_chain(request).await?.into_inner();
    Ok(Reply(json!({
        "intact": chain.intact,
        "first": chain.first_sequence,
        "last": chain.last_sequence,
        "head": chain.head_hash,
        "firstBad": chain.first_bad_sequence,
        "problem": chain.problem,
    })))
}

pub fn view(record: &pb::AuditRecord) -> Value {
    json!({
        "sequence": record.sequence,
        "time": time(record.time),
        "kind": record.kind,
        "service": record.service,
        "operator": record.operator,
        "group": record.group,
        "session": record.session_id,
        "details": record.details,
        "trace": record.trace_id,
        "hash": record.hash,
    })
}
