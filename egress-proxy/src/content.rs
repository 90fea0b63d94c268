//! Message bodies: reading one whole within bounds, and undoing compression.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, StatusCode};
use http_body::{Body as _, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::headers;
use crate::refusal::Refusal;

/// A model request's body, both as sent and as decoded.
const MAX_BODY_BYTES: usize = 32 << 20;
/// Bodies up to this size draw only on memory that is their session's own.
const SMALL_BODY_BYTES: usize = 2 << 20;
const SESSION_SMALL_BYTES: usize = 8 << 20;
const SESSION_LARGE_BYTES: usize = 2 * MAX_BODY_BYTES;
const SHARED_LARGE_BYTES: usize = 512 << 20;
const MEMORY_TIMEOUT: Duration = Duration::from_secs(120);
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a refused body is thrown away, so that its sender gets as far as reading the answer.
const MAX_DISCARD_BYTES: usize = 128 << 20;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn full(bytes: Bytes) -> Body {
    Full::new(bytes)
        .map_err(|never| match never {})
        .boxed_unsync()
}

pub fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

/// A body's data. Trailers are dropped, as they are headers that nothing has judged.
pub fn chunks(body: Incoming) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin {
    body.into_data_stream().map_err(io::Error::other)
}

pub async fn discard(body: Incoming) {
    let (mut chunks, mut bytes) = (chunks(body), 0);
    let discarding = async {
        while bytes < MAX_DISCARD_BYTES
            && let Some(Ok(chunk)) = chunks.next().await
        {
            bytes += chunk.len();
        }
    };
    let _ = timeout(DISCARD_TIMEOUT, discarding).await;
}

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

/// An encoding that the proxy cannot undo, or several on top of each other.
pub struct UnknownEncoding;

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, UnknownEncoding> {
        let mut names = headers::tokens(headers, CONTENT_ENCODING).map(<[u8]>::to_ascii_lowercase);
        match (names.next().as_deref(), names.next()) {
            (None | Some(b"identity"), None) => Ok(None),
            (Some(b"gzip" | b"x-gzip"), None) => Ok(Some(Self::Gzip)),
            (Some(b"deflate"), None) => Ok(Some(Self::Deflate)),
            (Some(b"br"), None) => Ok(Some(Self::Brotli)),
            (Some(b"zstd"), None) => Ok(Some(Self::Zstd)),
            _ => Err(UnknownEncoding),
        }
    }

    pub fn decode<'a>(
        self,
        encoded: impl AsyncBufRead + Send + 'a,
    ) -> Pin<Box<dyn AsyncRead + Send + 'a>> {
        match self {
            Self::Gzip => {
                let mut decoder = GzipDecoder::new(encoded);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
            Self::Deflate => Box::pin(ZlibDecoder::new(encoded)),
            Self::Brotli => Box::pin(BrotliDecoder::new(encoded)),
            Self::Zstd => {
                let mut decoder = ZstdDecoder::new(encoded);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
        }
    }
}

/// Room for large bodies, which all sessions share.
pub struct SharedMemory(Arc<Semaphore>);

impl Default for SharedMemory {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(SHARED_LARGE_BYTES)))
    }
}

pub struct SessionMemory {
    small: [Arc<Semaphore>; 1],
    /// The session's share, then the shared room.
    large: [Arc<Semaphore>; 2],
}

/// Bytes that count against their session until the last of them is sent.
struct Counted {
    bytes: Vec<u8>,
    _room: Vec<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl SessionMemory {
    pub fn new(shared: &SharedMemory) -> Self {
        let room = |bytes| Arc::new(Semaphore::new(bytes));
        Self {
            small: [room(SESSION_SMALL_BYTES)],
            large: [room(SESSION_LARGE_BYTES), shared.0.clone()],
        }
    }

    /// The whole body, decoded.
    pub async fn read(&self, headers: &HeaderMap, body: &mut Incoming) -> Result<Bytes, Refusal> {
        let encoding = Encoding::of(headers).map_err(|UnknownEncoding| {
            bad_body("its Content-Encoding is not one of gzip, deflate, br and zstd")
        })?;
        let declared = body.size_hint().exact();
        let declared = declared.map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        if declared > Some(MAX_BODY_BYTES) {
            return Err(too_large());
        }
        // The most that could be needed is taken at once, so that two readers cannot deadlock.
        let most = declared.unwrap_or(MAX_BODY_BYTES) + encoding.map_or(0, |_| MAX_BODY_BYTES);
        let mut room = self.take(most).await?;

        let read = timeout(BODY_TIMEOUT, read_to_end(body, declared)).await;
        let mut bytes = read.map_err(|_| bad_body("it arrived too slowly"))??;
        if let Some(encoding) = encoding {
            // The room goes with the work, which a hang-up does not stop.
            let decoding = tokio::task::spawn_blocking(move || (decode(encoding, &bytes), room));
            let (decoded, kept) = decoding
                .await
                .map_err(|_| bad_body("it cannot be decoded"))?;
            (bytes, room) = (decoded?, kept);
        }
        bytes.shrink_to_fit();
        for permit in &mut room {
            drop(permit.split(most - bytes.len()));
        }
        Ok(Bytes::from_owner(Counted { bytes, _room: room }))
    }

    async fn take(&self, bytes: usize) -> Result<Vec<OwnedSemaphorePermit>, Refusal> {
        let rooms: &[_] = if bytes <= SMALL_BODY_BYTES {
            &self.small
        } else {
            &self.large
        };
        let taking = async {
            let mut permits = Vec::new();
            for room in rooms {
                let taking = room.clone().acquire_many_owned(bytes.try_into().ok()?);
                permits.push(taking.await.ok()?);
            }
            Some(permits)
        };
        let taken = timeout(MEMORY_TIMEOUT, taking).await.ok().flatten();
        taken.ok_or_else(|| Refusal::unavailable("busy", "too many large requests at once; retry"))
    }
}

async fn read_to_end(body: &mut Incoming, declared: Option<usize>) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::with_capacity(declared.unwrap_or(0));
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| bad_body("it was cut short"))?;
        let chunk = frame.into_data().unwrap_or_default();
        if bytes.len() + chunk.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn decode(encoding: Encoding, encoded: &[u8]) -> Result<Vec<u8>, Refusal> {
    let mut decoder = encoding.decode(encoded).take(MAX_BODY_BYTES as u64 + 1);
    let mut decoded = Vec::new();
    let read = futures::executor::block_on(decoder.read_to_end(&mut decoded));
    match read.map_err(|_| bad_body("it does not match its Content-Encoding"))? {
        ..=MAX_BODY_BYTES => Ok(decoded),
        _ => Err(too_large()),
    }
}

fn bad_body(why: &str) -> Refusal {
    Refusal::blocked(
        "bad_body",
        format!("the request's body cannot be read: {why}"),
    )
}

fn too_large() -> Refusal {
    let message = format!(
        "a model request is at most {} MiB; send less",
        MAX_BODY_BYTES >> 20
    );
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
}
