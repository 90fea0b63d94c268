//! Traces, and activity over time.

use axum::extract::{Path, Query, State};
use bulkhead_proto::gateway::v1 as pb;
use serde::Deserialize;
use serde_json::{Value, json};

use super::PAGE;
use crate::Gateway;
use crate::reply::{Reply, Result, duration, time};

#[derive(Deserialize)]
pub struct Range {
    seconds: u32,
    steps: u32,
}

pub async fn activity(State(gateway): State<Gateway>, Query(range): Query<Range>) -> Result {
    let step = prost_types::Duration {
        seconds: range.seconds.into(),
        nanos: 0,
    };
    let request = pb::GetActivityRequest {
        step: Some(step),
        steps: range.steps,
        ..Default::default()
    };
    let reply = gateway.telemetry().get_activity(request).await?;
    let view = |step: &pb::Activity| {
        json!({
            "time": time(step.start_time),
            "allowed": step.allowed_requests,
            "blocked": step.blocked_requests,
            "input": step.input_tokens,
            "output": step.output_tokens,
        })
    };
    Ok(Reply(reply.get_ref().activity.iter().map(view).collect()))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    text: String,
    service: String,
    session: String,
    failed: bool,
    page: String,
}

pub async fn search(State(gateway): State<Gateway>, Query(search): Query<Search>) -> Result {
    let request = pb::SearchTracesRequest {
        text: search.text,
        service: search.service,
        session_id: search.session,
        only_failed: search.failed,
        page_size: PAGE,
        page_token: search.page,
    };
    let page = gateway.telemetry().search_traces(request).await?;
    let page = page.into_inner();
    let view = |trace: &pb::TraceSummary| {
        json!({
            "id": trace.id,
            "name": trace.name,
            "start": time(trace.start_time),
            "duration": duration(trace.duration),
            "spanCount": trace.span_count,
            "services": trace.services,
            "failed": trace.failed,
            "session": trace.session_id,
        })
    };
    let items: Value = page.traces.iter().map(view).collect();
    Ok(Reply(
        json!({ "items": items, "next": page.next_page_token }),
    ))
}

pub async fn trace(State(gateway): State<Gateway>, Path(id): Path<String>) -> Result {
    let request = pb::GetTraceRequest { id };
    let reply = gateway.telemetry().get_trace(request).await?;
    let view = |span: &pb::Span| {
        json!({
            "id": span.id,
            "parent": span.parent_id,
            "service": span.service,
            "name": span.name,
            "attributes": span.attributes,
            "start": time(span.start_time),
            "duration": duration(span.duration),
            "failed": span.failed,
        })
    };
    Ok(Reply(reply.get_ref().spans.iter().map(view).collect()))
}
