//! The model channel.

use axum::body::Body;
use bulkhead_grants::{Api, Method, Posture, Rule, TunnelRule};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::sandbox::{Reply, compress, next_chunk, over, request};
use crate::world::{GROUP, SECRET, World, loopback};

pub const MESSAGES: &str = "/anthropic/v1/messages";
pub const START: &str = "event: message_start\r\ndata: {\"type\":\"message_start\",\"message\":\
    {\"usage\":{\"input_tokens\":10,\"cache_read_input_tokens\":5,\"output_tokens\":1}}}\r\n\r\n";
pub const TEXT: &str = "event: content_block_delta\r\ndata: {\"type\":\"content_block_delta\",\
    \"delta\":{\"type\":\"text_delta\",\"text\":\"日本語\"}}\r\n\r\n";
pub const END: &str = "event: message_delta\r\ndata: {\"type\":\"message_delta\",\
    \"usage\":{\"output_tokens\":7}}\r\n\r\n";

/// A small call, with these fields added.
pub fn message(extra: Value) -> String {
    let mut call = json!({"model": "demo-1", "max_tokens": 100, "messages": [{"role": "user", "content": "hi"}]});
    call.as_object_mut()
        .unwrap()
        .extend(extra.as_object().unwrap().clone());
    call.to_string()
}

async fn granted() -> World {
    let world = World::new().await;
    world.grant(world.model(Api::Anthropic, |_| {})).await;
    world
}

#[tokio::test]
async fn a_call_goes_unchanged_with_the_real_key_and_no_credential_of_the_sandbox() {
    let world = granted().await;
    world.grant(world.model(Api::OpenAi, |_| {})).await;
    let own = [
        "authorization",
        "x-api-key",
        "cookie",
        "openai-organization",
        "x-goog-api-key",
        "content-type",
    ];
    let headers = [
        &own.map(|name| (name, "own"))[..],
        &[("user-agent", "kept")],
    ]
    .concat();
    for (path, key, value) in [
        (
            "/anthropic/v1/messages?beta=true",
            "x-api-key",
            SECRET.to_owned(),
        ),
        (
            "/openai/v1/chat/completions",
            "authorization",
            format!("Bearer {SECRET}"),
        ),
    ] {
        let body = format!(" {} ", message(json!({})));
        let reply = world
            .sandbox
            .send(request("POST", path, &headers, body.clone()))
            .await;
        assert_eq!(reply.status, 200, "{reply:?}");
        let seen = world.server.last();
        assert!(path.ends_with(seen.target()));
        assert_eq!(seen.body, body);
        assert_eq!(seen.head.headers[key], value);
        assert_eq!(
            seen.head.headers["authorization"],
            format!("Bearer {SECRET}")
        );
        assert_eq!(seen.head.headers["user-agent"], "kept");
        assert!(seen.head.headers.values().all(|value| value != "own"));
    }
}

#[tokio::test]
async fn refusals_take_the_providers_shape_and_stop_retries() {
    let world = granted().await;
    let upload = world.sandbox.post("/anthropic/v1/files", "--form").await;
    assert_eq!((upload.status, upload.rule()), (403, "model_path"));
    assert_eq!(upload.headers["x-should-retry"], "false");
    assert_eq!(
        serde_json::from_str::<Value>(&upload.text).unwrap()["type"],
        "error"
    );

    let other_api = world
        .sandbox
        .post("/openai/v1/chat/completions", message(json!({})))
        .await;
    let error = &serde_json::from_str::<Value>(&other_api.text).unwrap()["error"];
    assert_eq!(error["code"], "no_model_grant");
    assert!(
        error["message"]
            .as_str()
            .unwrap()
            .contains("bulkhead change submit")
    );

    let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
    let socket = world
        .sandbox
        .send(request("GET", "/openai/v1/responses", &upgrade, ()))
        .await;
    assert_eq!(socket.status, 426);
    let twice = world
        .sandbox
        .post(MESSAGES, r#"{"model":"a","model":"b"}"#)
        .await;
    assert_eq!(twice.rule(), "model_malformed");
    assert_eq!(world.server.connections(), 0);
}

#[tokio::test]
async fn a_provider_fetch_is_refused_however_it_is_compressed_until_approved() {
    let world = granted().await;
    let call = message(json!({"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}));
    let send = async |encoding| {
        let body = compress(encoding, call.as_bytes()).await;
        world
            .sandbox
            .send(request(
                "POST",
                MESSAGES,
                &[("content-encoding", encoding)],
                body,
            ))
            .await
    };
    for encoding in ["gzip", "deflate", "br", "zstd"] {
        assert_eq!(send(encoding).await.rule(), "model_tool", "{encoding}");
    }
    let proposal = world.last_proposal().await;
    assert_eq!(send("gzip, gzip").await.rule(), "bad_body");
    assert_eq!(world.server.connections(), 0);

    world.grant(proposal).await;
    assert_eq!(send("zstd").await.status, 200);
    assert_eq!(world.server.last().body, call);
    assert!(
        !world
            .server
            .last()
            .head
            .headers
            .contains_key("content-encoding")
    );
}

#[tokio::test]
async fn a_call_must_fit_one_grant_whole_and_goes_where_its_model_is_named() {
    let world = World::new().await;
    let local = format!("http://127.0.0.1:{}/local", world.server.plain);
    let named = world.model(Api::Anthropic, |rule| {
        (rule.base_url, rule.secret) = (local.parse().unwrap(), None);
        rule.models = vec!["demo-*".into()];
    });
    world.grant(named).await;
    world
        .grant(world.model(Api::Anthropic, |rule| {
            rule.allow = vec!["field:novel".parse().unwrap()]
        }))
        .await;

    world.sandbox.post(MESSAGES, message(json!({}))).await;
    assert_eq!(world.server.last().target(), "/local/v1/messages");
    assert_eq!(
        world
            .sandbox
            .post(MESSAGES, message(json!({"novel": 1})))
            .await
            .rule(),
        "model_field"
    );
    world
        .sandbox
        .post(MESSAGES, message(json!({"novel": 1, "model": "big"})))
        .await;
    assert_eq!(world.server.last().target(), "/v1/messages");
}

#[tokio::test]
async fn a_model_server_gets_the_model_rules_however_it_is_reached() {
    let world = World::new().await;
    let authority = world.authority("model.test");
    let model = world.grant(world.model(Api::Anthropic, |_| {})).await;
    world
        .grant(world.site(|rule| {
            (rule.host, rule.methods) = (authority.parse().unwrap(), Method::ALL.into())
        }))
        .await;
    world
        .grant(Rule::Tunnel(TunnelRule {
            host: authority.parse().unwrap(),
            addresses: loopback(),
        }))
        .await;
    let inside = async |path, body: String| {
        let tls = world.sandbox.tls(&authority, "model.test").await.unwrap();
        Reply::read(over(tls, request("POST", path, &[], body)).await.unwrap()).await
    };

    assert_eq!(inside("/v1/messages", message(json!({}))).await.status, 200);
    assert_eq!(world.usage(1).await[0].requests, 1);
    assert_eq!(
        inside("/v1/files", "--form".into()).await.rule(),
        "model_path"
    );
    let upload = format!("https://{authority}/upload");
    assert_eq!(world.sandbox.post(&upload, "x").await.rule(), "model_path");
    world.revoke(&model).await;
    assert_eq!(
        world.sandbox.post(&upload, "x").await.rule(),
        "no_model_grant"
    );
    assert_eq!(world.server.seen().len(), 1);
}

#[tokio::test]
async fn a_body_may_be_32_mib_as_sent_and_as_decoded() {
    let world = World::new().await;
    world
        .grant(world.model(Api::Anthropic, |rule| {
            (rule.token_budget, rule.daily_token_budget) = (1 << 30, 1 << 30)
        }))
        .await;
    let mut body = message(json!({})).into_bytes();
    body.resize(32 << 20, b' ');
    // More than the session's share in all, so each must give its memory back.
    for _ in 0..3 {
        world.server.reply(200, &[], "{}");
        assert_eq!(world.sandbox.post(MESSAGES, body.clone()).await.status, 200);
    }
    assert_eq!(world.server.last().body.len(), 32 << 20);

    body.push(b' ');
    let declared = format!(
        "POST {MESSAGES} HTTP/1.1\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    assert!(
        world
            .sandbox
            .raw(&declared)
            .await
            .1
            .starts_with("HTTP/1.1 413")
    );
    let bomb = request(
        "POST",
        MESSAGES,
        &[("content-encoding", "zstd")],
        compress("zstd", &body).await,
    );
    assert_eq!(world.sandbox.send(bomb).await.rule(), "too_large");
    let chunked = Body::from_stream(futures::stream::iter([anyhow::Ok(body)]));
    assert_eq!(
        world.sandbox.post(MESSAGES, chunked).await.rule(),
        "too_large"
    );
}

#[tokio::test]
async fn bodies_that_fill_a_sessions_memory_hold_up_only_that_session() {
    let world = granted().await;
    // The proxy asks for a body only once it has room for it.
    let large = format!(
        "POST {MESSAGES} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        32 << 20
    );
    let held = [
        world.sandbox.raw(&large).await,
        world.sandbox.raw(&large).await,
    ];
    let mut third = world.sandbox.dial().await;
    third.write_all(large.as_bytes()).await.unwrap();

    assert!(
        world
            .open(GROUP)
            .await
            .raw(&large)
            .await
            .1
            .starts_with("HTTP/1.1 100")
    );
    assert_eq!(
        world
            .sandbox
            .post(MESSAGES, message(json!({})))
            .await
            .status,
        200
    );
    assert!(third.try_read(&mut [0]).is_err());
    drop(held);
    assert_eq!(third.read_u8().await.unwrap(), b'H');
}

#[tokio::test]
async fn an_event_arrives_while_the_next_is_withheld_and_a_break_is_told() {
    let world = granted().await;
    let feed = world.server.stream("text/event-stream");
    let mut reply = world
        .sandbox
        .begin(request("POST", MESSAGES, &[], message(json!({}))))
        .await;
    for event in [START, TEXT] {
        feed.send(Ok(event.into())).await.unwrap();
        assert_eq!(next_chunk(&mut reply).await, event);
    }
    feed.send(Err(std::io::ErrorKind::Other.into()))
        .await
        .unwrap();
    let end = Reply::read(reply).await.text;
    assert!(
        end.contains("event: error") && end.contains("upstream_broke"),
        "{end}"
    );
    assert_eq!(world.usage(1).await[0].estimated_requests, 1);
}

#[tokio::test]
async fn any_split_or_compression_gives_the_same_bytes_and_usage() {
    let world = granted().await;
    let events = [START, TEXT, END].concat();
    let packed = compress("gzip", events.as_bytes()).await;
    for (bytes, encoding) in [(events.as_bytes(), "identity"), (&packed, "gzip")] {
        for size in [1, 7, 1000] {
            let chunks: Vec<_> = bytes
                .chunks(size)
                .map(|chunk| anyhow::Ok(chunk.to_vec()))
                .collect();
            let headers = [
                ("content-type", "text/event-stream"),
                ("content-encoding", encoding),
            ];
            world.server.reply(
                200,
                &headers,
                Body::from_stream(futures::stream::iter(chunks)),
            );
            let reply = world.sandbox.post(MESSAGES, message(json!({}))).await;
            assert_eq!(reply.text, events);
            assert!(!reply.headers.contains_key("content-encoding"));
        }
    }
    let usage = &world.usage(6).await[0];
    assert_eq!((usage.input_tokens, usage.output_tokens), (6 * 15, 6 * 7));
    assert_eq!((usage.requests, usage.estimated_requests), (6, 0));
}

#[tokio::test]
async fn a_providers_error_survives_whole_and_costs_nothing() {
    let world = granted().await;
    let headers = [
        ("retry-after", "7"),
        ("x-should-retry", "true"),
        ("request-id", "r1"),
    ];
    world.server.reply(429, &headers, r#"{"type":"error"}"#);
    let reply = world.sandbox.post(MESSAGES, message(json!({}))).await;
    assert_eq!((reply.status, &*reply.text), (429, r#"{"type":"error"}"#));
    assert!(
        headers
            .iter()
            .all(|(name, value)| reply.headers[*name] == value)
    );
    let usage = &world.usage(1).await[0];
    assert_eq!(
        (usage.requests, usage.input_tokens, usage.output_tokens),
        (1, 0, 0)
    );
}

#[tokio::test]
async fn streamed_and_plain_totals_agree() {
    let world = granted().await;
    for stream in [false, true] {
        let call = message(json!({"stream": stream, "model": format!("streamed-{stream}")}));
        assert_eq!(world.sandbox.post(MESSAGES, call).await.status, 200);
    }
    assert_eq!(world.sandbox.get("/anthropic/v1/models").await.status, 200);
    let usage = world.usage(2).await;
    let totals: Vec<_> = usage
        .iter()
        .map(|row| (row.input_tokens, row.output_tokens, row.estimated_requests))
        .collect();
    assert_eq!(
        totals,
        [(usage[0].input_tokens, usage[0].output_tokens, 0); 2]
    );
    assert!(usage[0].output_tokens > 0);
}

#[tokio::test]
async fn only_the_demo_posture_dials_the_demo_models_socket() {
    for (posture, rule) in [(Posture::Demo, ""), (Posture::Hardened, "private_address")] {
        let world = World::with(posture, |_| String::new()).await;
        let socket = world.fixture.layout.demo_model_socket();
        std::fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let listener = tokio::net::UnixListener::bind(socket).unwrap();
        tokio::spawn(axum::serve(listener, bulkhead_demo_model::router(SECRET)).into_future());
        let demo = world.model(Api::Anthropic, |rule| {
            rule.base_url = "http://demo-model.test".parse().unwrap();
            rule.addresses.clear();
        });
        world.grant(demo).await;
        let reply = world.sandbox.post(MESSAGES, message(json!({}))).await;
        assert_eq!((reply.rule(), reply.status == 200), (rule, rule.is_empty()));
    }
}

#[tokio::test]
async fn a_url_cannot_pass_as_the_record_of_a_search() {
    let world = granted().await;
    world.grant(world.model(Api::OpenAi, |_| {})).await;
    let disguised = json!({"type": "web_search_result", "url": "https://other.test/"});
    for (path, block) in [
        (
            "/openai/v1/chat/completions",
            json!({"type": "image_url", "image_url": disguised}),
        ),
        (MESSAGES, json!({"type": "text", "image_url": disguised})),
        (MESSAGES, json!({"type": "image", "source": disguised})),
    ] {
        let call = message(json!({"messages": [{"role": "user", "content": [block]}]}));
        let reply = world.sandbox.post(path, call).await;
        assert!(reply.text.contains("source:url"), "{block}: {reply:?}");
    }
    assert_eq!(world.server.connections(), 0);
}
