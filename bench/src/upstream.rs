//! A model server that does next to nothing, so that it hides none of a proxy's own time.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

pub const KEY: &str = "sk-bench-0123456789abcdef";
/// The text of every reply that is not streamed.
pub const ANSWER: &str = "Done.";
const EVENT_INTERVAL: Duration = Duration::from_millis(20);

pub struct Upstream {
    pub address: SocketAddr,
    pub streams: Arc<Streams>,
}

#[derive(Default)]
pub struct Streams {
    pub opened: AtomicUsize,
    /// The text events sent, in all streams.
    pub deltas: AtomicUsize,
    /// Streams go on until this is set.
    pub finish: AtomicBool,
}

impl Upstream {
    pub fn start() -> Self {
        let streams = Arc::<Streams>::default();
        let router = axum::Router::new().route("/v1/messages", post(answer));
        let address = bulkhead_tests::serve(router.with_state(streams.clone()));
        Self { address, streams }
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.address)
    }
}

/// A shell command that calls the model from inside a BusyBox sandbox, and prints the reply.
pub fn call_from_inside(stream: bool) -> String {
    let messages = [json!({"role": "user", "content": "Go on."})];
    let body =
        json!({"model": "bench", "max_tokens": 64_000, "stream": stream, "messages": messages});
    let accept = if stream {
        "text/event-stream"
    } else {
        "application/json"
    };
    format!(
        "wget -q -O - -Y off --header 'Content-Type: application/json' --header 'Accept: {accept}' \
         --post-data '{body}' \"$ANTHROPIC_BASE_URL/v1/messages\""
    )
}

/// How a reply that is not streamed says what arrived.
pub fn message_id(request_bytes: usize) -> String {
    format!("msg_of_{request_bytes}_bytes")
}

async fn answer(State(streams): State<Arc<Streams>>, headers: HeaderMap, body: Bytes) -> Response {
    let has = |name, value| headers.get(name).is_some_and(|found| found == value);
    if !has("x-api-key", KEY) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    if has("accept", "text/event-stream") {
        return ([("content-type", "text/event-stream")], stream(streams)).into_response();
    }
    let reply = format!(
        r#"{{"id":"{}","type":"message","role":"assistant","model":"bench","content":[{{"type":"text","text":"{ANSWER}"}}],"stop_reason":"end_turn","usage":{{"input_tokens":{},"output_tokens":2}}}}"#,
        message_id(body.len()),
        body.len() / 4
    );
    ([("content-type", "application/json")], reply).into_response()
}

fn stream(streams: Arc<Streams>) -> Body {
    let event = |data: Value| {
        let kind = data["type"].as_str().unwrap_or_default();
        Ok::<_, Infallible>(format!("event: {kind}\ndata: {data}\n\n"))
    };
    Body::from_stream(async_stream::stream! {
        streams.opened.fetch_add(1, Ordering::Relaxed);
        let usage = json!({"input_tokens": 10, "output_tokens": 0});
        yield event(json!({"type": "message_start", "message": {"model": "bench", "usage": usage}}));
        let mut sent = 0;
        while !streams.finish.load(Ordering::Relaxed) {
            let delta = json!({"type": "text_delta", "text": "word "});
            yield event(json!({"type": "content_block_delta", "index": 0, "delta": delta}));
            streams.deltas.fetch_add(1, Ordering::Relaxed);
            sent += 1;
            tokio::time::sleep(EVENT_INTERVAL).await;
        }
        yield event(json!({"type": "message_delta", "usage": {"output_tokens": sent}}));
        yield event(json!({"type": "message_stop"}));
    })
}
