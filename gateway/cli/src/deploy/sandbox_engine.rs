//! The engine that runs a deployment's sandboxes: the services' own, or a separate one.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use bulkhead_mesh::layout::write_atomically;
use serde_json::Value;

use super::{docker, down, image};
use crate::home::Home;
use crate::output;

/// In the home: the separate engine's socket. The init job reads it too.
const FILE: &str = "sandbox-engine";
/// Holds what each project shares with a separate engine. `compose/engine.yaml` names it too.
const SHARED_ROOT: &str = "/var/lib/bulkhead";

#[derive(Default, clap::Args)]
pub struct Choice {
    /// The socket of a second Docker engine, for the sandboxes [default: as last time, or none]
    #[arg(long, value_name = "SOCKET", env = "BULKHEAD_SANDBOX_ENGINE")]
    sandbox_engine: Option<PathBuf>,
}

/// By default, the engine that `docker` talks to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SandboxEngine {
    socket: Option<PathBuf>,
}

impl Choice {
    /// The engine that was asked for, or else the home's.
    pub(super) fn named(&self, home: &Home) -> Result<SandboxEngine> {
        let Some(asked) = &self.sandbox_engine else {
            return SandboxEngine::of(home);
        };
        let socket = Some(asked.canonicalize().unwrap_or_else(|_| asked.clone()));
        Ok(SandboxEngine { socket })
    }

    /// As [`Self::named`], provided that the deployment can start on it.
    pub(super) fn checked(&self, home: &Home) -> Result<SandboxEngine> {
        let (engine, former) = (self.named(home)?, SandboxEngine::of(home)?);
        engine.check_apart()?;
        if engine != former {
            former.check_vacated(home)?;
        }
        Ok(engine)
    }

    /// Makes it the home's engine.
    pub(super) fn remember(&self, home: &Home) -> Result<()> {
        let Some(socket) = self.named(home)?.socket else {
            return Ok(());
        };
        let (file, line) = (home.root().join(FILE), format!("{}\n", socket.display()));
        (DirBuilder::new().recursive(true).mode(0o700))
            .create(home.root())
            .and_then(|()| write_atomically(&file, line.as_bytes(), 0o644, None))
            .with_context(|| format!("cannot write {}", file.display()))
    }
}

impl SandboxEngine {
    pub fn of(home: &Home) -> Result<Self> {
        let file = home.root().join(FILE);
        if !file.exists() {
            return Ok(Self::default());
        }
        let text =
            fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let socket = Some(text.trim().into());
        Ok(Self { socket })
    }

    /// Every engine on which a deployment may have made sandboxes.
    pub(super) fn all(home: &Home) -> Result<Vec<Self>> {
        let mut engines = vec![Self::default(), Self::of(home)?];
        engines.dedup();
        Ok(engines)
    }

    /// `None` unless it is a separate engine.
    pub fn socket(&self) -> Option<&Path> {
        self.socket.as_deref()
    }

    /// `docker`, pointed at this engine.
    pub fn docker(&self) -> Command {
        let mut command = Command::new("docker");
        command.args(
            self.socket()
                .map(|socket| format!("--host={}", url(socket))),
        );
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Result<String> {
        docker::capture(self.docker().args(arguments), b"")
    }

    /// The ids or names of the containers, volumes or images that match a filter.
    pub(super) fn list(&self, what: &str, filter: &str) -> Result<Vec<String>> {
        let mut arguments = vec![what, "ls", "--quiet", "--filter", filter];
        arguments.extend((what == "container").then_some("--all"));
        Ok(self.run(&arguments)?.lines().map(str::to_owned).collect())
    }

    /// Runs a command on these objects, if there are any.
    pub(super) fn each(&self, command: &[&str], objects: &[String]) -> Result<()> {
        if !objects.is_empty() {
            docker::capture(self.docker().args(command).args(objects), b"")?;
        }
        Ok(())
    }

    /// What it says of itself. Fails, with the remedy, if it does not answer.
    pub fn info(&self) -> Result<Value> {
        let Some(socket) = self.socket() else {
            return docker::engine();
        };
        let info = self.run(&["info", "--format", "{{json .}}"]).ok();
        let info = info.and_then(|text| serde_json::from_str::<Value>(&text).ok());
        info.filter(|info| !data_root(info).as_os_str().is_empty())
            .with_context(|| {
                format!(
                    "cannot reach the sandboxes' engine; start it, and check that `docker --host \
                     {} info` works for your user",
                    url(socket)
                )
            })
    }

    /// Returns an image's id here, having copied it from the services' engine if need be.
    pub fn receive_image(&self, name: &str) -> Result<String> {
        let id = |engine: &Self| engine.run(&["image", "inspect", "--format={{.Id}}", "--", name]);
        if id(self).ok() != Some(id(&Self::default())?) {
            self.copy_image(name)
                .with_context(|| format!("cannot copy {name} to the sandboxes' engine"))?;
        }
        Ok(id(self)?.trim().to_owned())
    }

    fn copy_image(&self, name: &str) -> Result<()> {
        output::note(format!("Copying {name} to the sandboxes' engine."));
        let mut save = Command::new("docker")
            .args(["save", "--", name])
            .stdout(Stdio::piped())
            .spawn()?;
        let archive = save.stdout.take().context("stdout was piped")?;
        let loaded = self.docker().arg("load").stdin(archive).output();
        // An archive that was cut short fails to load.
        save.wait()?;
        docker::finish(loaded?).map(drop)
    }

    /// Says how to bring an image to a separate engine that lacks it.
    pub fn lacks_image(&self, name: &str) -> Option<anyhow::Error> {
        let url = url(self.socket()?);
        Some(self.info().err().unwrap_or_else(|| {
            anyhow!(
                "the sandboxes' engine has no image {name}; copy it there with `docker save \
                 {name} | docker --host {url} load`"
            )
        }))
    }

    /// Adds `engine.yaml` and its variables to a Compose command that has no subcommand yet.
    pub(super) fn configure(&self, compose: &mut Command, project: &str) -> Result<()> {
        let Some(socket) = self.socket() else {
            return Ok(());
        };
        compose
            .args(["--file", "engine.yaml"])
            .env("COMPOSE_PROJECT_NAME", project)
            .env("BULKHEAD_SANDBOX_ENGINE", socket);
        if std::env::var_os("BULKHEAD_SANDBOX_GID").is_none() {
            let gid = root_gid(&self.info()?);
            compose.env("BULKHEAD_SANDBOX_GID", gid.to_string());
        }
        Ok(())
    }

    /// Fails if the isolator would still reach the services' engine, or anything else, through it.
    pub(super) fn check_apart(&self) -> Result<()> {
        let Some(socket) = self.socket() else {
            return Ok(());
        };
        let shown = socket.display();
        let is_plain = socket.to_str().is_some_and(|path| !path.contains(':'));
        let other_kind = fs::metadata(socket).is_ok_and(|file| !file.file_type().is_socket());
        ensure!(
            socket.is_absolute() && is_plain && !other_kind,
            "\"{shown}\" is not the path of a socket; give one such as \
             /run/bulkhead-engine/docker.sock, with no colon"
        );
        ensure!(
            data_root(&self.info()?) != data_root(&docker::engine()?),
            "{shown} is the engine that runs the services; start a second one for the sandboxes"
        );
        let entries = fs::read_dir(socket.with_file_name(""))
            .with_context(|| format!("cannot list the directory of {shown}; give it mode 0755"))?;
        ensure!(
            entries.count() == 1,
            "{shown} shares its directory, all of which the isolator would see; give it one of its own"
        );
        Ok(())
    }

    /// A deployment may leave an engine only if no work stays behind.
    fn check_vacated(&self, home: &Home) -> Result<()> {
        let (Some(project), Some(own)) = (home.project(), down::made_by_isolator(home)) else {
            return Ok(());
        };
        self.info()?;
        let left = [
            docker::list("container", &docker::in_project(&project))?,
            self.list("container", &own)?,
            self.list("volume", &own)?,
        ];
        ensure!(
            left.iter().all(Vec::is_empty),
            "sessions cannot move to another engine; remove them with `bulkhead session rm`, run \
             `bulkhead down`, then try again"
        );
        Ok(())
    }
}

/// The host's directory for the sockets and programs that a separate engine mounts.
pub(super) fn shared_dir(project: &str) -> PathBuf {
    Path::new(SHARED_ROOT).join(project)
}

/// It belongs to root, so a container removes it.
pub(super) fn remove_shared_dir(project: &str) -> Result<()> {
    if !shared_dir(project).exists() {
        return Ok(());
    }
    docker::run(&[
        "run",
        "--rm",
        "--network=none",
        "--read-only",
        "--cap-drop=ALL",
        "--cap-add=DAC_OVERRIDE",
        "--cap-add=FOWNER",
        &format!("--volume={SHARED_ROOT}:/bulkhead/shared"),
        &format!("--env=COMPOSE_PROJECT_NAME={project}"),
        &image::ensure(project)?,
        "/bin/bulkhead-init",
        "remove-shared",
    ])
    .map(drop)
}

pub(super) fn data_root(info: &Value) -> &Path {
    Path::new(info["DockerRootDir"].as_str().unwrap_or_default())
}

/// The host's gid for root in the engine's containers. With `userns-remap` the data root is named
/// `UID.GID`; a rootless engine's belongs to its user.
fn root_gid(info: &Value) -> u32 {
    let root = data_root(info);
    let named = root.extension().and_then(|gid| gid.to_str()?.parse().ok());
    let owning = || Some(fs::metadata(root).ok()?.gid());
    named.or_else(owning).unwrap_or_default()
}

fn url(socket: &Path) -> String {
    format!("unix://{}", socket.display())
}
