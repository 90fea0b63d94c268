//! The memory that model requests can take.

use axum::body::Body;
use bulkhead_grants::Api;
use http::Request;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::models::{MESSAGES, message};
use crate::sandbox::{compress, request};
use crate::world::{GROUP, World};

/// With a length, in chunks, and compressed.
async fn however_sent(body: String) -> [Request<Body>; 3] {
    let packed = compress("zstd", body.as_bytes()).await;
    let chunks = futures::stream::iter([anyhow::Ok(body.clone())]);
    [
        request("POST", MESSAGES, &[], body),
        request("POST", MESSAGES, &[], Body::from_stream(chunks)),
        request("POST", MESSAGES, &[("content-encoding", "zstd")], packed),
    ]
}

#[tokio::test]
async fn a_body_that_outgrows_its_sessions_own_room_arrives_whole() {
    let world = World::new().await;
    let roomy = world.model(Api::Anthropic, |rule| rule.token_budget = 10_000_000);
    world.grant(roomy).await;
    let body = message(json!({"system": "0123456789".repeat(250_000)}));
    for large in however_sent(body.clone()).await {
        assert_eq!(world.sandbox.send(large).await.status, 200);
        assert!(world.server.last().body == body);
    }
}

#[tokio::test]
async fn large_bodies_wait_once_all_sessions_together_fill_the_shared_room() {
    let world = World::new().await;
    world.grant(world.model(Api::Anthropic, |_| {})).await;
    // The proxy asks for a body only once it has room for it.
    let large = format!(
        "POST {MESSAGES} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        32 << 20
    );
    let mut held = Vec::new();
    for _ in 0..8 {
        let sibling = world.open(GROUP).await;
        held.extend([sibling.raw(&large).await, sibling.raw(&large).await]);
    }
    let mut waiting = world.sandbox.dial().await;
    waiting.write_all(large.as_bytes()).await.unwrap();
    let other = world.open(GROUP).await;
    let mut brotli = other.dial().await;
    let tiny = large.replace(&(32 << 20).to_string(), "9\r\ncontent-encoding: br");
    brotli.write_all(tiny.as_bytes()).await.unwrap();

    for small in however_sent(message(json!({}))).await {
        assert_eq!(world.sandbox.send(small).await.status, 200);
    }
    assert!(waiting.try_read(&mut [0]).is_err());
    assert!(brotli.try_read(&mut [0]).is_err());
    held.clear();
    assert_eq!(brotli.read_u8().await.unwrap(), b'H');
    assert_eq!(waiting.read_u8().await.unwrap(), b'H');
}

#[tokio::test]
async fn a_session_with_no_model_grant_is_refused_before_it_is_given_room() {
    let world = World::new().await;
    let large = format!(
        "POST {MESSAGES} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        32 << 20
    );
    let (_, answer) = world.sandbox.raw(&large).await;
    assert!(answer.starts_with("HTTP/1.1 403"), "{answer}");
    let blocked = world.events("request.blocked").await;
    assert_eq!(blocked[0]["rule"], "no_model_grant");
}
