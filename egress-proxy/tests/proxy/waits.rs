//! Long waits, on a clock that the test moves.

use bulkhead_grants::Api;
use bytes::Bytes;
use http::Response;
use rustix::io::ioctl_fionread;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::models::{END, MESSAGES, START, message};
use crate::sandbox::{Reply, next_chunk, request, rest};
use crate::world::{GROUP, World};

#[tokio::test]
async fn a_model_stream_survives_ten_silent_minutes() {
    let (world, clock) = World::with_clock().await;
    world.grant(world.model(Api::Anthropic, |_| {})).await;
    let feed = world.server.stream("text/event-stream");
    let call = request("POST", MESSAGES, &[], message(json!({"stream": true})));
    let mut reply = world.sandbox.begin(call).await;
    feed.send(Ok(START.into())).await.unwrap();
    assert_eq!(next_chunk(&mut reply).await, START);

    clock.advance(600).await;
    feed.send(Ok(END.into())).await.unwrap();
    drop(feed);
    assert_eq!(Reply::read(reply).await.text, END);
}

#[tokio::test]
async fn a_plain_model_call_survives_ten_silent_minutes_but_not_an_hour() {
    let (world, clock) = World::with_clock().await;
    world.grant(world.model(Api::Anthropic, |_| {})).await;
    let call = async || world.sandbox.post(MESSAGES, message(json!({}))).await;

    let answer = world.server.withhold();
    let (reply, ()) = tokio::join!(call(), async {
        world.server.until_seen(1).await;
        clock.advance(600).await;
        answer.send(Response::new("{}".into())).unwrap();
    });
    assert_eq!((reply.status, &*reply.text), (200, "{}"));

    let _never = world.server.withhold();
    let (reply, ()) = tokio::join!(call(), async {
        world.server.until_seen(2).await;
        clock.advance(3600).await;
    });
    assert_eq!(reply.rule(), "upstream_failed");
}

#[tokio::test]
async fn a_reader_who_never_reads_is_cut_at_five_minutes_while_a_sibling_is_served() {
    let (world, clock) = World::with_clock().await;
    world.grant(world.site(|_| {})).await;
    let (sibling, url) = (world.open(GROUP).await, world.url("/"));
    let feed = world.server.stream("text/plain");
    let get = format!("GET {url} HTTP/1.1\r\n\r\n");
    let (mut unread, _) = world.sandbox.raw(&get).await;
    let chunk = Bytes::from(vec![b'x'; 1 << 20]);
    let feeding = tokio::spawn(async move { while feed.send(Ok(chunk.clone())).await.is_ok() {} });

    // The server and the proxy have one thread each, and the sibling's requests pass through both.
    // So if the socket gains nothing during several of those, it is full.
    let (mut queued, mut unchanged) = (0, 0);
    while queued == 0 || unchanged < 5 {
        assert_eq!(sibling.get(&url).await.text, "ok");
        let now = ioctl_fionread(&unread).unwrap();
        unchanged = if now == queued { unchanged + 1 } else { 0 };
        queued = now;
    }

    clock.advance(299).await;
    assert_eq!(sibling.get(&url).await.text, "ok");
    assert!(!feeding.is_finished());

    clock.advance(1).await;
    feeding.await.unwrap();
    assert_eq!(rest(&mut unread).await.len() as u64, queued);
    assert_eq!(sibling.get(&url).await.text, "ok");
}

#[tokio::test]
async fn a_session_past_its_burst_is_delayed_but_not_refused_and_delays_no_other() {
    let (world, clock) = World::with_clock().await;
    world.grant(world.site(|_| {})).await;
    let (sibling, url) = (world.open(GROUP).await, world.url("/"));
    // Refused requests count too, and are the quickest way to spend the burst.
    let last = format!("GET {url} HTTP/1.1\r\nconnection: close\r\n\r\n");
    let burst = "GET / HTTP/1.1\r\n\r\n".repeat(4999) + &last;
    let (mut from, mut to) = world.sandbox.dial().await.into_split();
    let (sent, answers) = tokio::join!(to.write_all(burst.as_bytes()), rest(&mut from));
    sent.unwrap();
    assert_eq!(answers.matches("HTTP/1.1 200").count(), 1);

    let mut delayed = world.sandbox.dial().await;
    delayed.write_all(last.as_bytes()).await.unwrap();
    for _ in 0..3 {
        assert_eq!(sibling.get(&url).await.text, "ok");
    }
    assert_eq!(world.server.seen().len(), 4);

    clock.advance(1).await;
    assert!(rest(&mut delayed).await.starts_with("HTTP/1.1 200"));
}
