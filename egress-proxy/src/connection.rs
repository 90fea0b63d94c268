//! Connections from a sandbox, and their bounds.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_grants::Origin;
use bulkhead_mesh::socket;
use futures::future::BoxFuture;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::sessions::Session;
use crate::stall::StallGuard;
use crate::{lock, request};

/// For one session. Further connections wait in the socket's backlog.
const MAX_CONNECTIONS: usize = 128;
/// For a request's head to arrive whole, counted from the end of the reply before it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = 256 << 10;
/// How long a sandbox may leave a reply unread.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// One HTTP conversation with a sandbox.
pub struct Connection {
    pub session: Arc<Session>,
    /// Cancelled to drop the socket, with all that runs on it.
    pub cut: CancellationToken,
    /// The origin that was asked for, if this conversation is inside a CONNECT.
    pub inside: Option<Origin>,
    sequel: Mutex<Option<BoxFuture<'static, ()>>>,
}

pub async fn listen(session: Arc<Session>, listener: UnixListener) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let accepting = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            let stream = StallGuard::new(socket::accept(&listener).await, STALL_TIMEOUT);
            let cut = session.closed.child_token();
            let serving = Connection::serve(session.clone(), cut.clone(), None, stream);
            session.tasks.spawn(async move {
                tokio::select! {
                    biased;
                    () = cut.cancelled() => {}
                    () = serving => {}
                }
                drop(place);
            });
        }
    };
    tokio::select! {
        () = accepting => {}
        () = session.closed.cancelled() => {}
        () = session.proxy.mesh.shutdown.cancelled() => {}
    }
}

impl Connection {
    /// Answers each request in turn, then runs whatever the last one upgraded to.
    pub fn serve(
        session: Arc<Session>,
        cut: CancellationToken,
        inside: Option<Origin>,
        stream: impl Stream,
    ) -> BoxFuture<'static, ()> {
        let connection = Arc::new(Self {
            session,
            cut,
            inside,
            sequel: Mutex::default(),
        });
        Box::pin(async move {
            connection.clone().speak_http(stream).await;
            let sequel = lock(&connection.sequel).take();
            if let Some(sequel) = sequel {
                sequel.await;
            }
        })
    }

    /// Leaves work for when HTTP ends. It runs on the connection's task, under its bounds.
    pub fn then(&self, sequel: impl Future<Output = ()> + Send + 'static) {
        *lock(&self.sequel) = Some(Box::pin(sequel));
    }

    async fn speak_http(self: Arc<Self>, stream: impl Stream) {
        let shutdown = self.session.proxy.mesh.shutdown.clone();
        let service = service_fn(move |request| {
            let connection = self.clone();
            async move { Ok::<_, Infallible>(request::answer(&connection, request).await) }
        });
        let http = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let mut http = pin!(http.with_upgrades());
        if shutdown.run_until_cancelled(http.as_mut()).await.is_none() {
            http.as_mut().graceful_shutdown();
            let _ = http.await;
        }
    }
}
