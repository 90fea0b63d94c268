//! Opens connections to destinations. Nothing here looks up a name or decides anything.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::{Origin, Scheme};
use bulkhead_mesh::pki::provider;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request};
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::connection::Stream;
use crate::policy::{Destination, Route};

/// For each of TCP, with any upstream proxy's answer, and TLS.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long an address has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// Keeps a silent connection alive through NAT, and finds a dead one.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// On its own, rustls reads 4 KiB at a time.
const TLS_READ_BYTES: usize = 64 << 10;

/// The newest HTTP that a connection may speak.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct Dialler {
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Dialler {
    pub fn new(roots: Arc<RootCertStore>) -> anyhow::Result<Self> {
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols
                .iter()
                .map(|name| name.as_bytes().into())
                .collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self {
            http1: offering(&["http/1.1"]),
            http2: offering(&["h2", "http/1.1"]),
        })
    }

    /// A connection for HTTP. For HTTPS, the server has proved that it is the origin.
    pub async fn http(
        &self,
        destination: &Destination,
        newest: Protocol,
    ) -> io::Result<(Box<dyn Stream>, Protocol)> {
        let origin = destination.origin();
        if origin.scheme == Scheme::Http {
            let stream = match destination.route() {
                Route::Proxied { proxy, .. } => {
                    Box::new(timeout(CONNECT_TIMEOUT, tcp(proxy)).await??)
                }
                _ => self.bytes(destination).await?,
            };
            return Ok((stream, Protocol::Http1));
        }
        let name = match origin.host.address() {
            Some(address) => ServerName::from(address),
            None => ServerName::try_from(origin.host.to_string()).map_err(io::Error::other)?,
        };
        let tls = match newest {
            Protocol::Http1 => &self.http1,
            Protocol::Http2 => &self.http2,
        };
        let stream = BufReader::with_capacity(TLS_READ_BYTES, self.bytes(destination).await?);
        let stream = timeout(CONNECT_TIMEOUT, tls.connect(name, stream)).await??;
        let protocol = match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => Protocol::Http2,
            _ => Protocol::Http1,
        };
        Ok((Box::new(stream), protocol))
    }

    /// A bare connection to the origin's port.
    pub async fn bytes(&self, destination: &Destination) -> io::Result<Box<dyn Stream>> {
        let connecting = async {
            let stream: Box<dyn Stream> = match destination.route() {
                Route::Direct(sockets) => Box::new(tcp(sockets).await?),
                Route::DemoModel(socket) => Box::new(UnixStream::connect(socket).await?),
                Route::Proxied { proxy, credentials } => {
                    through(
                        tcp(proxy).await?,
                        credentials.as_ref(),
                        destination.origin(),
                    )
                    .await?
                }
            };
            Ok(stream)
        };
        timeout(CONNECT_TIMEOUT, connecting).await?
    }
}

/// The first of the addresses to answer.
async fn tcp(sockets: &[SocketAddr]) -> io::Result<TcpStream> {
    let attempt = |(place, socket): (u32, SocketAddr)| async move {
        if place > 0 {
            tokio::time::sleep(HEAD_START * place).await;
        }
        TcpStream::connect(socket).await
    };
    let mut attempts: FuturesUnordered<_> = (0..).zip(sockets.to_vec()).map(attempt).collect();
    let mut first_error = None;
    while let Some(result) = attempts.next().await {
        match result {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                sockopt::set_socket_keepalive(&stream, true)?;
                sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
                sockopt::set_tcp_keepintvl(&stream, KEEPALIVE)?;
                return Ok(stream);
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| io::Error::other("the upstream proxy has no address")))
}

/// Asks the upstream proxy for a tunnel.
async fn through(
    proxy: TcpStream,
    credentials: Option<&HeaderValue>,
    origin: &Origin,
) -> io::Result<Box<dyn Stream>> {
    let authority = format!("{}:{}", origin.host, origin.port);
    let mut request = Request::connect(&authority).header(HOST, &authority);
    if let Some(credentials) = credentials {
        request = request.header(PROXY_AUTHORIZATION, credentials);
    }
    let request = request.body(String::new()).map_err(io::Error::other)?;
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(proxy));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    let asking = async move {
        let reply = sender
            .send_request(request)
            .await
            .map_err(io::Error::other)?;
        if !reply.status().is_success() {
            let status = reply.status();
            return Err(io::Error::other(format!(
                "the upstream proxy answered {status}"
            )));
        }
        hyper::upgrade::on(reply).await.map_err(io::Error::other)
    };
    let driving = async { connection.with_upgrades().await.map_err(io::Error::other) };
    let (tunnel, ()) = tokio::try_join!(asking, driving)?;
    Ok(Box::new(TokioIo::new(tunnel)))
}
