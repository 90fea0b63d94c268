//! The directory that a deployment shares with a separate engine for its sandboxes.
//!
//! It holds every session's sockets, and whoever can connect to one is that session. So only root
//! and the engine's own root may pass through it, and only root may change it.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_mesh::{Layout, Service};

use crate::setting;
use crate::site::{Owner, Site, directory, read_line, write};

/// In the host's folder: the socket of the sandboxes' engine, if they have their own.
const ENGINE_FILE: &str = "sandbox-engine";
/// In the trust folder, for an isolator that is started without this job.
const MARKER_FILE: &str = "separate-engine";
const SHARED_MOUNT: &str = "/bulkhead/shared";

pub fn prepare(site: &Site) -> Result<()> {
    let (file, asked) = (
        site.home.join(ENGINE_FILE),
        env::var("BULKHEAD_SANDBOX_ENGINE").ok(),
    );
    // To forget the override would hand the isolator this engine's socket.
    if let Some(engine) = read_line(&file).filter(|engine| Some(engine) != asked.as_ref()) {
        bail!(
            "this deployment's sandboxes run on the engine at {engine}; use `bulkhead up`, or add \
             compose/engine.yaml and set BULKHEAD_SANDBOX_ENGINE to that"
        );
    }
    let marker = site.trust().join(MARKER_FILE);
    let Some(socket) = asked else {
        // A backup brings it along.
        if marker.exists() {
            fs::remove_file(&marker)?;
        }
        return Ok(());
    };
    ensure!(
        Path::new(&setting("BULKHEAD_SHARED_DIR")?).ends_with(&site.project),
        "COMPOSE_PROJECT_NAME is not this project's name; set it to {}",
        site.project
    );
    let gid = (setting("BULKHEAD_SANDBOX_GID")?.parse())
        .context("BULKHEAD_SANDBOX_GID must be a number")?;

    directory(Path::new(SHARED_MOUNT), 0o710, Owner { uid: 0, gid })?;
    let shared = Layout::new(SHARED_MOUNT);
    for mount_sources in [shared.control(), shared.egress(), shared.guest()] {
        directory(&mount_sources, 0o755, Owner::of(Service::Isolator))?;
    }
    write(&marker, "", 0o644, site.owner)?;
    write(&file, format!("{socket}\n"), 0o644, site.owner)
}

/// For `down --purge`, whose user need not be root. It mounts the directory's parent.
pub fn remove_shared() -> Result<()> {
    let project = setting("COMPOSE_PROJECT_NAME")?;
    ensure!(
        Path::new(&project).file_name() == Some(project.as_ref()),
        "{project:?} is not a project's name"
    );
    fs::remove_dir_all(Path::new(SHARED_MOUNT).join(&project))
        .with_context(|| format!("cannot remove the shared directory of {project}"))
}
