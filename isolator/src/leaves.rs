//! Each session's socket directories.
//!
//! The engine follows a link in a mount's source, so whoever could replace a leaf could mount any
//! host path. Only the isolator can write a leaf's parent; the gateway and the proxy write inside.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use bulkhead_grants::SessionId;
use rustix::fs::{Mode, OFlags};

use crate::config::SharedDir;
use crate::error::{Error, Result};

const LEAF_MODE: u32 = 0o775;

/// The parent of one kind of leaf.
pub(crate) struct Leaves {
    parent: SharedDir,
    writer_gid: u32,
}

impl Leaves {
    pub(crate) fn new(parent: SharedDir, writer_gid: u32) -> anyhow::Result<Self> {
        ensure_exclusive(&parent.own)?;
        Ok(Self { parent, writer_gid })
    }

    pub(crate) fn make(&self, id: &SessionId) -> io::Result<()> {
        let path = self.parent.own.join(id.as_str());
        DirBuilder::new().mode(0o700).create(&path)?;
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let leaf = fs::File::from(rustix::fs::open(&path, flags, Mode::empty())?);
        fchown(&leaf, None, Some(self.writer_gid))?;
        leaf.set_permissions(Permissions::from_mode(LEAF_MODE))
    }

    /// The leaf's path on the host, provided that it is still a real directory of ours.
    pub(crate) fn source(&self, id: &SessionId) -> Result<PathBuf> {
        let path = self.parent.own.join(id.as_str());
        if !is_own_directory(&self.parent.own, 0o022) || !is_own_directory(&path, 0o002) {
            return Err(Error::ForeignDirectory(path));
        }
        Ok(self.parent.host.join(id.as_str()))
    }

    /// Follows no link, at any depth. What the leaf's writer has locked away stays, and is logged.
    pub(crate) async fn remove(&self, id: &SessionId) {
        match tokio::fs::remove_dir_all(self.parent.own.join(id.as_str())).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!(session = %id, %error, "cannot remove a socket directory");
            }
            _ => {}
        }
    }

    pub(crate) fn sessions(&self) -> io::Result<Vec<SessionId>> {
        let entries = fs::read_dir(&self.parent.own)?.flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Ok(ids.collect())
    }
}

/// Fails unless nobody but the isolator can add to or rename in a directory.
pub(crate) fn ensure_exclusive(directory: &Path) -> anyhow::Result<()> {
    ensure!(
        is_own_directory(directory, 0o022),
        "{} must be a directory that the isolator owns, with mode 0755; `bulkhead up` sets that",
        directory.display()
    );
    Ok(())
}

fn is_own_directory(path: &Path, forbidden_mode: u32) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| {
        found.is_dir()
            && found.uid() == rustix::process::geteuid().as_raw()
            && found.mode() & forbidden_mode == 0
    })
}
