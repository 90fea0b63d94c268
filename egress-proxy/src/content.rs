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
/// Bodies up to this size, as sent and as decoded, draw only on memory that is their session's own.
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

/// One request's share of each room that it draws on.
struct Room(Vec<OwnedSemaphorePermit>);

/// Bytes that count against their session until the last of them is sent.
struct Counted {
    bytes: Vec<u8>,
    _room: Room,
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
        let mut chunks = body.into_data_stream().fuse();
        let mut sent = Vec::new();
        let mut room;
        // A body's size may show only as it is read or decoded, so the session's own room is tried
        // first. Whoever holds the large room never waits for another, so none can deadlock.
        for (rooms, limit) in [
            (&self.small[..], SMALL_BODY_BYTES),
            (&self.large[..], MAX_BODY_BYTES),
        ] {
            // Brotli's window alone can take 16 MiB, however little it yields.
            let is_cramped = matches!(encoding, Some(Encoding::Brotli)) && limit < MAX_BODY_BYTES;
            if declared > Some(limit) || is_cramped {
                continue;
            }
            let most = declared.unwrap_or(limit) + encoding.map_or(0, |_| limit);
            room = Room::take(rooms, most).await?;
            sent.reserve_exact(declared.unwrap_or(0).saturating_sub(sent.len()));
            let read = timeout(BODY_TIMEOUT, read_past(limit, &mut chunks, &mut sent)).await;
            read.map_err(|_| bad_body("it arrived too slowly"))??;
            if sent.len() > limit {
                continue;
            }
            let Some(encoding) = encoding else {
                return Ok(room.hold(sent));
            };
            // The room goes with the work, which a hang-up does not stop.
            let decoding = move || (decode_past(limit, encoding, &sent), sent, room);
            let decoding = tokio::task::spawn_blocking(decoding).await;
            let decoded;
            (decoded, sent, room) = decoding.map_err(|_| bad_body("it cannot be decoded"))?;
            let decoded = decoded?;
            if decoded.len() <= limit {
                return Ok(room.hold(decoded));
            }
        }
        Err(too_large())
    }
}

impl Room {
    async fn take(rooms: &[Arc<Semaphore>], bytes: usize) -> Result<Self, Refusal> {
        let taking = async {
            let mut permits = Vec::new();
            for room in rooms {
                let taking = room.clone().acquire_many_owned(bytes.try_into().ok()?);
                permits.push(taking.await.ok()?);
            }
            Some(Self(permits))
        };
        let taken = timeout(MEMORY_TIMEOUT, taking).await.ok().flatten();
        taken.ok_or_else(|| Refusal::unavailable("busy", "too many large requests at once; retry"))
    }

    /// Gives back all that the bytes do not need.
    fn hold(mut self, mut bytes: Vec<u8>) -> Bytes {
        bytes.shrink_to_fit();
        for permit in &mut self.0 {
            drop(permit.split(permit.num_permits().saturating_sub(bytes.len())));
        }
        Bytes::from_owner(Counted { bytes, _room: self })
    }
}

/// Reads to the end, or to the first chunk that passes the limit.
async fn read_past(
    limit: usize,
    chunks: &mut (impl Stream<Item = hyper::Result<Bytes>> + Unpin),
    bytes: &mut Vec<u8>,
) -> Result<(), Refusal> {
    while bytes.len() <= limit
        && let Some(chunk) = chunks.next().await
    {
        bytes.extend_from_slice(&chunk.map_err(|_| bad_body("it was cut short"))?);
    }
    Ok(())
}

/// Decodes to the end, or to one byte past the limit.
fn decode_past(limit: usize, encoding: Encoding, encoded: &[u8]) -> Result<Vec<u8>, Refusal> {
    let mut decoder = encoding.decode(encoded).take(limit as u64 + 1);
    let mut decoded = Vec::new();
    let read = futures::executor::block_on(decoder.read_to_end(&mut decoded));
    read.map_err(|_| bad_body("it does not match its Content-Encoding"))?;
    Ok(decoded)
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
