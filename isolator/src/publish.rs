//! The files that the isolator mounts into containers.
//!
//! Each set is a directory named by its digest, so an upgrade never changes a file under a running
//! sandbox.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bulkhead_proto::sandbox::{HOME, UID};
use sha2::{Digest, Sha256};

use crate::config::{Config, SharedDir};
use crate::leaves::ensure_exclusive;

pub(crate) const HOSTNAME: &str = "sandbox";
/// The files beside the guest that are mounted over their namesakes in `/etc`.
pub(crate) const ETC_FILES: [&str; 4] = ["passwd", "group", "hosts", "resolv.conf"];

pub(crate) struct Published {
    root: SharedDir,
    /// The host directory that holds `guest` and the [`ETC_FILES`].
    pub(crate) guest: PathBuf,
    /// The host directory that holds `meter`.
    pub(crate) meter: PathBuf,
}

impl Published {
    pub(crate) fn new(root: SharedDir, config: &Config) -> anyhow::Result<Self> {
        ensure_exclusive(&root.own)?;
        let publish = |name, program: &Path, texts: &[(&str, String)]| {
            let digest = publish(&root.own, name, program, texts)
                .with_context(|| format!("cannot publish {}", program.display()))?;
            anyhow::Ok(root.host.join(digest))
        };
        let guest = publish("guest", &config.guest, &etc_files())?;
        let meter = publish("meter", &config.meter, &[])?;
        Ok(Self { root, guest, meter })
    }

    /// Removes every set but the current ones and those among the `mounted` host paths.
    pub(crate) fn drop_unused(&self, mounted: &HashSet<PathBuf>) -> io::Result<()> {
        for entry in fs::read_dir(&self.root.own)? {
            let entry = entry?;
            let host = self.root.host.join(entry.file_name());
            if host != self.guest && host != self.meter && !mounted.contains(&host) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }
}

fn etc_files() -> [(&'static str, String); 4] {
    let [passwd, group, hosts, resolv_conf] = ETC_FILES;
    let users = format!(
        "root:x:0:0:root:/root:/sbin/nologin\n\
         agent:x:{UID}:{UID}:agent:{HOME}:/bin/sh\n\
         nobody:x:65534:65534:nobody:/nonexistent:/sbin/nologin\n"
    );
    let groups = format!("root:x:0:\nagent:x:{UID}:\nnogroup:x:65534:\n");
    let names = format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n");
    [
        (passwd, users),
        (group, groups),
        (hosts, names),
        (resolv_conf, "nameserver 127.0.0.1\n".to_owned()),
    ]
}

/// Returns the set's digest. Its directory appears whole or not at all.
fn publish(
    root: &Path,
    name: &str,
    program: &Path,
    texts: &[(&str, String)],
) -> io::Result<String> {
    let digest = digest(name, program, texts)?;
    if root.join(&digest).exists() {
        return Ok(digest);
    }
    let staged = root.join("staged");
    if staged.exists() {
        fs::remove_dir_all(&staged)?;
    }
    let seal = |path: &Path, mode| {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        File::open(path)?.sync_all()
    };
    fs::create_dir(&staged)?;
    fs::copy(program, staged.join(name))?;
    seal(&staged.join(name), 0o555)?;
    for (name, text) in texts {
        fs::write(staged.join(name), text)?;
        seal(&staged.join(name), 0o444)?;
    }
    seal(&staged, 0o755)?;
    fs::rename(staged, root.join(&digest))?;
    Ok(digest)
}

fn digest(name: &str, program: &Path, texts: &[(&str, String)]) -> io::Result<String> {
    let mut hasher = Sha256::new();
    for (name, text) in texts {
        hasher.update(format!("{name}\0{text}\0"));
    }
    hasher.update(format!("{name}\0"));
    let (mut program, mut buffer) = (File::open(program)?, vec![0; 1 << 16]);
    loop {
        match program.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            length => hasher.update(&buffer[..length]),
        }
    }
}
