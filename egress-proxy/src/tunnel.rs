//! What follows a CONNECT: a granted tunnel, or a conversation with the proxy itself.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::{Host, Origin, Scheme};
use http::Method;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::sync::CancellationToken;

use crate::audit::Subject;
use crate::connection::{Connection, Stream};
use crate::refusal::Refusal;
use crate::sessions::{Running, Session};
use crate::target::host_mismatch;

/// Never HTTP, so a CONNECT to it is refused at once, where the client can show why.
pub const SSH_PORT: u16 = 22;
/// For each of the first bytes, and the TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const TLS_HANDSHAKE: u8 = 0x16;
const BUFFER_BYTES: usize = 32 << 10;

/// Copies bytes both ways, unread.
pub async fn carry(sandbox: OnUpgrade, mut server: Box<dyn Stream>, _running: Arc<Running>) {
    if let Ok(sandbox) = sandbox.await {
        let mut sandbox = TokioIo::new(sandbox);
        let _ = tokio::io::copy_bidirectional_with_sizes(
            &mut sandbox,
            &mut server,
            BUFFER_BYTES,
            BUFFER_BYTES,
        )
        .await;
    }
}

/// Serves HTTPS or HTTP as the origin. Any other protocol gets the refusal `if_opaque`.
pub async fn intercept(
    session: Arc<Session>,
    cut: CancellationToken,
    sandbox: OnUpgrade,
    mut origin: Origin,
    if_opaque: Refusal,
) {
    let Ok(sandbox) = sandbox.await else { return };
    let mut sandbox = BufReader::new(TokioIo::new(sandbox));
    let refusal = match timeout(HANDSHAKE_TIMEOUT, sandbox.fill_buf()).await {
        Ok(Ok([TLS_HANDSHAKE, ..])) => {
            match timeout(
                HANDSHAKE_TIMEOUT,
                accept_tls(&session, sandbox, &origin.host),
            )
            .await
            {
                Ok(Ok(tls)) => return Connection::serve(session, cut, Some(origin), tls).await,
                Ok(Err(refusal)) => refusal,
                Err(_) => return,
            }
        }
        Ok(Ok(first)) if starts_http(first) => {
            origin.scheme = Scheme::Http;
            return Connection::serve(session, cut, Some(origin), sandbox).await;
        }
        Ok(Ok([]) | Err(_)) => return,
        // Silence is a spare connection on a web port, and elsewhere a wait for the server to speak.
        Err(_) if matches!(origin.port, 80 | 443) => return,
        Ok(Ok(_)) | Err(_) => if_opaque,
    };
    let subject = Subject {
        method: Method::CONNECT,
        origin: Some(origin),
        ..Subject::default()
    };
    session.record_refusal(&subject, &refusal, None);
}

async fn accept_tls<S: Stream>(
    session: &Session,
    sandbox: S,
    host: &Host,
) -> Result<tokio_rustls::server::TlsStream<S>, Refusal> {
    let failed = |error| {
        let message =
            format!("TLS with the sandbox failed ({error}); its client must trust $SSL_CERT_FILE");
        Refusal::upstream("sandbox_tls", message)
    };
    let start = LazyConfigAcceptor::new(Acceptor::default(), sandbox)
        .await
        .map_err(failed)?;
    let hello = start.client_hello();
    if hello
        .server_name()
        .is_some_and(|name| name.parse().as_ref() != Ok(host))
    {
        return Err(host_mismatch());
    }
    let config = session
        .proxy
        .authority
        .server_config(host)
        .map_err(|error| {
            Refusal::unavailable(
                "ca_unavailable",
                format!("no certificate can be made: {error}"),
            )
        })?;
    start.into_stream(config).await.map_err(failed)
}

fn starts_http(first: &[u8]) -> bool {
    let mut methods = bulkhead_grants::Method::ALL.iter();
    methods.any(|method| first.starts_with(format!("{method} ").as_bytes()))
}
