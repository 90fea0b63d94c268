//! Where things are in a service's container.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use crate::Service;

/// One tree, of which the init job mounts nearly all and each service only its own parts.
#[derive(Clone, Debug)]
pub struct Layout {
    root: PathBuf,
}

impl Layout {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// `/bulkhead`, unless `BULKHEAD_ROOT` says otherwise.
    pub fn from_env() -> Self {
        Self::new(std::env::var_os("BULKHEAD_ROOT").unwrap_or_else(|| "/bulkhead".into()))
    }

    /// The deployment's id, approvers and operators. Only the host writes here.
    pub fn trust(&self) -> PathBuf {
        self.root.join("trust")
    }

    /// Settings that only the host writes and only this service reads.
    pub fn config(&self, service: Service) -> PathBuf {
        self.root.join("config").join(service.name())
    }

    /// Keys that only the init job writes and only this service reads.
    pub fn identity(&self, service: Service) -> PathBuf {
        self.root.join("identity").join(service.name())
    }

    /// The service's key and certificate, then the mesh CA's certificate.
    pub fn identity_file(&self, service: Service) -> PathBuf {
        self.identity(service).join("mesh.pem")
    }

    /// The key with which the gateway approves, in the demo posture alone.
    pub fn demo_signing_key(&self) -> PathBuf {
        self.identity(Service::Gateway).join("demo-signing-key")
    }

    pub fn state(&self, service: Service) -> PathBuf {
        self.root.join("state").join(service.name())
    }

    pub fn sockets(&self, service: Service) -> PathBuf {
        self.root.join("sockets").join(service.name())
    }

    pub fn socket_file(&self, service: Service) -> PathBuf {
        self.sockets(service).join("mesh.sock")
    }

    /// The keyvault's alone.
    pub fn master(&self) -> PathBuf {
        self.root.join("master")
    }

    /// An age identity file.
    pub fn master_key_file(&self) -> PathBuf {
        self.master().join("master.key")
    }

    /// A directory for each session's `control.sock`. Only the isolator can write this parent.
    pub fn control(&self) -> PathBuf {
        self.root.join("control")
    }

    /// A directory for each session's `egress.sock`. Only the isolator can write this parent.
    pub fn egress(&self) -> PathBuf {
        self.root.join("egress")
    }

    /// Where the isolator keeps the files that it mounts into sandboxes.
    pub fn guest(&self) -> PathBuf {
        self.root.join("guest")
    }

    /// Where the demo model listens. The proxy reaches it as [`DEMO_MODEL_HOST`].
    pub fn demo_model_socket(&self) -> PathBuf {
        self.root.join("sockets/demo-model/model.sock")
    }
}

/// The name by which grants refer to the demo model.
pub const DEMO_MODEL_HOST: &str = "demo-model.test";

/// Replaces a file in one step that survives power loss. It never has another mode or owner.
pub fn write_atomically(
    path: &Path,
    contents: &[u8],
    mode: u32,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let staged = path.with_added_extension("new");
    remove_if_present(&staged)?;
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&staged)?;
    file.write_all(contents)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    if let Some((uid, gid)) = owner {
        fchown(&file, Some(uid), Some(gid))?;
    }
    file.sync_all()?;
    fs::rename(&staged, path)?;
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

pub fn remove_if_present(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
