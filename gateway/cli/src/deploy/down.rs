//! `bulkhead down`. It finds what to remove by label, so it needs no service to answer.

use std::fs;

use anyhow::{Context, Result};
use bulkhead_grants::Deployment;
use serde_json::json;

use super::stack::HOME_ENTRIES;
use super::{Done, docker, image};
use crate::home::Home;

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
        let text = if self.purge {
            purge(home, &project, HOME_ENTRIES)?;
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
    if let Some(sandboxes) = made_by_isolator(home) {
        // Killing a paused container can hang the engine.
        let paused = docker::run(&[
            "ps",
            "--quiet",
            "--filter",
            &sandboxes,
            "--filter",
            "status=paused",
        ])?;
        for sandbox in paused.lines() {
            let _ = docker::run(&["unpause", sandbox]);
        }
        docker::each(&REMOVE, &docker::list("container", &sandboxes)?)?;
    }
    docker::each(
        &["network", "rm"],
        &docker::list("network", &docker::in_project(project))?,
    )
}

/// Removes all that the engine holds of a deployment, then these entries of its home.
pub(super) fn purge(
    home: &Home,
    project: &str,
    entries: impl IntoIterator<Item = &'static str>,
) -> Result<()> {
    stop(home, project)?;
    for filter in made_by_isolator(home)
        .into_iter()
        .chain([docker::in_project(project)])
    {
        docker::each(&["volume", "rm"], &docker::list("volume", &filter)?)?;
    }
    if let Some(filter) = made_by_isolator(home) {
        docker::each(
            &["image", "rm", "--force"],
            &docker::list("image", &filter)?,
        )?;
    }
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

fn made_by_isolator(home: &Home) -> Option<String> {
    let deployment = Deployment::load(&home.trust_dir()).ok()?;
    Some(format!("label=dev.bulkhead.deployment={}", deployment.id))
}
