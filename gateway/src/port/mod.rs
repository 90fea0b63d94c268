//! The public port: connections, and TLS.

mod access;
mod body;
mod health_reflection;
mod table;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulkhead_mesh::{Mesh, pki};
use futures::FutureExt;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

pub use self::access::Caller;
use self::access::{Access, Tokens};
pub use self::table::{PENDING_PATH, PUBLIC_ACCESS};
use crate::Settings;
use crate::tasks::Tasks;

const MAX_CONNECTIONS: usize = 512;
const MAX_STREAMS: u32 = 256;
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// How long a connection has for its handshake, for a request's headers, and to show a token.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 8 << 20;
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// A client that is suspended, or paged through, answers no ping for a while.
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the calls on a connection that is being closed may go on.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// The port's TLS, which it must have unless it is published on loopback.
pub fn tls(mesh: &Mesh, settings: &Settings) -> Result<Option<TlsAcceptor>> {
    let config = mesh.layout.config(mesh.service);
    let (chain, key) = (config.join("tls.crt"), config.join("tls.key"));
    if !chain.try_exists()? && !key.try_exists()? {
        ensure!(
            settings.published_on.is_loopback(),
            "BULKHEAD_LISTEN is {}, and any address but loopback requires TLS; put tls.crt and \
             tls.key in $BULKHEAD_HOME/config/gateway",
            settings.published_on
        );
        return Ok(None);
    }
    let load = || {
        let chain = CertificateDer::pem_file_iter(&chain)?.collect::<Result<_, _>>()?;
        let mut config = ServerConfig::builder_with_provider(pki::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(&key)?)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        anyhow::Ok(Some(TlsAcceptor::from(Arc::new(config))))
    };
    load().context(
        "cannot use tls.crt and tls.key in $BULKHEAD_HOME/config/gateway; they must be a PEM \
         certificate chain and its key, readable by the gateway",
    )
}

/// Serves `routes`, behind the access table, until shutdown.
pub async fn serve(
    mesh: &Mesh,
    tasks: &Tasks,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    routes: Routes,
) -> Result<()> {
    let tokens = Tokens::start(mesh, tasks);
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    tracing::info!(address = %listener.local_addr()?, tls = tls.is_some(), "serving the API");
    let accepting = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            let stream = accept(&listener).await;
            let access = Access::new(tokens.clone(), routes.clone());
            let connection = connect(stream, tls.clone(), access, mesh.shutdown.clone());
            drop(tasks.finish(connection.map(move |result| {
                drop(place);
                if let Err(error) = result {
                    tracing::debug!("a connection failed: {error:#}");
                }
                Ok(())
            })));
        }
    };
    mesh.shutdown.run_until_cancelled(accepting).await;
    Ok(())
}

/// The next connection. An error, such as running out of descriptors, never ends the listener.
async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; trying again");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn connect(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    access: Access<Routes>,
    shutdown: CancellationToken,
) -> Result<()> {
    stream.set_nodelay(true)?;
    match tls {
        Some(tls) => {
            let stream = tokio::time::timeout(HEADER_TIMEOUT, tls.accept(stream)).await??;
            speak_http(stream, access, shutdown).await
        }
        None => speak_http(stream, access, shutdown).await,
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    access: Access<Routes>,
    shutdown: CancellationToken,
) -> Result<()> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    http.http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE_TIMEOUT);

    let anonymous = access.stays_anonymous_for(HEADER_TIMEOUT);
    let service = TowerToHyperService::new(access);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        result = &mut connection => return result.map_err(anyhow::Error::from_boxed),
        () = anonymous => {}
        () = shutdown.cancelled() => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::time::timeout(CLOSE_TIMEOUT, connection)
        .await?
        .map_err(anyhow::Error::from_boxed)
}
