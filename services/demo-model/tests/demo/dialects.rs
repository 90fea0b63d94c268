//! Streams, keys, sizes and errors.

use axum::body::Body;
use axum::http::{Request, StatusCode};
use serde_json::{Value, json};

use crate::{CHAT, KEY, MESSAGES, RESPONSES, ask, json, post, send};

fn request(path: &str, text: &str) -> Value {
    let field = if path == RESPONSES {
        "input"
    } else {
        "messages"
    };
    json!({"model": "m", field: [{"role": "user", "content": text}]})
}

async fn events(path: &str, mut request: Value) -> Vec<Value> {
    request["stream"] = json!(true);
    let (_, stream) = post(path, request.to_string()).await;
    let data = stream
        .lines()
        .filter_map(|line| line.strip_prefix("data: "));
    data.filter(|data| *data != "[DONE]").map(json).collect()
}

fn join(events: &[Value], pointer: &str) -> String {
    let pieces = events.iter().filter_map(|event| event.pointer(pointer));
    pieces.filter_map(Value::as_str).collect()
}

#[tokio::test]
async fn streamed_text_and_usage_add_up_to_the_whole_reply() {
    for (path, text, delta, usage) in [
        (MESSAGES, "/content/0/text", "/delta/text", "/usage"),
        (
            CHAT,
            "/choices/0/message/content",
            "/choices/0/delta/content",
            "/usage",
        ),
        (
            RESPONSES,
            "/output/0/content/0/text",
            "/delta",
            "/response/usage",
        ),
    ] {
        let mut request = request(path, &"é🙂".repeat(30));
        request["stream_options"] = json!({"include_usage": true});
        let (whole, events) = (ask(path, &request).await, events(path, request).await);
        assert_eq!(whole.pointer(text).unwrap(), &join(&events, delta));
        let last = events.iter().rev().find_map(|event| event.pointer(usage));
        for (name, count) in last.unwrap().as_object().unwrap() {
            assert_eq!(&whole["usage"][name], count);
        }
    }
}

#[tokio::test]
async fn streamed_arguments_add_up() {
    let arguments = json!({"text": "é🙂".repeat(30)}).to_string();
    for (path, delta) in [
        (MESSAGES, "/delta/partial_json"),
        (CHAT, "/choices/0/delta/tool_calls/0/function/arguments"),
        (RESPONSES, "/delta"),
    ] {
        let events = events(path, request(path, &format!("call t {arguments}"))).await;
        assert_eq!(join(&events, delta), arguments);
    }
}

#[tokio::test]
async fn a_chat_stream_has_usage_only_if_asked() {
    let events = events(CHAT, request(CHAT, "hi")).await;
    assert!(events.len() > 2 && events.iter().all(|event| event["usage"].is_null()));
}

#[tokio::test]
async fn counting_tokens_agrees_with_usage() {
    let request = request(MESSAGES, "Twelve bytes");
    let count = ask("/v1/messages/count_tokens", &request).await;
    assert_eq!(count, json!({"input_tokens": 4}));
    assert_eq!(ask(MESSAGES, &request).await["usage"]["input_tokens"], 4);
}

#[tokio::test]
async fn every_path_needs_the_key_and_none_echoes_a_wrong_one() {
    for path in [MESSAGES, CHAT, RESPONSES, "/v1/models", "/other"] {
        for header in ["x-api-key", "authorization", "x-other"] {
            let request = Request::post(path).header(header, "Bearer wrong-canary");
            let (status, body) = send(request.body(Body::empty()).unwrap()).await;
            assert_eq!(status, StatusCode::UNAUTHORIZED);
            assert_eq!(json(&body)["type"] == "error", path == MESSAGES);
            assert!(!body.contains("canary") && !body.contains(KEY));
        }
    }
}

#[tokio::test]
async fn a_bearer_token_lists_the_model() {
    let request = Request::get("/v1/models").header("authorization", format!("Bearer {KEY}"));
    let (_, body) = send(request.body(Body::empty()).unwrap()).await;
    assert_eq!(json(&body)["data"][0]["id"], "demo-1");
}

#[tokio::test]
async fn bad_requests_are_explained() {
    for (body, complaint) in [
        ("{", "not JSON"),
        ("[]", "`model`"),
        (r#"{"model": "m"}"#, "`messages`"),
    ] {
        let (status, body) = post(CHAT, body.to_owned()).await;
        assert_eq!(status, StatusCode::BAD_REQUEST);
        assert!(
            json(&body)["error"]["message"]
                .as_str()
                .unwrap()
                .contains(complaint)
        );
    }
}

#[tokio::test]
async fn bodies_work_up_to_32_mib() {
    let body = r#"{"model": "m", "messages": [], "system": "@"}"#;
    let body = body.replace('@', &"x".repeat((32 << 20) - body.len() + 1));
    assert_eq!(post(MESSAGES, body.clone()).await.0, StatusCode::OK);
    let (status, error) = post(MESSAGES, body + " ").await;
    assert_eq!(status, StatusCode::PAYLOAD_TOO_LARGE);
    assert_eq!(json(&error)["error"]["type"], "request_too_large");
}
