//! `bulkhead down`. It finds what to remove by label, so it needs no service to answer.

use std::fs;

use anyhow::{Context, Result, bail};
use bulkhead_grants::Deployment;
use serde_json::json;

use super::sandbox_engine::{self, SandboxEngine};
use super::stack::HOME_ENTRIES;
use super::{Done, docker, image};
use crate::home::Home;
use crate::output;

#[derive(clap::Args)]
pub struct Down {
    /// Also erase keys, secrets, grants, workspaces and the audit log, for good
    #[arg(long)]
    purge: bool,
}

impl Down {
    pub(super) fn run(self, home: &Home) -> Result<Done> {
        let json = json!({ "purged": self.purge });
        let Some(project) = home.project() else {
            return Ok(Done {
                text: format!("There is no deployment in {}.", home.root().display()),
                json,
            });
        };
        docker::engine()?;
        let _busy = output::spinner("Stopping");
        if made_by_isolator(home).is_none() && home.address().is_ok() {
            stop(home, &project)?;
            bail!(
                "the services are down, but sandboxes and workspaces cannot be found without the \
                 deployment's id; mend trust/deployment.toml in the home, then try again"
            );
        }
        let text = if self.purge {
            purge(home, &project, HOME_ENTRIES)?;
            image::remove_shared()?;
            "Bulkhead is down, and all that it stored is erased."
        } else {
            stop(home, &project)?;
            "Bulkhead is down. Its state and disk workspaces are kept."
        };
        Ok(Done {
            text: text.to_owned(),
            json,
        })
    }
}

/// Stops the services and leaves the sandboxes running. Returns the services' containers.
pub(super) fn stop_services(project: &str) -> Result<Vec<String>> {
    let services = docker::list("container", &docker::in_project(project))?;
    docker::each(&["stop"], &services)?;
    Ok(services)
}

/// The services go first, so that none starts another sandbox.
pub(super) fn stop(home: &Home, project: &str) -> Result<()> {
    const REMOVE: [&str; 3] = ["rm", "--force", "--volumes"];
    docker::each(&REMOVE, &stop_services(project)?)?;
    docker::each(
        &["network", "rm"],
        &docker::list("network", &docker::in_project(project))?,
    )?;
    let Some(sandboxes) = made_by_isolator(home) else {
        return Ok(());
    };
    for engine in SandboxEngine::all(home)? {
        engine.info()?;
        // Killing a paused container can hang the engine.
        let paused = ["--filter", &sandboxes, "--filter", "status=paused"];
        let paused = engine.run(&[&["ps", "--quiet"], &paused[..]].concat())?;
        for sandbox in paused.lines() {
            let _ = engine.run(&["unpause", sandbox]);
        }
        engine.each(&REMOVE, &engine.list("container", &sandboxes)?)?;
    }
    Ok(())
}

/// Removes all that the engine holds of a deployment, then these entries of its home.
pub(super) fn purge(
    home: &Home,
    project: &str,
    entries: impl IntoIterator<Item = &'static str>,
) -> Result<()> {
    stop(home, project)?;
    let volumes = docker::list("volume", &docker::in_project(project))?;
    docker::each(&["volume", "rm"], &volumes)?;
    if let Some(own) = made_by_isolator(home) {
        for engine in SandboxEngine::all(home)? {
            engine.each(&["volume", "rm"], &engine.list("volume", &own)?)?;
            engine.each(&["image", "rm", "--force"], &engine.list("image", &own)?)?;
        }
    }
    sandbox_engine::remove_shared_dir(project)?;
    image::remove_tags(project, None)?;

    for path in entries
        .into_iter()
        .map(|entry| home.root().join(entry))
        .filter(|path| path.exists())
    {
        let removed = if path.is_dir() {
            fs::remove_dir_all(&path)
        } else {
            fs::remove_file(&path)
        };
        removed.with_context(|| format!("cannot remove {}", path.display()))?;
    }
    // The folder stays if it holds anything of the user's.
    let _ = fs::remove_dir(home.root());
    Ok(())
}

pub(super) fn made_by_isolator(home: &Home) -> Option<String> {
    let deployment = Deployment::load(&home.trust_dir()).ok()?;
    Some(format!("label=dev.bulkhead.deployment={}", deployment.id))
}
