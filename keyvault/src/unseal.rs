//! The socket by which `unseal` and `status` reach the running service.
//!
//! It is in the keyvault's own state directory, off the mesh, so the passphrase passes through no
//! other service. A request is a passphrase, or nothing to ask for the status. The reply is JSON.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulkhead_mesh::layout::remove_if_present;
use bulkhead_mesh::{Layout, Service, socket};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::key_file::KeyFile;
use crate::vault::Vault;

const MAX_PASSPHRASE_BYTES: usize = 1024;
const MAX_REPLY_BYTES: u64 = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) sealed: bool,
    pub(crate) has_passphrase: bool,
}

pub(crate) struct Listener {
    listener: UnixListener,
    path: PathBuf,
}

impl Listener {
    pub(crate) fn bind(layout: &Layout) -> Result<Self> {
        let path = socket_file(layout);
        let bind = || {
            // Renamed into place, so that nobody finds it before its mode is set.
            let staged = path.with_extension("new");
            remove_if_present(&staged)?;
            let listener = UnixListener::bind(&staged)?;
            fs::set_permissions(&staged, Permissions::from_mode(0o600))?;
            fs::rename(&staged, &path).map(|()| listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { listener, path })
    }

    /// One caller at a time, which bounds both scrypt's memory and the rate of guesses.
    pub(crate) async fn serve(&self, vault: &Vault) -> Infallible {
        loop {
            let mut stream = socket::accept(&self.listener).await;
            let reply = answer(&mut stream, vault).await.map_err(|error| {
                tracing::warn!("not unsealed: {error:#}");
                format!("{error:#}")
            });
            let reply = serde_json::json!(reply).to_string();
            // It fits the socket's buffer, and a caller who has left needs none.
            let _ = stream.write_all(reply.as_bytes()).await;
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn answer(stream: &mut UnixStream, vault: &Vault) -> Result<Status> {
    let passphrase = timeout(REQUEST_TIMEOUT, read_passphrase(stream)).await??;
    if passphrase.is_some() && vault.key().is_err() {
        vault.unlock(passphrase.as_ref()).await?;
        tracing::info!("unsealed");
    }
    Ok(Status {
        sealed: vault.key().is_err(),
        has_passphrase: KeyFile::current(&vault.layout).has_passphrase()?,
    })
}

/// The service's status after it has tried the passphrase, or `None` if it is not running.
pub(crate) async fn ask(
    layout: &Layout,
    passphrase: Option<&SecretString>,
) -> Result<Option<Status>> {
    const STOPPED: [ErrorKind; 2] = [ErrorKind::NotFound, ErrorKind::ConnectionRefused];
    let mut stream = match UnixStream::connect(socket_file(layout)).await {
        Err(error) if STOPPED.contains(&error.kind()) => return Ok(None),
        stream => stream.context("cannot reach the keyvault")?,
    };
    let request = passphrase.map_or("", ExposeSecret::expose_secret);
    stream.write_all(request.as_bytes()).await?;
    stream.shutdown().await?;

    let (mut stream, mut reply) = (stream.take(MAX_REPLY_BYTES), Vec::new());
    let _ = timeout(REPLY_TIMEOUT, stream.read_to_end(&mut reply)).await;
    let reply: Result<Status, String> =
        serde_json::from_slice(&reply).context("the keyvault did not answer; see its log")?;
    reply.map(Some).map_err(anyhow::Error::msg)
}

/// All of the input but for its line ending, or `None` if that is nothing.
pub(crate) async fn read_passphrase(input: impl AsyncRead + Unpin) -> Result<Option<SecretString>> {
    const READ_BYTES: usize = MAX_PASSPHRASE_BYTES + "\r\n".len() + 1;
    let mut bytes = Zeroizing::new(Vec::with_capacity(READ_BYTES));
    let mut input = input.take(READ_BYTES as u64);
    input.read_to_end(&mut bytes).await?;

    let line = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    ensure!(
        line.len() <= MAX_PASSPHRASE_BYTES,
        "a passphrase has at most {MAX_PASSPHRASE_BYTES} bytes"
    );
    let text = str::from_utf8(line).ok();
    let text = text.filter(|text| !text.contains(char::is_control));
    let text = text.context("a passphrase is one line of text; check what was pasted")?;
    Ok((!text.is_empty()).then(|| text.into()))
}

fn socket_file(layout: &Layout) -> PathBuf {
    layout.state(Service::Keyvault).join("unseal.sock")
}
