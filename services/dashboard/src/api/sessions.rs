//! Sessions, what they may do and what they have spent.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use bulkhead_client::required;
use bulkhead_grants::{GrantId, GroupName, Rule};
use bulkhead_policy::units::{format_duration, format_size};
use bulkhead_policy::{InForce, describe};
use bulkhead_proto::gateway::v1 as pb;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{PAGE, runtime};
use crate::Gateway;
use crate::reply::{Reply, Result, time, timestamp, words};

/// Enough for the overview to count them all.
const RUNNING_PAGE: u32 = 500;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    group: String,
    session: String,
    /// Only the grants of this change, whether or not they still count.
    change: String,
    prefix: String,
    running: bool,
    /// Only the use from the UTC day that holds this second.
    since: Option<i64>,
    page: String,
}

pub async fn list(State(gateway): State<Gateway>, Query(filter): Query<Filter>) -> Result {
    let mut request = pb::ListSessionsRequest {
        group: filter.group,
        id_prefix: filter.prefix,
        page_size: PAGE,
        page_token: filter.page,
        ..Default::default()
    };
    if filter.running {
        request.set_state(pb::SessionState::Running);
        request.page_size = RUNNING_PAGE;
    }
    let page = gateway.sessions().list_sessions(request).await?;
    let page = page.into_inner();
    let items: Value = page.sessions.iter().map(view).collect();
    Ok(Reply(
        json!({ "items": items, "next": page.next_page_token }),
    ))
}

pub async fn show(State(gateway): State<Gateway>, Path(id): Path<String>) -> Result {
    let request = pb::GetSessionRequest { id };
    let reply = gateway.sessions().get_session(request).await?.into_inner();
    Ok(Reply(view(&required(reply.session)?)))
}

pub async fn grants(State(gateway): State<Gateway>, Query(filter): Query<Filter>) -> Result {
    let request = pb::ListGrantsRequest {
        group: filter.group,
        session_id: filter.session,
        include_inactive: !filter.change.is_empty(),
        ..Default::default()
    };
    let mut listed = BTreeMap::new();
    let mut ids = Vec::new();
    for grant in gateway.list_grants(request).await? {
        let id: GrantId = grant.id.parse()?;
        if filter.change.is_empty() || id.change.as_str() == filter.change {
            ids.push(id.clone());
            listed.insert(id, grant);
        }
    }
    let view = |(group, held): (GroupName, InForce)| {
        let listed = &listed[&held.id];
        let budget = match &held.grant.rule {
            Rule::Model(it) => json!({ "session": it.token_budget, "day": it.daily_token_budget }),
            _ => Value::Null,
        };
        json!({
            "id": held.id,
            "change": held.id.change,
            "group": group,
            "session": held.session,
            "text": describe::grant(&held.grant),
            "budget": budget,
            "state": words(listed.state()),
            "usesLeft": listed.uses_left,
        })
    };
    let grants = gateway.read_grants(ids).await?;
    Ok(Reply(grants.into_iter().map(view).collect()))
}

pub async fn usage(State(gateway): State<Gateway>, Query(filter): Query<Filter>) -> Result {
    let request = pb::GetUsageRequest {
        session_id: filter.session,
        group: filter.group,
        start_time: filter.since.map(timestamp),
    };
    let reply = gateway.audit().get_usage(request).await?.into_inner();
    let view = |usage: &pb::Usage| {
        json!({
            "session": usage.session_id,
            "group": usage.group,
            "model": usage.model,
            "requests": usage.requests,
            "input": usage.input_tokens,
            "output": usage.output_tokens,
        })
    };
    Ok(Reply(reply.usage.iter().map(view).collect()))
}

fn view(session: &pb::Session) -> Value {
    let limits = session.limits.map(|limits| {
        let lifetime = limits.lifetime.and_then(|it| Duration::try_from(it).ok());
        format!(
            "{} memory, {} disk, {} CPU, for up to {}",
            format_size(limits.memory_bytes),
            format_size(limits.disk_bytes),
            f64::from(limits.millicpus) / 1000.0,
            format_duration(lifetime.unwrap_or_default()),
        )
    });
    json!({
        "id": session.id,
        "group": session.group,
        "state": words(session.state()),
        "runtime": runtime(session.runtime()),
        "workspace": words(session.workspace()),
        "image": session.image,
        "limits": limits,
        "createdBy": session.created_by,
        "created": time(session.create_time),
        "stopped": time(session.stop_time),
        "stopReason": words(session.stop_reason()),
        "program": session.program,
        "exitCode": session.exit.map(|exit| exit.code),
    })
}
