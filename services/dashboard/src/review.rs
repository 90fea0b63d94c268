//! Changes, as the page's API gives them.

use bulkhead_client::Progress;
use bulkhead_grants::Change;
use bulkhead_policy::describe::{self, Line, Sign};
use bulkhead_proto::gateway::v1 as pb;
use serde_json::{Value, json};

use crate::Gateway;
use crate::reply::{Result, time, words};

pub async fn diff(gateway: &Gateway, change: &Change, state: pb::ChangeState) -> Result<Value> {
    let lines = gateway.describe(change, state).await?;
    Ok(json!({
        "id": change.id(),
        "group": change.proposal().group,
        "lines": lines.iter().map(line).collect::<Value>(),
        "warnings": describe::warnings(change),
    }))
}

pub fn line(line: &Line) -> Value {
    json!({ "adds": line.sign == Sign::Adds, "text": line.text })
}

pub fn progress(progress: &Progress) -> Value {
    json!({
        "state": words(progress.state),
        "approvedBy": progress.approved_by,
        "quorum": progress.quorum,
        "requestCount": progress.request_count,
        "expires": time(progress.expire_time),
        "decidedBy": progress.decided_by,
        "decided": time(progress.decide_time),
    })
}
