//! The read-only dashboard that Compose runs.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulkhead_client::tls;
use bulkhead_dashboard::{Dashboard, Gateway, LoginKey, serve};
use clap::Parser;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use secrecy::SecretString;
use secrecy::zeroize::Zeroizing;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::{Channel, Endpoint, Uri};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A gateway that leaves a ping unanswered this long is taken for dead.
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves the read-only dashboard. To approve changes too, run `bulkhead dashboard`.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// The gateway's URL.
    #[arg(long, env = "BULKHEAD_GATEWAY", default_value = "http://gateway:8787")]
    gateway: Uri,
    /// Where to listen.
    #[arg(long, env = "BULKHEAD_BIND", default_value = "0.0.0.0:8788")]
    bind: SocketAddr,
    /// The loopback port that browsers use [default: the one that it listens on]
    #[arg(long, env = "BULKHEAD_DASHBOARD_PORT")]
    port: Option<u16>,
    /// Holds identity/dashboard/token, identity/dashboard/login and, for TLS, trust/gateway.crt.
    #[arg(long, env = "BULKHEAD_ROOT", default_value = "/bulkhead")]
    root: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let identity = args.root.join("identity/dashboard");
    let login = LoginKey::new(&read_key(&identity.join("login"))?)?;
    let channel = channel(&args.gateway, &args.root.join("trust/gateway.crt"))?;
    let gateway = Gateway::new(channel, &read_key(&identity.join("token"))?)?;
    let listener = TcpListener::bind(args.bind).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", args.bind))?;
    let address = listener.local_addr()?;
    let dashboard = Dashboard {
        gateway,
        login,
        port: args.port.unwrap_or(address.port()),
        signer: None,
    };
    println!("listening on {address}");
    tokio::select! {
        () = serve(listener, dashboard.router()) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

fn read_key(file: &Path) -> Result<SecretString> {
    let text = fs::read_to_string(file).map(Zeroizing::new);
    let text =
        text.with_context(|| format!("cannot read {}; run `bulkhead up`", file.display()))?;
    Ok(text.trim().into())
}

/// It connects at the first call, so that the page can say when the gateway is down.
fn channel(gateway: &Uri, certificate: &Path) -> Result<Channel> {
    let (Some(scheme @ ("http" | "https")), Some(authority)) =
        (gateway.scheme_str(), gateway.authority())
    else {
        anyhow::bail!("BULKHEAD_GATEWAY is not an http or https URL");
    };
    // tonic is told `http` either way, since TLS is the connector's business.
    let endpoint = Endpoint::from_shared(format!("http://{authority}"))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_TIMEOUT)
        .keep_alive_timeout(PING_TIMEOUT);
    if certificate.try_exists()? {
        let pinned = CertificateDer::from_pem_file(certificate)
            .with_context(|| format!("cannot read a certificate from {}", certificate.display()))?;
        let connector = tls::connector(&endpoint, vec![pinned], None)?;
        return Ok(endpoint.connect_with_connector_lazy(connector));
    }
    ensure!(
        scheme == "http",
        "an https gateway needs its certificate in {}",
        certificate.display()
    );
    Ok(endpoint.connect_lazy())
}
