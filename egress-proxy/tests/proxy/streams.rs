//! Long-lived traffic: tunnels, WebSockets, downloads, and what ends them.

use std::time::Duration;

use bulkhead_grants::{Grant, Rule, TunnelRule};
use bulkhead_proto::egress::v1::CloseSessionRequest;
use bytes::Bytes;
use http_body_util::BodyExt;
use jiff::Timestamp;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::sandbox::{handshake, next_chunk, over, request, rest};
use crate::world::{SECRET, World, loopback};

fn tunnel(authority: &str) -> Rule {
    Rule::Tunnel(TunnelRule {
        host: authority.parse().unwrap(),
        addresses: loopback(),
    })
}

#[tokio::test]
async fn an_opaque_protocol_needs_a_tunnel_grant_and_ends_with_it() {
    let world = World::new().await;
    let authority = world.authority("site.test");
    world.grant(world.site(|_| {})).await;
    let mut refused = world.sandbox.connect(&authority).await;
    refused.write_all(b"SSH-2.0-test\r\n").await.unwrap();
    assert_eq!(rest(&mut refused).await, "");
    assert!(
        matches!(world.last_proposal().await, Rule::Tunnel(rule) if rule.host.to_string() == authority)
    );
    let (_, answer) = world
        .sandbox
        .raw("CONNECT site.test:22 HTTP/1.1\r\n\r\n")
        .await;
    assert!(answer.contains("no_tunnel_grant"), "{answer}");
    assert_eq!(world.server.connections(), 0);

    // The certificate is the server's own, so nothing was ended on the way.
    let change = world.grant(tunnel(&authority)).await;
    let tls = handshake(
        world.sandbox.connect(&authority).await,
        "site.test",
        &world.server.ca_pem,
    );
    let feed = world.server.stream("text/plain");
    let reply = over(tls.await.unwrap(), request("GET", "/", &[], ()))
        .await
        .unwrap();
    world.revoke(&change).await;
    assert!(reply.collect().await.is_err());
    feed.closed().await;
}

#[tokio::test]
async fn a_websocket_needs_its_own_grant_and_is_masked() {
    let world = World::new().await;
    world.grant(world.site_with_secret("bearer")).await;
    let upgrade = format!(
        "GET {} HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\
         sec-websocket-extensions: permessage-deflate\r\n\r\n",
        world.url("/live")
    );
    assert!(world.sandbox.raw(&upgrade).await.1.contains("no_grant"));
    let change = world.grant(world.last_proposal().await).await;

    let (mut socket, answer) = world.sandbox.raw(&upgrade).await;
    assert!(answer.starts_with("HTTP/1.1 101"), "{answer}");
    assert!(
        !world
            .server
            .last()
            .head
            .headers
            .contains_key("sec-websocket-extensions")
    );
    let mut frame = [&[0x81, SECRET.len() as u8], SECRET.as_bytes()].concat();
    socket.write_all(&frame).await.unwrap();
    socket.read_exact(&mut frame).await.unwrap();
    assert_eq!(frame[2..], *"*".repeat(SECRET.len()).as_bytes());

    world.revoke(&change).await;
    assert_eq!(rest(&mut socket).await, "");
}

#[tokio::test]
async fn an_upgrade_that_was_not_asked_for_is_not_passed_on() {
    let world = World::new().await;
    let authority = format!("site.test:{}", world.server.plain);
    world
        .grant(world.site(|rule| rule.host = authority.parse().unwrap()))
        .await;
    world.server.reply(
        101,
        &[("connection", "upgrade"), ("upgrade", "websocket")],
        (),
    );
    assert_eq!(
        world
            .sandbox
            .get(&format!("http://{authority}/"))
            .await
            .rule(),
        "bad_reply"
    );
}

#[tokio::test]
async fn revocation_cuts_a_download_that_nobody_is_reading_and_no_other() {
    let world = World::new().await;
    let change = world
        .grant(world.site(|rule| rule.paths = vec!["/big".parse().unwrap()]))
        .await;
    world
        .grant(world.site(|rule| rule.paths = vec!["/kept".parse().unwrap()]))
        .await;
    let (big, kept) = (
        world.server.stream("text/plain"),
        world.server.stream("text/plain"),
    );
    let _unread = world
        .sandbox
        .raw(&format!("GET {} HTTP/1.1\r\n\r\n", world.url("/big")))
        .await;
    let mut other = world
        .sandbox
        .begin(request("GET", &world.url("/kept"), &[], ()))
        .await;

    // The server is held back, so the proxy is not collecting what the sandbox leaves unread.
    let (chunk, mut sent) = (Bytes::from(vec![0; 1 << 20]), 0);
    let patience = Duration::from_millis(300);
    while sent < 64 && big.send_timeout(Ok(chunk.clone()), patience).await.is_ok() {
        sent += 1;
    }
    assert!(sent < 16, "{sent} MiB were taken");

    world.revoke(&change).await;
    big.closed().await;
    kept.send(Ok("still here".into())).await.unwrap();
    assert_eq!(next_chunk(&mut other).await, "still here");
}

#[tokio::test]
async fn expiry_cuts_a_running_stream() {
    let world = World::new().await;
    let feed = world.server.stream("text/plain");
    // On a busy machine the grant can run out before it is used, so it lasts longer each time.
    for seconds in [1, 4, 16] {
        let expires_at = Some(Timestamp::now() + Duration::from_secs(seconds));
        world
            .grant(Grant {
                expires_at,
                ..world.site(|_| {}).into()
            })
            .await;
        let reply = over(
            world.sandbox.dial().await,
            request("GET", &world.url("/"), &[], ()),
        )
        .await;
        if let Some(reply) = reply
            .ok()
            .filter(|reply| reply.status() == 200 && reply.headers().contains_key("content-type"))
        {
            assert!(reply.collect().await.is_err());
            return feed.closed().await;
        }
    }
    panic!("the stream never began");
}

#[tokio::test]
async fn closing_a_session_cuts_it_for_good() {
    let mut world = World::new().await;
    world.grant(world.site(|_| {})).await;
    let feed = world.server.stream("text/plain");
    let reply = world
        .sandbox
        .begin(request("GET", &world.url("/"), &[], ()))
        .await;
    let session_id = world.sandbox.id.to_string();
    world
        .api()
        .close_session(CloseSessionRequest { session_id })
        .await
        .unwrap();

    assert!(reply.collect().await.is_err());
    feed.closed().await;
    world.kill_and_restart("").await;
    assert!(!world.sandbox.socket.exists());
}

#[tokio::test]
async fn a_download_that_breaks_does_not_look_whole() {
    let world = World::new().await;
    world.grant(world.site(|_| {})).await;
    let feed = world.server.stream("text/plain");
    let reply = world
        .sandbox
        .begin(request("GET", &world.url("/"), &[], ()))
        .await;
    feed.send(Err(std::io::ErrorKind::Other.into()))
        .await
        .unwrap();
    assert!(reply.collect().await.is_err());
    assert_eq!(
        world.events("request.failed").await[0]["rule"],
        "upstream_broke"
    );
}

#[tokio::test]
async fn a_session_that_uses_all_its_connections_starves_only_itself() {
    let world = World::new().await;
    let mut held = Vec::new();
    for _ in 0..128 {
        held.push(world.sandbox.raw("GET / HTTP/1.1\r\n\r\n").await);
    }
    let mut extra = world.sandbox.dial().await;
    extra
        .write_all(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n")
        .await
        .unwrap();

    let sibling = world.open("other").await;
    assert_eq!(sibling.get("/").await.status, 403);
    let huge = format!("GET / HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(70_000));
    assert!(sibling.raw(&huge).await.1.starts_with("HTTP/1.1 431"));
    assert!(extra.try_read(&mut [0]).is_err());
    held.pop();
    assert!(rest(&mut extra).await.starts_with("HTTP/1.1 403"));
}
