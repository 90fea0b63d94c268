//! Token budgets and rate limits.

use std::time::Duration;

use bulkhead_grants::{Api, ModelRule};
use bulkhead_proto::egress::v1::GetUsageRequest;
use http::Response;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use crate::models::{MESSAGES, START, TEXT, message};
use crate::sandbox::{Reply, Sandbox, next_chunk, request};
use crate::world::{GROUP, World};

async fn granted(edit: impl FnOnce(&mut ModelRule)) -> World {
    let world = World::new().await;
    world.grant(world.model(Api::Anthropic, edit)).await;
    world
}

fn costing(tokens: u64) -> String {
    json!({"usage": {"input_tokens": 1, "output_tokens": tokens - 1}}).to_string()
}

async fn call(sandbox: &Sandbox, max_tokens: u64) -> Reply {
    sandbox
        .post(MESSAGES, message(json!({"max_tokens": max_tokens})))
        .await
}

/// Sends a call, and leaves its answer unread.
async fn leave(sandbox: &Sandbox, max_tokens: u64) -> UnixStream {
    let (mut stream, body) = (
        sandbox.dial().await,
        message(json!({"max_tokens": max_tokens})),
    );
    let call = format!(
        "POST {MESSAGES} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(call.as_bytes()).await.unwrap();
    stream
}

#[tokio::test]
async fn a_huge_max_tokens_works_until_the_budget_is_spent_and_again_once_raised() {
    let world = granted(|rule| rule.token_budget = 1000).await;
    for _ in 0..2 {
        world.server.reply(200, &[], costing(500));
        assert_eq!(call(&world.sandbox, 1_000_000_000).await.status, 200);
    }
    let refused = call(&world.sandbox, 1).await;
    assert_eq!((refused.status, refused.rule()), (403, "token_budget"));
    assert_eq!(call(&world.open(GROUP).await, 1).await.status, 200);

    let raised = world.last_proposal().await;
    assert_eq!(
        raised,
        world.model(Api::Anthropic, |rule| rule.token_budget = 2000)
    );
    world.grant(raised).await;
    assert_eq!(call(&world.sandbox, 1).await.status, 200);
}

#[tokio::test]
async fn the_daily_budget_counts_every_session_and_grant_and_survives_a_kill() {
    let mut world = granted(|rule| rule.daily_token_budget = 1000).await;
    world.server.reply(200, &[], costing(1000));
    call(&world.sandbox, 1000).await;
    world
        .grant(world.model(Api::Anthropic, |rule| rule.daily_token_budget = 1001))
        .await;
    let sibling = world.open(GROUP).await;
    assert_eq!(call(&sibling, 1).await.rule(), "daily_token_budget");

    assert_eq!(
        world.usage(1).await[0].session_id,
        world.sandbox.id.as_str()
    );
    world.kill_and_restart("").await;
    assert_eq!(call(&sibling, 1).await.rule(), "daily_token_budget");
    let filter = GetUsageRequest {
        session_id: sibling.id.to_string(),
        ..Default::default()
    };
    assert!(
        world
            .api()
            .get_usage(filter)
            .await
            .unwrap()
            .into_inner()
            .usage
            .is_empty()
    );
}

#[tokio::test]
async fn parallel_calls_wait_for_the_budget_that_others_have_reserved() {
    let world = granted(|rule| rule.token_budget = 1000).await;
    let replies: Vec<_> = (0..10).map(|_| world.server.withhold()).collect();
    let calls = futures::future::join_all((0..10).map(|_| call(&world.sandbox, 600)));
    let answering = async {
        world.server.until_seen(2).await;
        // One more round trip, in which any call that need not wait would be sent.
        world.sandbox.post("/anthropic/v1/files", "x").await;
        for reply in replies {
            reply.send(Response::new(costing(600).into())).unwrap();
        }
    };
    let (calls, ()) = tokio::join!(calls, answering);
    assert_eq!(
        calls
            .iter()
            .filter(|reply| reply.rule() == "token_budget")
            .count(),
        8
    );
    assert_eq!(world.server.seen().len(), 2);
}

#[tokio::test]
async fn hanging_up_before_the_reply_costs_the_reservation() {
    let world = granted(|_| {}).await;
    let mut reply = world.server.withhold();
    let caller = leave(&world.sandbox, 700).await;
    world.server.until_seen(1).await;
    drop(caller);
    reply.closed().await;
    let usage = &world.usage(1).await[0];
    assert_eq!((usage.output_tokens, usage.estimated_requests), (700, 1));
}

#[tokio::test]
async fn a_dropped_stream_or_a_reply_with_no_usage_is_charged_an_estimate() {
    let world = granted(|_| {}).await;
    let feed = world.server.stream("text/event-stream");
    let mut reply = world
        .sandbox
        .begin(request("POST", MESSAGES, &[], message(json!({}))))
        .await;
    feed.send(Ok([START, &TEXT.repeat(50)].concat().into()))
        .await
        .unwrap();
    next_chunk(&mut reply).await;
    drop(reply);
    feed.closed().await;
    world.server.reply(
        200,
        &[],
        json!({"content": [{"text": "x".repeat(400)}]}).to_string(),
    );
    world
        .sandbox
        .post(
            MESSAGES,
            message(json!({"model": "silent", "max_tokens": 9000})),
        )
        .await;

    let usage = world.usage(2).await;
    assert!(
        usage
            .iter()
            .all(|row| row.estimated_requests == 1 && row.input_tokens > 0)
    );
    assert!(
        usage
            .iter()
            .all(|row| (50..500).contains(&row.output_tokens)),
        "{usage:?}"
    );
}

#[tokio::test]
async fn a_stream_is_ended_where_the_budget_does() {
    let world = granted(|rule| rule.token_budget = 200).await;
    let feed = world.server.stream("text/event-stream");
    let mut reply = world
        .sandbox
        .begin(request("POST", MESSAGES, &[], message(json!({}))))
        .await;
    for _ in 0..200 {
        feed.send(Ok(TEXT.into())).await.unwrap();
        let chunk = next_chunk(&mut reply).await;
        if chunk != TEXT {
            assert!(String::from_utf8_lossy(&chunk).contains("token_budget"));
            return feed.closed().await;
        }
    }
    panic!("the stream outran the budget");
}

#[tokio::test]
async fn a_kill_during_a_call_leaves_it_charged() {
    let mut world = granted(|rule| rule.token_budget = 1000).await;
    let _reply = world.server.withhold();
    let _caller = leave(&world.sandbox, 5000).await;
    world.server.until_seen(1).await;
    world.kill_and_restart("").await;

    assert_eq!(call(&world.sandbox, 1).await.rule(), "token_budget");
    let usage = &world.usage(0).await[0];
    assert_eq!(usage.input_tokens + usage.output_tokens, 1000);
}

#[tokio::test]
async fn the_rate_limit_survives_a_kill() {
    let mut world = granted(|rule| rule.requests_per_minute = 2).await;
    for rule in ["", "", "rate_limit"] {
        assert_eq!(call(&world.sandbox, 1).await.rule(), rule);
    }
    world.kill_and_restart("").await;
    assert_eq!(call(&world.sandbox, 1).await.rule(), "rate_limit");
    assert_eq!(call(&world.open(GROUP).await, 1).await.status, 200);
}

#[tokio::test]
async fn a_stream_with_no_usage_is_charged_for_the_time_that_the_model_thought() {
    let world = granted(|_| {}).await;
    let reply = world.server.withhold();
    let thinking = async {
        world.server.until_seen(1).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        let stream = Response::builder().header("content-type", "text/event-stream");
        reply.send(stream.body(TEXT.into()).unwrap()).unwrap();
    };
    let (reply, ()) = tokio::join!(call(&world.sandbox, 80), thinking);
    assert_eq!(reply.text, TEXT);
    assert_eq!(world.usage(1).await[0].output_tokens, 80);
}

#[tokio::test]
async fn made_up_model_names_cannot_swell_the_usage_record() {
    let world = granted(|_| {}).await;
    for number in 0..40 {
        world.server.reply(404, &[], ());
        let call = message(json!({"model": format!("made-up-{number}")}));
        world.sandbox.post(MESSAGES, call).await;
    }
    let usage = world.usage(40).await;
    assert_eq!(usage.len(), 33);
    assert_eq!((&*usage[0].model, usage[0].requests), ("(others)", 8));
    let events = world.events("model.usage").await;
    assert!(events.iter().any(|event| event["model"] == "made-up-39"));
}

#[tokio::test]
async fn a_shutdown_cuts_an_endless_stream_and_settles_its_charge() {
    let mut world = granted(|_| {}).await;
    let feed = world.server.stream("text/event-stream");
    let call = message(json!({"max_tokens": 100_000}));
    let call = request("POST", MESSAGES, &[], call);
    let mut reply = world.sandbox.begin(call).await;
    feed.send(Ok(START.into())).await.unwrap();
    next_chunk(&mut reply).await;

    world.shut_down().await;
    feed.closed().await;
    assert!(UnixStream::connect(&world.sandbox.socket).await.is_err());
    world.kill_and_restart("").await;
    let usage = &world.usage(1).await[0];
    assert_eq!(usage.input_tokens, 15);
    assert!(usage.output_tokens < 100_000);
}
