//! Sends requests over pooled connections.
//!
//! A pool belongs to one session and one [`Destination`], checked addresses included. So a request
//! can only ride a connection that it would have been allowed to open.

use std::collections::HashMap;
use std::error::Error;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use bulkhead_grants::Scheme;
use http::header::PROXY_AUTHORIZATION;
use http::{HeaderMap, Method, Request, Response, Uri};
use hyper::body::Incoming;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tower::util::BoxCloneSyncService;

use crate::connection::Stream;
use crate::content::Body;
use crate::dial::{Dialler, Protocol};
use crate::lock;
use crate::policy::{Destination, Route};
use crate::refusal::Refusal;

/// How long a server may say nothing, before its reply or in the middle of it.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_POOLS: usize = 16;
const MAX_IDLE_PER_POOL: usize = 16;
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
/// What a server can send ahead of a slow reader.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;

type Pool = Client<BoxCloneSyncService<Uri, Dialled, io::Error>, Body>;

/// A request as the server will get it.
pub struct Outbound {
    pub method: Method,
    /// The path and query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Body,
    pub newest: Protocol,
}

pub struct Failure {
    /// Whether the server may have got the request.
    pub sent: bool,
    pub refusal: Refusal,
}

pub struct Pools {
    dialler: Arc<Dialler>,
    pools: Mutex<HashMap<(Destination, Protocol), Arc<Pool>>>,
}

impl Pools {
    pub fn new(dialler: Arc<Dialler>) -> Self {
        let pools = Mutex::default();
        Self { dialler, pools }
    }

    /// Sends one request, and follows no redirect.
    pub async fn send(
        &self,
        destination: &Destination,
        outbound: Outbound,
    ) -> Result<Response<Incoming>, Failure> {
        let origin = destination.origin();
        let failure = |sent, cause: &(dyn Error + 'static)| {
            // Once a server has had the request, what lies below hyper's own error can quote it,
            // as an HTTP/2 GOAWAY does, and so could hold the secret.
            let depth = if sent { 2 } else { usize::MAX };
            let causes = std::iter::successors(Some(cause), |&cause| cause.source());
            let cause = causes.take(depth).last();
            let cause = cause.map(ToString::to_string).unwrap_or_default();
            let refusal = Refusal::upstream(
                "upstream_failed",
                format!("{origin} gave no reply: {cause}"),
            );
            Failure { sent, refusal }
        };
        let uri = Uri::builder()
            .scheme(origin.scheme.as_str())
            .authority(origin.authority())
            .path_and_query(outbound.target);
        let mut request = Request::new(outbound.body);
        *request.method_mut() = outbound.method;
        *request.uri_mut() = uri.build().map_err(|error| failure(false, &error))?;
        *request.headers_mut() = outbound.headers;
        if let Route::Proxied {
            credentials: Some(credentials),
            ..
        } = destination.route()
            && origin.scheme == Scheme::Http
        {
            (request.headers_mut()).insert(PROXY_AUTHORIZATION, credentials.clone());
        }
        let reply = self.pool(destination, outbound.newest).request(request);
        let reply = tokio::time::timeout(SILENCE_TIMEOUT, reply).await;
        let reply = reply.map_err(|silence| failure(true, &silence))?;
        reply.map_err(|error| failure(!error.is_connect(), &error))
    }

    fn pool(&self, destination: &Destination, newest: Protocol) -> Arc<Pool> {
        let key = (destination.clone(), newest);
        let mut pools = lock(&self.pools);
        if pools.len() >= MAX_POOLS && !pools.contains_key(&key) {
            pools.clear();
        }
        let new = || Arc::new(new_pool(self.dialler.clone(), destination.clone(), newest));
        pools.entry(key).or_insert_with(new).clone()
    }
}

fn new_pool(dialler: Arc<Dialler>, destination: Destination, newest: Protocol) -> Pool {
    let absolute_form = destination.origin().scheme == Scheme::Http
        && matches!(destination.route(), Route::Proxied { .. });
    // The request's URL has no say in where this dials.
    let connector = tower::service_fn(move |_: Uri| {
        let (dialler, destination) = (dialler.clone(), destination.clone());
        async move {
            let (stream, protocol) = dialler.http(&destination, newest).await?;
            Ok(Dialled {
                stream: TokioIo::new(stream),
                protocol,
                absolute_form,
            })
        }
    });
    Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(MAX_IDLE_PER_POOL)
        .http2_initial_stream_window_size(STREAM_WINDOW_BYTES)
        .http2_initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .build(BoxCloneSyncService::new(connector))
}

struct Dialled {
    stream: TokioIo<Box<dyn Stream>>,
    protocol: Protocol,
    absolute_form: bool,
}

impl Connection for Dialled {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.absolute_form);
        match self.protocol {
            Protocol::Http1 => connected,
            Protocol::Http2 => connected.negotiated_h2(),
        }
    }
}

impl Read for Dialled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl Write for Dialled {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
