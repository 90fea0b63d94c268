//! A scripted, offline model server, for the demo and for tests.
//!
//! It speaks Anthropic's Messages and OpenAI's Chat and Responses, streamed or not. Each dialect
//! reads a request into one `Conversation`, and writes the `Reply` that the script gives for it.
//! Nothing is kept between requests, and no header is ever echoed.

mod chat;
mod conversation;
mod messages;
mod responses;
mod schema;
mod script;
mod wire;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::chat::Chat;
use crate::messages::Messages;
use crate::responses::Responses;
use crate::wire::{Answer, CREATED, Dialect, Vendor};

/// The model that `/v1/models` lists. A request may name any.
pub const MODEL: &str = "demo-1";
const MAX_BODY_BYTES: usize = 32 << 20;

/// The whole server. Every request must carry `key`, as `x-api-key` or as a bearer token.
pub fn router(key: &str) -> Router {
    let key_digest: Arc<[u8]> = Sha256::digest(key).as_slice().into();
    Router::new()
        .route("/v1/messages", post(generate::<Messages>))
        .route("/v1/messages/count_tokens", post(count_tokens::<Messages>))
        .route("/v1/chat/completions", post(generate::<Chat>))
        .route("/v1/responses", post(generate::<Responses>))
        .route(
            "/v1/responses/input_tokens",
            post(count_tokens::<Responses>),
        )
        .route("/v1/models", get(list_models))
        .route("/v1/models/{name}", get(show_model))
        .fallback(not_found)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(key_digest, require_key))
}

async fn require_key(State(digest): State<Arc<[u8]>>, request: Request, next: Next) -> Response {
    if has_key(request.headers(), &digest) {
        return next.run(request).await;
    }
    Vendor::of(request.uri(), request.headers())
        .error(StatusCode::UNAUTHORIZED, "the API key is missing or wrong")
}

/// Compares digests, so that timing tells nothing about the key.
fn has_key(headers: &HeaderMap, digest: &[u8]) -> bool {
    let header = |name| headers.get(name)?.to_str().ok();
    let bearer = header("authorization").and_then(|value| value.strip_prefix("Bearer "));
    let mut keys = [header("x-api-key"), bearer].into_iter().flatten();
    keys.any(|key| Sha256::digest(key).as_slice() == digest)
}

async fn generate<D: Dialect>(body: Result<Bytes, BytesRejection>) -> Response {
    let (request, input_tokens) = match parse::<D>(body) {
        Ok(parsed) => parsed,
        Err((status, message)) => return D::VENDOR.error(status, &message),
    };
    let conversation = D::read(&request);
    let answer = Answer {
        request: &request,
        reply: script::reply(&conversation),
        serial: conversation.entries,
        input_tokens,
    };
    if request["stream"] == true {
        return ([("content-type", "text/event-stream")], D::stream(&answer)).into_response();
    }
    Json(D::whole(&answer)).into_response()
}

async fn count_tokens<D: Dialect>(body: Result<Bytes, BytesRejection>) -> Response {
    match (parse::<D>(body), D::VENDOR) {
        (Err((status, message)), vendor) => vendor.error(status, &message),
        (Ok((_, count)), Vendor::Anthropic) => Json(json!({"input_tokens": count})).into_response(),
        (Ok((_, count)), Vendor::OpenAi) => {
            Json(json!({"object": "response.input_tokens", "input_tokens": count})).into_response()
        }
    }
}

/// The request, and its size in tokens.
fn parse<D: Dialect>(
    body: Result<Bytes, BytesRejection>,
) -> Result<(Value, usize), (StatusCode, String)> {
    let invalid = |message| (StatusCode::BAD_REQUEST, message);
    let body = body.map_err(|rejection| (rejection.status(), rejection.body_text()))?;
    let request: Value = serde_json::from_slice(&body)
        .map_err(|error| invalid(format!("the body is not JSON: {error}")))?;
    if !request["model"].is_string() {
        return Err(invalid("`model` is required".to_owned()));
    }
    let history = &request[D::HISTORY];
    if !history.is_array() && !history.is_string() {
        return Err(invalid(format!("`{}` is required", D::HISTORY)));
    }
    let tokens = wire::tokens_in(history);
    Ok((request, tokens))
}

async fn list_models(uri: Uri, headers: HeaderMap) -> Json<Value> {
    let vendor = Vendor::of(&uri, &headers);
    let data = [describe_model(vendor, MODEL)];
    Json(match vendor {
        Vendor::Anthropic => {
            json!({"data": data, "has_more": false, "first_id": MODEL, "last_id": MODEL})
        }
        Vendor::OpenAi => json!({"object": "list", "data": data}),
    })
}

async fn show_model(Path(name): Path<String>, uri: Uri, headers: HeaderMap) -> Json<Value> {
    Json(describe_model(Vendor::of(&uri, &headers), &name))
}

fn describe_model(vendor: Vendor, name: &str) -> Value {
    match vendor {
        Vendor::Anthropic => json!({
            "type": "model", "id": name, "display_name": "Bulkhead's scripted demo model",
            "created_at": "2026-01-01T00:00:00Z", "lifecycle": "active",
        }),
        Vendor::OpenAi => {
            json!({"object": "model", "id": name, "created": CREATED, "owned_by": "bulkhead"})
        }
    }
}

async fn not_found(uri: Uri, headers: HeaderMap) -> Response {
    Vendor::of(&uri, &headers).error(StatusCode::NOT_FOUND, "the demo model has no such path")
}
