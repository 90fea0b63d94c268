//! Listening on Unix sockets.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};

use crate::layout::remove_if_present;

const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Listens in place of any stale socket. Any uid may connect: who can is decided by where the
/// directory is mounted.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    // Renamed into place, so that no caller finds it before its mode is set.
    let staged = path.with_extension("new");
    remove_if_present(&staged)?;
    let listener = UnixListener::bind(&staged)?;
    fs::set_permissions(&staged, Permissions::from_mode(0o666))?;
    fs::rename(&staged, path)?;
    Ok(listener)
}

/// The next connection. An error, such as running out of descriptors, never ends the listener.
pub async fn accept(listener: &UnixListener) -> UnixStream {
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
