//! Serves the demo model on a TCP address or a Unix socket.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::serve::ListenerExt;
use clap::Parser;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};

/// A scripted, offline model server that speaks the Anthropic and OpenAI APIs.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// Where to listen. Port 0 picks a free port; the bound address is printed.
    #[arg(long, value_name = "IP:PORT|unix:PATH", value_parser = parse_address)]
    listen: Address,
    /// A file that holds the API key that clients must send.
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,
}

#[derive(Clone)]
enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Args { listen, key_file } = Args::parse();
    let key = fs::read_to_string(&key_file)
        .with_context(|| format!("cannot read the key from {}", key_file.display()))?;
    ensure!(
        !key.trim().is_empty(),
        "{} is empty; write an API key in it",
        key_file.display()
    );
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        result = serve(listen, bulkhead_demo_model::router(key.trim())) => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn serve(address: Address, router: Router) -> Result<()> {
    match address {
        Address::Tcp(address) => {
            let listener = TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address}; choose another --listen"))?;
            println!("{}", listener.local_addr()?);
            let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
            Ok(axum::serve(listener, router).await?)
        }
        Address::Unix(path) => {
            let listener = bind_unix(&path).await.with_context(|| {
                format!(
                    "cannot listen on {}; choose another --listen",
                    path.display()
                )
            })?;
            println!("unix:{}", path.display());
            Ok(axum::serve(listener, router).await?)
        }
    }
}

/// Replaces a socket that nobody serves, but never a live one or another kind of file.
async fn bind_unix(path: &Path) -> Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && UnixStream::connect(path).await.is_err() {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

fn parse_address(text: &str) -> Result<Address, &'static str> {
    match text.strip_prefix("unix:") {
        Some(path) if !path.is_empty() => Ok(Address::Unix(path.into())),
        _ => text
            .parse()
            .map(Address::Tcp)
            .map_err(|_| "write IP:PORT or unix:PATH, as in 127.0.0.1:8080"),
    }
}
