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

/// Newest first. A page's token is the sequence number that it ends before.
pub async fn list(State(gateway): State<Gateway>, Query(filter): Query<Filter>) -> Result {
    let bad_token = |_| Error::Conflict("that page does not exist; start from the newest".into());
    let before_sequence = match filter.page.as_str() {
        "" => 0,
        token => token.parse::<u64>().map_err(bad_token)?,
    };
    let request = pb::ReadRecordsRequest {
        session_id: filter.session,
        group: filter.group,
        kind: filter.kind,
        start_time: filter.from.map(timestamp),
        end_time: filter.to.map(timestamp),
        before_sequence,
        last: PAGE + 1,
        ..Default::default()
    };
    let page = PAGE as usize;
    let found = newest_first(&gateway, request, page + 1, |_| true).await?;
    let last = found.get(page - 1).filter(|_| found.len() > page);
    let next = last.map(|record| record.sequence.to_string());
    let items: Value = found.iter().take(page).map(view).collect();
    Ok(Reply(
        json!({ "items": items, "next": next.unwrap_or_default() }),
    ))
}

/// The last `count` records of a stream that are wanted.
pub async fn newest_first(
    gateway: &Gateway,
    request: pb::ReadRecordsRequest,
    count: usize,
    is_wanted: impl Fn(&pb::AuditRecord) -> bool,
) -> Result<VecDeque<pb::AuditRecord>> {
    let mut frames = gateway.audit().read_records(request).await?.into_inner();
    let mut found = VecDeque::new();
    while let Some(frame) = frames.message().await? {
        for record in frame.records.into_iter().filter(&is_wanted) {
            found.push_front(record);
        }
        found.truncate(count);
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
