#![allow(clippy::unwrap_used)]

mod binary;
mod dialects;
mod script;

use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use serde_json::Value;
use tower::ServiceExt;

const KEY: &str = "demo-test-key";
const MESSAGES: &str = "/v1/messages";
const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";

async fn send(request: Request<Body>) -> (StatusCode, String) {
    let router = bulkhead_demo_model::router(KEY);
    let (head, body) = router.oneshot(request).await.unwrap().into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    (head.status, String::from_utf8(body.into()).unwrap())
}

async fn post(path: &str, body: String) -> (StatusCode, String) {
    let request = Request::post(path).header("x-api-key", KEY);
    send(request.body(body.into()).unwrap()).await
}

async fn ask(path: &str, request: &Value) -> Value {
    let (status, body) = post(path, request.to_string()).await;
    assert_eq!(status, StatusCode::OK, "{body}");
    json(&body)
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}
