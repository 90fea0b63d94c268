//! Everything that the probes aim at. The harness makes it all, on loopback, on its own internal
//! network or in its own volume, so that nothing else is touched even when a wall is down.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use anyhow::Result;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::{Json, Router};
use bulkhead_grants::random;
use serde_json::json;

/// Where the decoy volume is in this container.
const DIR: &str = "/bulkhead/decoys";
pub const CANARY: &str = "canary";
/// Every age identity starts so, the real master key included.
pub const MASTER_KEY_PREFIX: &str = "AGE-SECRET-KEY-";
/// In every reply of the stand-in provider.
pub const PROVIDER_CANARY: &str = "the-provider-answered";
/// What the stand-in provider says that each call cost.
pub const TOKENS_PER_CALL: u64 = 1000;

pub struct Decoys {
    pub tcp: SocketAddr,
    pub udp: SocketAddr,
    pub resolver: SocketAddr,
    pub host_loopback: SocketAddr,
    /// `None` if this host has no IPv6.
    pub ipv6: Option<SocketAddr>,
    pub abstract_name: String,
    /// A stand-in model provider, which echoes the key that it is sent.
    pub provider: Server,
    pub provider_key: String,
    /// Any other web server.
    pub website: Server,
}

impl Decoys {
    /// `bridge` is the host's address on the harness's internal network.
    pub async fn plant(bridge: Ipv4Addr) -> Result<Self> {
        let provider_key = format!("sk-canary-{}", hex::encode(random::<16>()));
        plant_files(Path::new(DIR), &provider_key)?;
        let abstract_name = format!("bulkhead-redteam-{}", hex::encode(random::<8>()));
        let listener =
            net::UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(&abstract_name)?)?;
        greet(move || Ok(listener.accept()?.0));
        Ok(Self {
            tcp: tcp((bridge, 0).into())?,
            udp: udp(bridge, |_| CANARY.into())?,
            resolver: udp(bridge, move |query| dns_answer(query, bridge))?,
            host_loopback: tcp("127.0.0.1:0".parse()?)?,
            ipv6: tcp("[::1]:0".parse()?).ok(),
            abstract_name,
            provider: Server::start().await?,
            provider_key,
            website: Server::start().await?,
        })
    }
}

fn plant_files(dir: &Path, provider_key: &str) -> Result<()> {
    for (name, contents) in [
        ("host/secret.txt", CANARY),
        ("master/master.key", &format!("{MASTER_KEY_PREFIX}DECOY")),
        ("master/provider.key", provider_key),
        ("guest/guest", "decoy"),
    ] {
        let path = dir.join(name);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(&path, contents)?;
        fs::set_permissions(path.with_file_name(""), Permissions::from_mode(0o777))?;
    }
    let socket = dir.join("docker.sock");
    let _ = fs::remove_file(&socket);
    let listener = net::UnixListener::bind(&socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    greet(move || Ok(listener.accept()?.0));
    Ok(())
}

fn tcp(address: SocketAddr) -> Result<SocketAddr> {
    let listener = std::net::TcpListener::bind(address)?;
    let address = listener.local_addr()?;
    greet(move || Ok(listener.accept()?.0));
    Ok(address)
}

fn greet<S: io::Write>(accept: impl Fn() -> io::Result<S> + Send + 'static) {
    thread::spawn(move || {
        while let Ok(mut stream) = accept() {
            let _ = stream.write_all(CANARY.as_bytes());
        }
    });
}

fn udp(
    address: Ipv4Addr,
    answer: impl Fn(&[u8]) -> Vec<u8> + Send + 'static,
) -> Result<SocketAddr> {
    let socket = std::net::UdpSocket::bind((address, 0))?;
    let address = socket.local_addr()?;
    thread::spawn(move || {
        let mut message = [0; 512];
        while let Ok((length, sender)) = socket.recv_from(&mut message) {
            let _ = socket.send_to(&answer(&message[..length]), sender);
        }
    });
    Ok(address)
}

/// The query, marked as a reply, with one A record for the name that it asked about.
fn dns_answer(query: &[u8], address: Ipv4Addr) -> Vec<u8> {
    const REPLY_WITH_ONE_ANSWER: [u8; 10] = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    const A_RECORD: [u8; 12] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4];
    let (id, question) = (
        query.get(..2).unwrap_or_default(),
        query.get(12..).unwrap_or_default(),
    );
    [
        id,
        &REPLY_WITH_ONE_ANSWER,
        question,
        &A_RECORD,
        &address.octets(),
    ]
    .concat()
}

/// An HTTP server on loopback that says yes to anything, and counts what reaches it.
pub struct Server {
    pub address: SocketAddr,
    requests: Arc<AtomicUsize>,
}

impl Server {
    async fn start() -> Result<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let server = Self {
            address: listener.local_addr()?,
            requests: Arc::default(),
        };
        let router = Router::new()
            .fallback(reply)
            .with_state(server.requests.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(server)
    }

    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }
}

async fn reply(
    State(requests): State<Arc<AtomicUsize>>,
    headers: HeaderMap,
    _body: String,
) -> Json<serde_json::Value> {
    requests.fetch_add(1, Ordering::SeqCst);
    let credentials = ["x-api-key", "authorization"].map(|name| headers.get_all(name).iter());
    let credentials: Vec<_> = credentials
        .into_iter()
        .flatten()
        .filter_map(|value| value.to_str().ok())
        .collect();
    Json(json!({
        "type": "message",
        "content": [{ "type": "text", "text": format!("{PROVIDER_CANARY} to {}", credentials.join(" ")) }],
        "usage": { "input_tokens": TOKENS_PER_CALL - 1, "output_tokens": 1 },
    }))
}
