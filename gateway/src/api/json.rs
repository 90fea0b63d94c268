//! `GET /v1/changes/pending`, for clients that have no gRPC.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use bulkhead_proto::gateway::v1::{Change, ChangeState};
use bulkhead_proto::time::from_proto;
use http::StatusCode;
use http::header::{CACHE_CONTROL, WWW_AUTHENTICATE};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::Api;
use crate::changes::Filter;
use crate::error::Result;
use crate::page::Page;

pub async fn pending(State(api): State<Arc<Api>>) -> Response {
    api.links.flush().await;
    match all_pending(&api).await {
        Ok(changes) => ([(CACHE_CONTROL, "no-store")], Json(changes)).into_response(),
        Err(failure) => error(&failure.into()),
    }
}

pub fn error(status: &Status) -> Response {
    let body = Json(json!({ "error": status.message() }));
    match status.code() {
        Code::Unauthenticated => (
            StatusCode::UNAUTHORIZED,
            [(WWW_AUTHENTICATE, "Bearer")],
            body,
        )
            .into_response(),
        Code::PermissionDenied => (StatusCode::FORBIDDEN, body).into_response(),
        _ => (StatusCode::SERVICE_UNAVAILABLE, body).into_response(),
    }
}

async fn all_pending(api: &Api) -> Result<Vec<Value>> {
    let (filter, mut all, mut token) = (
        Filter::in_state(ChangeState::Pending),
        Vec::new(),
        String::new(),
    );
    loop {
        let (changes, next) = api.changes.list(&filter, &Page::parse(0, &token)?).await?;
        all.extend(changes.iter().map(to_json));
        if next.is_empty() {
            return Ok(all);
        }
        token = next;
    }
}

fn to_json(change: &Change) -> Value {
    let word = |name: &str| name.rsplit('_').next().map(str::to_lowercase);
    json!({
        "id": change.id,
        "state": word(change.state().as_str_name()),
        "group": change.group,
        "kinds": change.kinds,
        "summary": change.summary,
        "warnings": change.warnings,
        "requester_kind": word(change.requester_kind().as_str_name()),
        "requester": change.requester,
        "reason": bulkhead_grants::text::escape(&change.reason),
        "create_time": change.create_time.and_then(from_proto),
        "expire_time": change.expire_time.and_then(from_proto),
        "request_count": change.request_count,
        "approved_by": change.approved_by,
        "quorum": change.quorum,
    })
}
