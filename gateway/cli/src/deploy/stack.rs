//! One deployment's compose project: its files, its settings and the command that runs it.

use std::fs::{self, DirBuilder};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use bulkhead_grants::{Deployment, Posture};

use super::sandbox_engine::SandboxEngine;
use super::{docker, image};
use crate::home::Home;

const DEFAULT_PROJECT: &str = "bulkhead";
const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8787);
const DEFAULT_DASHBOARD_PORT: u16 = 8788;
const FILES: [(&str, &str); 5] = [
    (
        "redteam.yaml",
        include_str!("../../../../compose/redteam.yaml"),
    ),
    (
        "compose.yaml",
        include_str!("../../../../compose/compose.yaml"),
    ),
    (
        "engine.yaml",
        include_str!("../../../../compose/engine.yaml"),
    ),
    ("demo.yaml", include_str!("../../../../compose/demo.yaml")),
    ("Dockerfile", include_str!("../../../../compose/Dockerfile")),
];

/// Everything that Bulkhead puts in a home. A purge removes these and nothing else.
pub const HOME_ENTRIES: [&str; 10] = [
    "address",
    "compose",
    "config",
    "dashboard",
    "listen",
    "operators",
    "project",
    "sandbox-engine",
    "trust",
    "workspaces",
];

pub struct Stack {
    pub home: Home,
    pub project: String,
    pub posture: Posture,
    pub listen: SocketAddr,
    pub image: String,
    dashboard_port: u16,
    compose: Vec<String>,
    socket: String,
}

impl Stack {
    /// Makes the image and writes the compose files. Starts nothing.
    pub fn prepare(
        home: &Home,
        project: String,
        posture: Posture,
        listen: SocketAddr,
    ) -> Result<Self> {
        ensure!(
            home.root().to_str().is_some_and(|path| !path.contains(':')),
            "Docker cannot mount {}; set BULKHEAD_HOME to a path with no colon",
            home.root().display()
        );
        let (compose, socket) = (find_compose()?, docker::socket()?);
        let image = image::ensure(&project)?;
        let stack = Self {
            dashboard_port: dashboard_port(home, &project, listen)?,
            home: home.clone(),
            project,
            posture,
            listen,
            image,
            compose,
            socket,
        };
        let write = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(stack.dir())?;
            FILES
                .iter()
                .try_for_each(|(name, text)| fs::write(stack.dir().join(name), text))?;
            fs::write(home.root().join("project"), format!("{}\n", stack.project))?;
            fs::write(home.root().join("listen"), format!("{listen}\n"))
        };
        write().with_context(|| {
            format!(
                "cannot write to {}; check who owns it",
                home.root().display()
            )
        })?;
        Ok(stack)
    }

    /// The stack of a deployment that has been started before.
    pub fn existing(home: &Home) -> Result<Self> {
        home.address()?;
        docker::engine()?;
        let posture = Deployment::load(&home.trust_dir())?.posture;
        Self::prepare(home, project_for(home)?, posture, last_listen(home))
    }

    /// A Compose command for this project.
    pub fn compose(&self, arguments: &[&str]) -> Result<Command> {
        let engine = SandboxEngine::of(&self.home)?;
        let mut command = Command::new(&self.compose[0]);
        command.args(&self.compose[1..]).current_dir(self.dir());
        command.args(["--project-name", &self.project, "--file", "compose.yaml"]);
        if self.posture == Posture::Demo {
            command.args(["--file", "demo.yaml"]);
        }
        engine.configure(&mut command, &self.project)?;
        let socket = engine.socket().unwrap_or(self.socket.as_ref());
        let socket =
            fs::metadata(socket).with_context(|| format!("cannot find {}", socket.display()))?;
        command
            .args(arguments)
            .env_remove("COMPOSE_FILE")
            .env("BULKHEAD_HOME", self.home.root())
            .env("BULKHEAD_BIN", self.dir())
            .env("BULKHEAD_IMAGE", &self.image)
            .env("BULKHEAD_PULL_POLICY", "never")
            .env("BULKHEAD_LISTEN", self.listen.ip().to_string())
            .env("BULKHEAD_PORT", self.listen.port().to_string())
            .env("BULKHEAD_DASHBOARD_PORT", self.dashboard_port.to_string())
            .env("BULKHEAD_DOCKER_SOCKET", &self.socket);
        if std::env::var_os("BULKHEAD_DOCKER_GID").is_none() {
            command.env("BULKHEAD_DOCKER_GID", socket.gid().to_string());
        }
        Ok(command)
    }

    /// Runs a service's binary once, in a new container with that service's mounts.
    pub fn one_off(&self, service: &str, command: &str) -> Result<Command> {
        let mut job = self.compose(&["run", "--rm", "--no-deps", "-T", service, command])?;
        // The engine logs what a container prints, and a backup is printed before it is encrypted.
        job.env("BULKHEAD_INIT_LOG_DRIVER", "none");
        Ok(job)
    }

    fn dir(&self) -> PathBuf {
        self.home.root().join("compose")
    }
}

/// The project that a home has, or the one that it will get. The default home takes the name that a
/// bare `docker compose up` uses, so that either can start it.
pub fn project_for(home: &Home) -> Result<String> {
    if let Some(project) = home.project() {
        return Ok(project);
    }
    if home.is_default() && docker::list("volume", &docker::in_project(DEFAULT_PROJECT))?.is_empty()
    {
        return Ok(DEFAULT_PROJECT.to_owned());
    }
    // Random, so that a new home never inherits the volumes of a deleted one at the same path.
    let suffix = hex::encode(bulkhead_grants::random::<4>());
    Ok(format!("{DEFAULT_PROJECT}-{suffix}"))
}

/// Where the gateway was last published.
pub fn last_listen(home: &Home) -> SocketAddr {
    let parse = |text: &str| text.trim().rsplit('/').next()?.parse::<SocketAddr>().ok();
    let chosen = fs::read_to_string(home.root().join("listen"))
        .ok()
        .and_then(|text| parse(&text));
    chosen
        .or_else(|| parse(&home.address().ok()?))
        .unwrap_or(DEFAULT_LISTEN)
}

/// The port that was asked for; else last time's or the default, if that can be had; else any.
fn dashboard_port(home: &Home, project: &str, gateway: SocketAddr) -> Result<u16> {
    if let Ok(chosen) = std::env::var("BULKHEAD_DASHBOARD_PORT") {
        return chosen
            .parse()
            .context("BULKHEAD_DASHBOARD_PORT is not a port");
    }
    let last = home
        .dashboard_link()
        .and_then(|link| url::Url::parse(&link).ok()?.port());
    let usual = last.or((gateway == DEFAULT_LISTEN).then_some(DEFAULT_DASHBOARD_PORT));
    if let Some(port) = usual.filter(|&port| port != gateway.port())
        && (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
            || docker::publishes(project, port)?)
    {
        return Ok(port);
    }
    // Below the range that the kernel hands out, so that nothing takes it before the engine does.
    let candidates =
        std::iter::repeat_with(|| 30_000 + u16::from_ne_bytes(bulkhead_grants::random()) % 2700);
    let is_free = |&port: &u16| {
        port != gateway.port() && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
    };
    candidates
        .take(100)
        .find(is_free)
        .context("no port is free for the dashboard; set BULKHEAD_DASHBOARD_PORT")
}

pub fn find_compose() -> Result<Vec<String>> {
    let chosen = std::env::var("BULKHEAD_COMPOSE").ok();
    let candidates = chosen
        .as_deref()
        .map_or(vec!["docker compose", "docker-compose"], |command| {
            vec![command]
        });
    for candidate in candidates {
        let words: Vec<String> = candidate.split_whitespace().map(str::to_owned).collect();
        let Some((program, arguments)) = words.split_first() else {
            continue;
        };
        if docker::capture(Command::new(program).args(arguments).arg("version"), b"").is_ok() {
            return Ok(words);
        }
    }
    bail!(
        "Docker Compose is not installed; install the `docker compose` plugin, or docker-compose 1.29"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_engine_keeps_no_log_of_a_backup() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        fs::write(&socket, "").unwrap();
        let stack = Stack {
            home: Home::at(&folder).unwrap(),
            project: "bulkhead-test".into(),
            posture: Posture::Hardened,
            listen: DEFAULT_LISTEN,
            image: "bulkhead-test".into(),
            dashboard_port: DEFAULT_DASHBOARD_PORT,
            compose: find_compose().unwrap(),
            socket: socket.display().to_string(),
        };
        fs::create_dir(stack.dir()).unwrap();
        for (name, text) in FILES {
            fs::write(stack.dir().join(name), text).unwrap();
        }

        let job = stack.one_off("init", "backup").unwrap();
        let mut config = stack.compose(&["config"]).unwrap();
        config.envs(job.get_envs().filter_map(|(key, set)| Some((key, set?))));
        let resolved = docker::capture(&mut config, b"").unwrap();
        let init = resolved.split_once("\n  init:\n").unwrap().1;
        let mut init = init.lines().take_while(|line| line.starts_with("    "));
        assert!(init.any(|line| line.trim() == "driver: none"), "{resolved}");
    }
}
