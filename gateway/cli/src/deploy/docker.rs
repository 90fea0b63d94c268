//! Running the `docker` command.

use std::io::{ErrorKind, Write};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use bulkhead_grants::text::escape_prose;
use serde_json::Value;

/// Runs `docker` and returns what it printed.
pub fn run(arguments: &[&str]) -> Result<String> {
    capture(Command::new("docker").args(arguments), b"")
}

/// The ids or names that a `docker … ls --quiet` prints for one filter.
pub fn list(what: &str, filter: &str) -> Result<Vec<String>> {
    let mut arguments = vec![what, "ls", "--quiet", "--filter", filter];
    arguments.extend((what == "container").then_some("--all"));
    Ok(run(&arguments)?.lines().map(str::to_owned).collect())
}

/// Runs a command on these objects, if there are any.
pub fn each(command: &[&str], objects: &[String]) -> Result<()> {
    if !objects.is_empty() {
        capture(Command::new("docker").args(command).args(objects), b"")?;
    }
    Ok(())
}

/// The filter for everything that Compose made for a project.
pub fn in_project(project: &str) -> String {
    format!("label=com.docker.compose.project={project}")
}

/// The container of the gateway, the keyvault or the init job, unless there is none. A sandbox has
/// whatever labels its image gave it, so what tells them apart is a volume that no sandbox mounts.
pub fn service_container(project: &str, service: &str) -> Result<Option<String>> {
    let volume = match service {
        "gateway" => format!("volume={project}_gateway-state"),
        _ => format!("volume={project}_master-key"),
    };
    let service = format!("label=com.docker.compose.service={service}");
    let (project, lasting) = (in_project(project), "label=com.docker.compose.oneoff=False");
    let found = run(&[
        "ps", "--all", "--quiet", "--filter", &project, "--filter", &service, "--filter", lasting,
        "--filter", &volume,
    ])?;
    Ok(found.lines().next().map(str::to_owned))
}

/// Whether one of the project's running containers is published on this port.
pub fn publishes(project: &str, port: u16) -> Result<bool> {
    let ports = run(&[
        "ps",
        "--filter",
        &in_project(project),
        "--format",
        "{{.Ports}}",
    ])?;
    Ok(ports.contains(&format!(":{port}->")))
}

/// What the engine says of itself. Fails, with the remedy, if there is none to ask.
pub fn engine() -> Result<Value> {
    let unreachable = |cause: &str| {
        anyhow!(
            "cannot reach the Docker engine ({cause}); start Docker, and check that `docker info` \
             works for your user"
        )
    };
    let info = match Command::new("docker")
        .args(["info", "--format", "{{json .}}"])
        .output()
    {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("the `docker` command is not installed; install Docker Engine and Compose")
        }
        output => output?,
    };
    let described: Value = serde_json::from_slice(&info.stdout).unwrap_or_default();
    match described["ServerErrors"][0].as_str() {
        Some(cause) => Err(unreachable(cause)),
        None if described["ServerVersion"]
            .as_str()
            .is_none_or(str::is_empty) =>
        {
            Err(unreachable(&complaint(&info)))
        }
        None => Ok(described),
    }
}

/// The socket of the engine that `docker` talks to.
pub fn socket() -> Result<String> {
    let host = match std::env::var("DOCKER_HOST") {
        Ok(host) if !host.is_empty() => host,
        _ => run(&[
            "context",
            "inspect",
            "--format",
            "{{.Endpoints.docker.Host}}",
        ])?,
    };
    let path = host.trim().strip_prefix("unix://");
    path.map(str::to_owned)
        .context("Bulkhead needs an engine on this machine; unset DOCKER_HOST")
}

/// Runs any command with a small input, and returns what it printed.
pub fn capture(command: &mut Command, input: &[u8]) -> Result<String> {
    let piped = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = piped
        .spawn()
        .context("cannot run Docker; install Docker Engine and Compose")?;
    // A command that fails before it reads says why below.
    let _ = child
        .stdin
        .take()
        .context("stdin was piped")?
        .write_all(input);
    finish(child.wait_with_output()?)
}

pub fn finish(output: Output) -> Result<String> {
    if !output.status.success() {
        bail!("{}", complaint(&output));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn complaint(output: &Output) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr);
    last_error(&stderr).unwrap_or_else(|| format!("Docker ended with {}", output.status))
}

/// The line of a log that says why its program gave up: the last of ours, or else the very last.
pub fn last_error(log: &str) -> Option<String> {
    let ours = |line: &str| match serde_json::from_str::<Value>(line) {
        Ok(entry) if entry["level"] == "ERROR" => entry["message"].as_str().map(str::to_owned),
        _ => line.strip_prefix("error: ").map(str::to_owned),
    };
    let mut lines = log
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .rev();
    let line = lines
        .clone()
        .find_map(ours)
        .or_else(|| lines.next().map(str::to_owned))?;
    Some(escape_prose(&line).into_owned())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Makes an empty image with this name and these labels.
    pub fn import(name: &str, labels: &str) {
        let change = format!("LABEL {labels}");
        let arguments = ["import", "--change", &change, "-", name];
        capture(Command::new("docker").args(arguments), &[0; 1024]).unwrap();
    }

    #[test]
    fn an_images_labels_cannot_make_a_container_the_keyvault() {
        let suffix = hex::encode(bulkhead_grants::random::<4>());
        let project = format!("bulkhead-test-{suffix}");
        let volume = format!("{project}_master-key");
        let labels = [
            &format!("project={project}"),
            "service=keyvault",
            "oneoff=False",
        ];
        let labels = labels.map(|label| format!("com.docker.compose.{label}"));
        import(&project, &labels.join(" "));
        let create = |flag: &str| run(&["create", flag, &project, "/absent"]).unwrap();
        let keyvault = create(&format!("--volume={volume}:/master"));
        let sandbox = create("--network=none");

        let found = service_container(&project, "keyvault");
        run(&["rm", keyvault.trim(), sandbox.trim()]).unwrap();
        run(&["volume", "rm", &volume]).unwrap();
        run(&["image", "rm", &project]).unwrap();
        assert!(keyvault.starts_with(&found.unwrap().unwrap()));
    }
}
