//! A model call at the proxy's socket, beside nginx on a Unix socket.

use std::time::Instant;

use anyhow::{Result, ensure};
use bulkhead_proto::sandbox::{ANTHROPIC_PREFIX, DUMMY_KEY};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};
use tokio::net::{TcpStream, UnixStream};

use crate::Bench;
use crate::measure::{Connection, block_on, http_over, median, millis_since, pause, side_by_side};
use crate::nginx::Nginx;
use crate::report::{ANY, Row, Target};
use crate::upstream::{KEY, message_id};

/// In all, these stay under the 5,000 requests that a session may send at once.
const BLOCKS: usize = 15;
const CALLS_IN_A_BLOCK: usize = 200;

pub fn rows(bench: &mut Bench) -> Result<Vec<Row>> {
    let blocks = bench.scaled(BLOCKS, 3);
    let rig = bench.shared();
    let (group, upstream) = (rig.busybox_group(""), rig.upstream.address);
    let socket = rig.dir.join("model.sock");
    let servers = format!(
        r#"upstream model {{ server {upstream}; keepalive 16; keepalive_requests 1000000; }}
        server {{
            listen unix:{};
            location {ANTHROPIC_PREFIX}/ {{
                proxy_pass http://model/;
                proxy_set_header Connection ""; proxy_set_header x-api-key {KEY};
            }}
        }}"#,
        socket.display()
    );
    let _nginx = Nginx::start(rig, "model", &servers)?;

    let mut rows = Vec::new();
    for (name, bytes, most) in [("model-1kb", 1000, 1.5), ("model-200kb", 200_000, 2.0)] {
        let (session, body) = (rig.start_settled(&group, "runc"), conversation(bytes));
        let connect = |path| block_on(async { http_over(UnixStream::connect(path).await?).await });
        let (mut proxy, mut nginx) = (connect(session.egress_socket()?)?, connect(socket.clone())?);
        let block = |connection: &mut Connection| {
            // What the gateway still has to store must not fall on nginx's time.
            rig.flush_audit();
            pause();
            block_on(time_block(connection, ANTHROPIC_PREFIX, DUMMY_KEY, &body))
        };
        let medians = side_by_side(blocks, || block(&mut proxy), || block(&mut nginx))?;
        rows.push(Row::new((name, ANY), "µs", medians, Target::MaxRatio(most)));

        rig.flush_audit();
        let direct = block_on(async {
            let stream = TcpStream::connect(upstream).await?;
            stream.set_nodelay(true)?;
            time_block(&mut http_over(stream).await?, "", KEY, &body).await
        })?;
        eprintln!("  {name}: {direct:.0} µs with no proxy at all");
        session.remove();
    }
    Ok(rows)
}

/// The median microseconds of a run of calls, one at a time.
async fn time_block(to: &mut Connection, prefix: &str, key: &str, body: &Bytes) -> Result<f64> {
    let (mut samples, expected) = (Vec::new(), message_id(body.len()));
    for _ in 0..CALLS_IN_A_BLOCK {
        let request = Request::post(format!("{prefix}/v1/messages"))
            .header("host", "127.0.0.1")
            .header("content-type", "application/json")
            .header("anthropic-version", "2023-06-01")
            .header("x-api-key", key)
            .body(Full::new(body.clone()))?;
        to.ready().await?;
        let began = Instant::now();
        let (head, reply) = to.send_request(request).await?.into_parts();
        let reply = reply.collect().await?.to_bytes();
        samples.push(millis_since(began) * 1e3);
        let whole = head.status.is_success() && str::from_utf8(&reply)?.contains(&expected);
        ensure!(whole, "{}: {reply:?}", head.status);
    }
    Ok(median(samples))
}

/// A request of exactly this size, shaped like a coding agent's: one long plain string would
/// flatter the inspector.
fn conversation(bytes: usize) -> Bytes {
    let schema = json!({"type": "object", "properties": {"path": {"type": "string"}}});
    let request = |system: &str, messages: &[Value]| {
        let tools =
            [json!({"name": "read", "description": "Reads a file.", "input_schema": schema})];
        json!({
            "model": "bench", "max_tokens": 1024, "system": system, "tools": tools,
            "messages": messages,
        })
        .to_string()
    };
    let file = "    if let Some(name) = names.get(\"first\") { greet(name); }\n".repeat(64);
    let mut messages = vec![json!({"role": "user", "content": "Make the failing test pass."})];
    while request("", &messages).len() + 2 * file.len() < bytes {
        let (id, input) = (
            format!("toolu_{}", messages.len()),
            json!({"path": "src/lib.rs"}),
        );
        let call = json!({"type": "tool_use", "id": id, "name": "read", "input": input});
        let result = json!({"type": "tool_result", "tool_use_id": id, "content": file});
        let thought = json!({"type": "text", "text": "I will read the next file."});
        messages.push(json!({"role": "assistant", "content": [thought, call]}));
        messages.push(json!({"role": "user", "content": [result]}));
    }
    let room = bytes - request("", &messages).len();
    let system: String = "Be careful. ".chars().cycle().take(room).collect();
    request(&system, &messages).into()
}
