//! Streams a server's reply to the sandbox, a chunk at a time: decoded, metered, then masked.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_model::{Call, Meter, Spent};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{Method, Response, StatusCode};
use http_body::Body as _;
use hyper::body::Incoming;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::audit::Subject;
use crate::budget::Charge;
use crate::content::{self, Body, Encoding};
use crate::headers;
use crate::mask::Masker;
use crate::refusal::Refusal;
use crate::sessions::Running;
use crate::trace::Trace;
use crate::upstream::SILENCE_TIMEOUT;

const DECODED_CHUNK_BYTES: usize = 64 << 10;
/// A stream with no final usage is charged at least this, as a model can think without showing it.
const UNSEEN_TOKENS_PER_SECOND: u32 = 200;

type Chunks = BoxStream<'static, io::Result<Bytes>>;

pub fn relay(
    reply: Response<Incoming>,
    subject: &Subject,
    mut masker: Masker,
    mut metering: Option<Metering>,
    running: Arc<Running>,
    trace: &Trace,
) -> Result<Response<Body>, Refusal> {
    let unreadable =
        |what: &str| Refusal::upstream("bad_reply", format!("the server's reply {what}"));
    if reply.status().is_informational() {
        return Err(unreadable("is an upgrade that was not granted"));
    }
    if !headers::tokens(reply.headers(), TRANSFER_ENCODING)
        .all(|name| name.eq_ignore_ascii_case(b"chunked"))
    {
        return Err(unreadable("has an unknown Transfer-Encoding"));
    }
    let mut response = head(&reply, &masker);
    if reply.body().is_end_stream() || subject.method == Method::HEAD {
        metering.iter_mut().for_each(Metering::complete);
        return Ok(response);
    }
    // A reply that need not be read passes as it came.
    let mut encoding = None;
    if metering.is_some() || !masker.is_empty() {
        encoding = Encoding::of(reply.headers())
            .map_err(|_| unreadable("has an unknown Content-Encoding"))?;
    }
    // Either makes the server's length untrue.
    if encoding.is_some() || metering.as_ref().is_some_and(|metering| metering.is_stream) {
        response.headers_mut().remove(CONTENT_LENGTH);
        response.headers_mut().remove(CONTENT_ENCODING);
    }
    let mut chunks: Chunks = content::chunks(reply.into_body()).boxed();
    if let Some(encoding) = encoding {
        let decoded = encoding.decode(StreamReader::new(chunks));
        chunks = ReaderStream::with_capacity(decoded, DECODED_CHUNK_BYTES).boxed();
    }

    let (subject, trace) = (subject.clone(), trace.clone());
    *response.body_mut() = content::streamed(async_stream::stream! {
        let refusal = loop {
            match next(&mut chunks, metering.as_mut()).await {
                Ok(Some(chunk)) => {
                    trace.heard();
                    yield Ok(masker.feed(chunk));
                }
                Ok(None) => {
                    yield Ok(masker.finish());
                    return;
                }
                Err(refusal) => break refusal,
            }
        };
        drop(chunks);
        let last_event = metering.take().and_then(|metering| metering.error_event(&refusal));
        running.session().record_refusal(&subject, &refusal, Some(&trace));
        // With no event to tell of it, the connection is broken, so that the reply cannot look whole.
        yield last_event.ok_or_else(|| io::ErrorKind::UnexpectedEof.into());
    });
    Ok(response)
}

/// The answer to give the sandbox, if the server has accepted a WebSocket.
pub fn accepting_websocket(reply: &Response<Incoming>, masker: &Masker) -> Option<Response<Body>> {
    let accepted = reply.status() == StatusCode::SWITCHING_PROTOCOLS
        && headers::names_websocket(reply.headers());
    accepted.then(|| {
        let mut response = head(reply, masker);
        headers::add_websocket(response.headers_mut());
        response
    })
}

/// Built afresh, which leaves behind the server's reason phrase.
fn head(reply: &Response<Incoming>, masker: &Masker) -> Response<Body> {
    let mut response = Response::default();
    *response.status_mut() = reply.status();
    *response.headers_mut() = headers::for_sandbox(reply.headers());
    masker.mask_headers(response.headers_mut());
    response
}

async fn next(
    chunks: &mut Chunks,
    metering: Option<&mut Metering>,
) -> Result<Option<Bytes>, Refusal> {
    let chunk = tokio::time::timeout(SILENCE_TIMEOUT, chunks.next()).await;
    let chunk =
        chunk.map_err(|_| Refusal::upstream("upstream_silent", "the server fell silent"))?;
    // The cause is left out, as it could quote the reply.
    let chunk = chunk
        .transpose()
        .map_err(|_| Refusal::upstream("upstream_broke", "the server's reply broke off"))?;
    match (metering, &chunk) {
        (Some(metering), Some(chunk)) => metering.feed(chunk)?,
        (Some(metering), None) => metering.complete(),
        (None, _) => {}
    }
    Ok(chunk)
}

/// Counts a model's reply. Dropping it settles the call's charge, however far the reply got.
pub struct Metering {
    call: Call,
    charge: Charge,
    meter: Meter,
    is_stream: bool,
    sent_at: Instant,
    heard_at: Instant,
    longest_silence: Duration,
    /// Bytes yet to come, if that is known. A reply of known length is not read past its last.
    left: Option<u64>,
}

impl Metering {
    /// `None` for an error, which costs nothing.
    pub fn start(
        call: Call,
        mut charge: Charge,
        sent_at: Instant,
        reply: &Response<Incoming>,
    ) -> Option<Self> {
        if !reply.status().is_success() {
            charge.due = Some(Spent::default());
            return None;
        }
        let content_type = reply
            .headers()
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok());
        let is_encoded = reply.headers().contains_key(CONTENT_ENCODING);
        Some(Self {
            meter: Meter::new(&call, content_type),
            is_stream: content_type
                .is_some_and(|name| name.to_ascii_lowercase().contains("text/event-stream")),
            sent_at,
            heard_at: sent_at,
            longest_silence: Duration::ZERO,
            left: reply.body().size_hint().exact().filter(|_| !is_encoded),
            call,
            charge,
        })
    }

    fn feed(&mut self, chunk: &[u8]) -> Result<(), Refusal> {
        if self.is_stream && self.meter.so_far() > self.charge.ceiling {
            let message = "the token budget ran out during this reply; raise it with `bulkhead change submit`";
            return Err(Refusal::blocked("token_budget", message));
        }
        self.meter.feed(chunk);
        self.longest_silence = self.longest_silence.max(self.heard_at.elapsed());
        self.heard_at = Instant::now();
        self.left = self
            .left
            .map(|left| left.saturating_sub(chunk.len() as u64));
        Ok(())
    }

    fn complete(&mut self) {
        self.left = Some(0);
    }

    fn error_event(self, refusal: &Refusal) -> Option<Bytes> {
        let event = || bulkhead_model::stream_error(&self.call, &refusal.to_string()).into();
        self.is_stream.then(event)
    }
}

impl Drop for Metering {
    fn drop(&mut self) {
        let mut spent = self.meter.finish();
        if spent.estimated {
            let reserved = self.charge.reserved.output_tokens;
            let during = |time: Duration| reserved.min((time * UNSEEN_TOKENS_PER_SECOND).as_secs());
            let is_whole = self.left == Some(0);
            let unseen = match (self.is_stream, is_whole) {
                // The sandbox chooses whether a chat stream reports its usage.
                (true, true) => during(self.longest_silence),
                (true, false) => during(self.sent_at.elapsed()),
                (false, true) => 0,
                (false, false) => reserved,
            };
            spent.output_tokens = spent.output_tokens.max(unseen);
        }
        self.charge.due = Some(spent);
    }
}
