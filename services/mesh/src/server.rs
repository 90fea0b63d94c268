//! Serving gRPC to the other members of the mesh.

use std::io;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::{Stream, StreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::Connected;

use crate::access::Access;
use crate::pki::{self, Identity};
use crate::{AccessTable, Mesh, Service, socket};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 64;
/// How long calls in progress may go on after a shutdown begins.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

impl Mesh {
    /// Serves `routes` and the health check, behind `table`, until shutdown.
    pub async fn serve(&self, table: AccessTable, routes: Routes) -> Result<()> {
        let identity = self.layout.identity_file(self.service);
        Identity::load(&identity)?;
        let path = self.layout.socket_file(self.service);
        let listener = socket::listen(&path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        tracing::info!("serving the mesh");

        let (_reporter, health) = tonic_health::server::health_reporter();
        let server = self.service;
        let serving = Server::builder()
            .layer(tower::layer::layer_fn(move |inner| Access {
                server,
                table,
                inner,
            }))
            .add_routes(routes.add_service(health))
            .serve_with_incoming_shutdown(
                connections(listener, identity),
                self.shutdown.cancelled(),
            );
        let drained = async {
            self.shutdown.cancelled().await;
            tokio::time::sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            result = serving => result.context("the mesh server failed"),
            () = drained => Ok(()),
        }
    }
}

fn connections(
    listener: UnixListener,
    identity: PathBuf,
) -> impl Stream<Item = io::Result<Connection>> {
    let identity: Arc<Path> = identity.into();
    stream::unfold(listener, |listener| async {
        Some((socket::accept(&listener).await, listener))
    })
    .map(move |stream| handshake(stream, identity.clone()))
    .buffer_unordered(MAX_HANDSHAKES)
    .filter_map(|result| async {
        let refused =
            |error: &anyhow::Error| tracing::warn!("refused a mesh connection: {error:#}");
        result.inspect_err(refused).ok().map(Ok)
    })
}

async fn handshake(stream: UnixStream, identity: Arc<Path>) -> Result<Connection> {
    let acceptor = TlsAcceptor::from(Arc::new(Identity::load(&identity)?.server_config()?));
    Ok(Connection(
        tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??,
    ))
}

/// The service named by the connection's verified certificate.
#[derive(Clone, Copy)]
pub(crate) struct Caller(pub(crate) Option<Service>);

/// Who made a call that [`Mesh::serve`] has let in.
pub fn caller<T>(request: &tonic::Request<T>) -> Option<Service> {
    request.extensions().get::<Caller>()?.0
}

struct Connection(TlsStream<UnixStream>);

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        let chain = self.0.get_ref().1.peer_certificates();
        Caller(chain.and_then(<[_]>::first).and_then(pki::holder))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
