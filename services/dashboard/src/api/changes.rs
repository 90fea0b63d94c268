//! Changes, put into words.

use axum::extract::{Path, Query, State};
use bulkhead_client::Checked;
use bulkhead_grants::{ChangeId, Requester};
use bulkhead_policy::describe::{self, Sign};
use bulkhead_proto::gateway::v1 as pb;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{PAGE, audit};
use crate::reply::{Reply, Result};
use crate::{Gateway, review};

/// How many of its group's blocked requests are searched for those behind a change.
const SEARCHED_REQUESTS: u32 = 2000;
const SHOWN_REQUESTS: usize = 10;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    pending: bool,
    page: String,
}

pub async fn list(State(gateway): State<Gateway>, Query(filter): Query<Filter>) -> Result {
    let mut request = pb::ListChangesRequest {
        page_size: PAGE,
        page_token: filter.page,
        ..Default::default()
    };
    if filter.pending {
        request.set_state(pb::ChangeState::Pending);
    }
    let page = gateway.changes().list_changes(request).await?.into_inner();
    let mut items = Vec::new();
    for record in page.changes {
        items.push(brief(&gateway.check(&record.id.parse()?, record)?));
    }
    Ok(Reply(
        json!({ "items": items, "next": page.next_page_token }),
    ))
}

pub async fn show(State(gateway): State<Gateway>, Path(id): Path<String>) -> Result {
    let checked = gateway.change(&id.parse()?).await?;
    let (change, proposal) = (&checked.change, checked.change.proposal());
    let kinds = || proposal.grants.iter().map(|grant| grant.rule.kind());
    let adds = !proposal.grants.is_empty();
    Ok(Reply(json!({
        "change": brief(&checked),
        "diff": review::diff(&gateway, change, checked.progress.state).await?,
        "reason": proposal.reason,
        "narrows": proposal.narrows,
        "narrowable": {
            "uses": adds && kinds().all(|kind| kind.is_way_out()),
            "time": adds,
            "session": adds
                && proposal.session.is_none()
                && proposal.requester.session().is_some()
                && !kinds().any(|kind| kind.shapes_sandbox()),
        },
        "document": String::from_utf8_lossy(change.bytes()).lines().collect::<Value>(),
    })))
}

/// The newest of the blocked requests that a change would allow.
pub async fn requests(State(gateway): State<Gateway>, Path(id): Path<String>) -> Result {
    let checked = gateway.change(&id.parse::<ChangeId>()?).await?;
    let proposal = checked.change.proposal();
    let asked = proposal.narrows.as_ref().unwrap_or(checked.change.id());
    let request = pb::ReadRecordsRequest {
        group: proposal.group.to_string(),
        kind: "request.blocked".into(),
        end_time: checked.progress.decide_time,
        last: SEARCHED_REQUESTS,
        ..Default::default()
    };
    let is_behind = |record: &pb::AuditRecord| {
        record.details.get("change").map(String::as_str) == Some(asked.as_str())
    };
    let found = audit::newest_first(&gateway, request, SHOWN_REQUESTS, is_behind).await?;
    Ok(Reply(found.iter().map(audit::view).collect()))
}

/// Enough for a list. The approver is shown the whole diff before anything is signed.
fn brief(checked: &Checked) -> Value {
    let (change, proposal) = (&checked.change, checked.change.proposal());
    let (kind, name) = match &proposal.requester {
        Requester::Operator(name) => ("operator", name.as_str()),
        Requester::Agent(session) => ("agent", session.as_str()),
        Requester::Refusal(session) => ("refusal", session.as_str()),
    };
    let lines = describe::change(change, &[]);
    let first_added = lines.iter().find(|line| line.sign == Sign::Adds);
    json!({
        "id": change.id(),
        "group": proposal.group,
        "requester": { "kind": kind, "name": name },
        "created": change.created_at().as_millisecond(),
        "headline": first_added.or(lines.first()).map(review::line),
        "lineCount": lines.len(),
        "progress": review::progress(&checked.progress),
    })
}
