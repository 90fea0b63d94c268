//! Secrets: adding them, masking them, and giving them back.

use std::sync::atomic::Ordering;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bulkhead_grants::Rule;
use bulkhead_testkit::eventually;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tonic::Status;

use crate::sandbox::{Reply, compress, request, rest};
use crate::world::{LOG, PROXY, SECRET, World};

fn stars() -> String {
    "*".repeat(SECRET.len())
}

#[tokio::test]
async fn a_secret_is_added_in_each_way_and_masked_when_echoed() {
    let world = World::new().await;
    let basic = BASE64.encode(format!("git:{SECRET}"));
    for (auth, name, value) in [
        ("bearer", "authorization", format!("Bearer {SECRET}")),
        ("header:X-Token", "x-token", SECRET.to_owned()),
        ("basic:git", "authorization", format!("Basic {basic}")),
    ] {
        world.grant(world.site_with_secret(auth)).await;
        world
            .server
            .reply(200, &[("x-echo", &value), (SECRET, "1")], value.clone());
        let own = [
            (name, "the sandbox's"),
            ("range", "bytes=0-3"),
            ("accept-encoding", "br"),
        ];
        let reply = world
            .sandbox
            .send(request("GET", &world.url("/"), &own, ()))
            .await;

        let seen = world.server.last().head.headers;
        assert_eq!(seen.get_all(name).iter().collect::<Vec<_>>(), [&value]);
        assert_eq!(seen["accept-encoding"], "identity");
        assert!(!seen.contains_key("range"));
        let shown = format!("{reply:?}");
        assert!(
            !shown.contains(SECRET) && !shown.contains(&basic[..20]),
            "{shown}"
        );
        assert_eq!(reply.text.len(), value.len());
    }
}

#[tokio::test]
async fn no_header_asks_for_part_of_a_reply_that_is_masked() {
    let world = World::new().await;
    let ranges = ["range", "if-range", "x-ms-range", "x_ms_range"];
    let others = ["content-range", "x-orange"];
    let names = [&ranges[..], &others].concat();
    let headers: Vec<_> = names.iter().map(|&name| (name, "bytes=0-3")).collect();
    let passed = async || {
        let get = request("GET", &world.url("/"), &headers, ());
        assert_eq!(world.sandbox.send(get).await.status, 200);
        let (seen, mut passed) = (world.server.last().head.headers, names.clone());
        passed.retain(|&name| seen.contains_key(name));
        passed
    };

    world.grant(world.site(|_| {})).await;
    assert_eq!(passed().await, names);
    world.grant(world.site_with_secret("bearer")).await;
    assert_eq!(passed().await, others);
}

#[tokio::test]
async fn a_secret_is_in_no_split_or_compressed_reply_and_in_no_log_or_file() {
    let world = World::new().await;
    world.grant(world.site_with_secret("bearer")).await;
    let (text, masked) = (format!("<{SECRET}>"), format!("<{}>", stars()));

    let feed = world.server.stream("text/plain");
    let reply = world
        .sandbox
        .begin(request("GET", &world.url("/"), &[], ()))
        .await;
    for byte in text.bytes() {
        feed.send(Ok(vec![byte].into())).await.unwrap();
    }
    drop(feed);
    assert_eq!(Reply::read(reply).await.text, masked);

    for encoding in ["gzip", "deflate", "br", "zstd"] {
        let packed = compress(encoding, text.as_bytes()).await;
        world
            .server
            .reply(200, &[("content-encoding", encoding)], packed);
        let reply = world.sandbox.get(&world.url("/")).await;
        assert_eq!(reply.text, masked, "{encoding}");
        assert!(!reply.headers.contains_key("content-encoding"));
    }
    world
        .server
        .reply(200, &[("content-encoding", SECRET)], text);
    assert_eq!(world.sandbox.get(&world.url("/")).await.rule(), "bad_reply");

    assert!(!LOG.lock().unwrap().contains(SECRET));
    for file in std::fs::read_dir(world.fixture.layout.state(PROXY)).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert_eq!(memchr::memmem::find(&bytes, SECRET.as_bytes()), None);
    }
}

#[tokio::test]
async fn a_secret_sent_under_one_grant_is_masked_under_another() {
    let world = World::new().await;
    let mut narrow = world.site_with_secret("bearer");
    if let Rule::Egress(rule) = &mut narrow {
        rule.paths = vec!["/private".parse().unwrap()];
    }
    world.grant(narrow).await;
    world.grant(world.site(|_| {})).await;

    world.sandbox.get(&world.url("/private")).await;
    assert!(
        world
            .server
            .last()
            .head
            .headers
            .contains_key("authorization")
    );
    world.server.reply(200, &[], SECRET);
    assert_eq!(world.sandbox.get(&world.url("/log")).await.text, stars());
    assert!(
        !world
            .server
            .last()
            .head
            .headers
            .contains_key("authorization")
    );
}

async fn sent_secret(world: &World) -> String {
    assert_eq!(world.sandbox.get(&world.url("/")).await.status, 200);
    world.server.last().head.headers["x-token"]
        .to_str()
        .unwrap()
        .to_owned()
}

#[tokio::test]
async fn a_lease_is_kept_until_it_is_recalled() {
    let world = World::new().await;
    world.grant(world.site_with_secret("header:x-token")).await;
    assert_eq!(
        [sent_secret(&world).await, sent_secret(&world).await],
        [SECRET; 2]
    );
    assert_eq!(world.vault.leases.load(Ordering::SeqCst), 1);
    world.vault.rotate("rotated").await;
    assert_eq!(sent_secret(&world).await, "rotated");
}

#[tokio::test]
async fn a_lease_that_crosses_a_recall_is_not_used() {
    let world = World::new().await;
    world.grant(world.site_with_secret("header:x-token")).await;
    let gate = world.vault.gate.lock().await;
    let rotating = async {
        let asked = async || (world.vault.leases.load(Ordering::SeqCst) == 1).then_some(());
        eventually("the lease is in flight", asked).await;
        world.vault.rotate("rotated").await;
        drop(gate);
    };
    assert_eq!(tokio::join!(sent_secret(&world), rotating).0, "rotated");
}

#[tokio::test]
async fn no_lease_is_kept_while_recalls_cannot_arrive() {
    let world = World::new().await;
    world.grant(world.site_with_secret("header:x-token")).await;
    sent_secret(&world).await;
    *world.vault.answer.lock().unwrap() = Ok("second".to_owned());
    world.vault.break_watch();
    let dropped = async || (sent_secret(&world).await == "second").then_some(());
    eventually("the lease is dropped", dropped).await;

    *world.vault.answer.lock().unwrap() = Ok("third".to_owned());
    assert_eq!(sent_secret(&world).await, "third");
}

#[tokio::test]
async fn without_its_secret_a_request_is_not_sent() {
    let world = World::new().await;
    world.grant(world.site_with_secret("bearer")).await;
    for (answer, status, rule) in [
        (Status::unavailable("down"), 503, "keyvault_unavailable"),
        (
            Status::not_found("run `bulkhead secret set`"),
            403,
            "secret_refused",
        ),
    ] {
        *world.vault.answer.lock().unwrap() = Err(answer.clone());
        let reply = world.sandbox.get(&world.url("/")).await;
        assert_eq!((reply.status, reply.rule()), (status, rule));
        assert!(reply.text.contains(answer.message()));
    }
    assert_eq!(world.server.connections(), 0);
}

#[tokio::test]
async fn a_servers_parting_words_reach_neither_the_sandbox_nor_the_audit_log() {
    let world = World::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let authority = format!("site.test:{}", listener.local_addr().unwrap().port());
    let rule = world.site(|rule| {
        (rule.host, rule.secret) = (authority.parse().unwrap(), "token".parse().ok());
    });
    world.grant(rule).await;
    let acceptor = world.server.acceptor.clone();
    tokio::spawn(async move {
        const HEADERS: u8 = 1;
        const SETTINGS: u8 = 4;
        const GOAWAY: u8 = 7;
        let (stream, _) = listener.accept().await.unwrap();
        let mut stream = acceptor.accept(stream).await.unwrap();
        let (mut preface, mut head) = ([0; 24], [0; 9]);
        stream.read_exact(&mut preface).await.unwrap();
        while head[3] != HEADERS {
            stream.read_exact(&mut head).await.unwrap();
            stream
                .read_exact(&mut vec![0; head[2].into()])
                .await
                .unwrap();
        }
        let frame =
            |kind, data: &[u8]| [&[0, 0, data.len() as u8, kind, 0, 0, 0, 0, 0], data].concat();
        let parting = [&[0, 0, 0, 0, 0, 0, 0, 1], SECRET.as_bytes()].concat();
        let frames = [frame(SETTINGS, &[]), frame(GOAWAY, &parting)].concat();
        stream.write_all(&frames).await.unwrap();
        rest(&mut stream).await;
    });

    let reply = world.sandbox.get(&format!("https://{authority}/")).await;
    assert_eq!(reply.rule(), "upstream_failed");
    let shown = format!("{reply:?} {:?}", world.events("request.failed").await);
    assert!(!shown.contains(SECRET), "{shown}");
}
