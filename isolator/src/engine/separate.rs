//! An engine that runs only sandboxes, as `compose/engine.yaml` presents it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bulkhead_mesh::Layout;

/// The socket's directory is mounted, as a mounted socket would stay dead after a restart.
const SOCKET_DIR: &str = "/bulkhead/engine";
/// The init job puts it in the trust folder of a deployment that has such an engine.
const MARKER_FILE: &str = "separate-engine";

pub(crate) struct Separate {
    pub(crate) socket: PathBuf,
    /// The host's path of the directory that holds `control`, `egress` and `guest`.
    pub(crate) shared: PathBuf,
}

impl Separate {
    /// `None` where sandboxes run on the isolator's own engine.
    pub(crate) fn from_env() -> Result<Option<Self>> {
        let Some(on_host) = env::var_os("BULKHEAD_SANDBOX_ENGINE") else {
            ensure!(
                !Layout::from_env().trust().join(MARKER_FILE).exists(),
                "this deployment's sandboxes have an engine of their own; start it with `bulkhead up`"
            );
            return Ok(None);
        };
        let shared = env::var_os("BULKHEAD_SHARED_DIR")
            .context("BULKHEAD_SHARED_DIR is not set; start the isolator with `bulkhead up`")?;
        Ok(Some(Self {
            socket: lone_socket(Path::new(SOCKET_DIR), Path::new(&on_host))?,
            shared: shared.into(),
        }))
    }
}

/// Whatever else is in the directory would be the isolator's too, such as the other engine's socket.
fn lone_socket(dir: &Path, on_host: &Path) -> Result<PathBuf> {
    let (name, shown) = (on_host.file_name().unwrap_or_default(), on_host.display());
    let mut entries = fs::read_dir(dir)
        .with_context(|| format!("cannot list the directory of {shown}; give it mode 0755"))?;
    ensure!(
        entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == name)),
        "{shown} shares its directory, all of which the isolator would see; give it one of its own"
    );
    Ok(dir.join(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_socket_must_be_alone_in_its_directory() {
        let dir = tempfile::tempdir().unwrap();
        let find = || lone_socket(dir.path(), Path::new("/run/boxes.sock"));
        fs::write(dir.path().join("boxes.sock"), "").unwrap();
        assert_eq!(find().unwrap(), dir.path().join("boxes.sock"));
        fs::write(dir.path().join("docker.sock"), "").unwrap();
        assert!(find().unwrap_err().to_string().contains("shares"));
    }
}
