//! The way to the egress proxy, for programs that speak only TCP.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::sandbox::{EGRESS_DIR, EGRESS_SOCKET};
use tokio::io::{AsyncWriteExt, BufReader, copy_buf, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::endpoint::Endpoint;

/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 256;
const BUFFER_BYTES: usize = 128 << 10;
/// How long a connection waits for a proxy that is restarting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a client that is still sending has to read the proxy's last words.
const LINGER: Duration = Duration::from_secs(2);
pub const RETRY: Duration = Duration::from_millis(50);

/// Joins each connection to `egress.sock`. No error ends the listener.
pub async fn forward(listener: TcpListener) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        tokio::spawn(async move {
            // The client learns of a failure as its connection closes.
            let _ = join(client).await;
            drop(slot);
        });
    }
}

pub async fn connect() -> io::Result<Endpoint> {
    let path = Path::new(EGRESS_DIR).join(EGRESS_SOCKET);
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    loop {
        match Endpoint::connect(&path).await {
            Err(_) if Instant::now() < deadline => sleep(RETRY).await,
            result => return result,
        }
    }
}

/// Each direction ends by itself. The proxy may refuse an upload and hang up halfway through,
/// and closing on unread input would reset the client before it had read why.
async fn join(client: TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut to_client = Endpoint::new(client.into_std()?)?;
    let mut to_proxy = connect().await?;
    let mut from_client = BufReader::with_capacity(BUFFER_BYTES, to_client.clone());
    let mut from_proxy = BufReader::with_capacity(BUFFER_BYTES, to_proxy.clone());

    let requests = async {
        let copied = copy_buf(&mut from_client, &mut to_proxy).await;
        let _ = to_proxy.shutdown().await;
        if copied.is_err() {
            let _ = timeout(LINGER, copy_buf(&mut from_client, &mut sink())).await;
        }
        Ok(())
    };
    let replies = async {
        let copied = copy_buf(&mut from_proxy, &mut to_client).await;
        to_client.shutdown().await?;
        if copied.is_err() {
            sleep(LINGER).await;
        }
        copied
    };
    tokio::try_join!(requests, replies).map(drop)
}
