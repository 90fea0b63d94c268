//! `bulkhead up`: check what can be checked, start, and wait until a session could run.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bulkhead_grants::{Deployment, Posture};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::{GetStatusRequest, GetStatusResponse, Runtime};
use indicatif::ProgressBar;
use serde_json::json;

use super::sandbox_engine::{Choice, SandboxEngine};
use super::stack::{self, Stack};
use super::{Done, docker, down, image, master_key};
use crate::client::Client;
use crate::home::Home;

const READY_TIMEOUT: Duration = Duration::from_secs(120);
const READY_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Up {
    /// Use a scripted offline model, runc if there is no gVisor, and approval by token alone
    #[arg(long)]
    demo: bool,
    #[command(flatten)]
    listen: Listen,
}

#[derive(clap::Args)]
pub struct Listen {
    /// The gateway's port [default: as last time, or 8787]
    #[arg(long, env = "BULKHEAD_PORT", value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The gateway's address; any but loopback needs TLS [default: as last time, or 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Ipv4Addr>,
    #[command(flatten)]
    pub(super) engine: Choice,
}

impl Up {
    pub(super) async fn run(self, home: &Home) -> Result<Done> {
        let posture = if self.demo {
            Posture::Demo
        } else {
            Posture::Hardened
        };
        let (project, listen) = check(home, posture, &self.listen)?;
        let first_run = is_new(home);
        let id = || Deployment::load(&home.trust_dir()).map(|found| found.id);
        let earlier = id().ok();
        let had = stack::HOME_ENTRIES.map(|entry| home.root().join(entry).exists());

        let started = async {
            self.listen.engine.remember(home)?;
            let stack = Stack::prepare(home, project.clone(), posture, listen)?;
            let status = start(&stack).await?;
            if earlier.is_some() && earlier != id().ok() {
                crate::output::note(
                    "The volumes were gone, so this deployment started afresh, with a new id and \
                     master key, and none of its earlier grants, secrets or records.",
                );
            }
            describe(&stack, &status)
        };
        let started = started.await;
        if started.is_err() && first_run {
            let made = stack::HOME_ENTRIES
                .into_iter()
                .zip(had)
                .filter(|(_, had)| !had);
            // The first error is the one to show.
            let _ = down::purge(home, &project, made.map(|(entry, _)| entry));
        }
        started
    }
}

/// Whether a failed start may be purged. A home that has lost its trust folder still names a
/// project, whose volumes hold the master key.
fn is_new(home: &Home) -> bool {
    !home.trust_dir().exists() && home.project().is_none()
}

/// A start overwrites some of [`stack::HOME_ENTRIES`], and a purge removes them all. So a new home
/// may have none, but for the services' settings.
fn check_nothing_in_the_way(home: &Home) -> Result<()> {
    let config = home.root().join("config");
    let settings = [Service::Gateway, Service::EgressProxy].map(|service| home.config_dir(service));
    let in_config = std::fs::read_dir(&config).into_iter().flatten().flatten();
    let foreign = (stack::HOME_ENTRIES.iter())
        .map(|entry| home.root().join(entry))
        .filter(|path| path.exists() && !(*path == config && path.is_dir()))
        .chain(in_config.map(|entry| entry.path()))
        .find(|path| !settings.contains(path));
    match foreign {
        Some(path) => bail!(
            "{} is in the way of a new deployment; move it, or set BULKHEAD_HOME to a new folder",
            path.display()
        ),
        None => Ok(()),
    }
}

/// Finds the usual problems before anything is made. Returns the project and its address.
pub(super) fn check(
    home: &Home,
    posture: Posture,
    wanted: &Listen,
) -> Result<(String, SocketAddr)> {
    if is_new(home) {
        check_nothing_in_the_way(home)?;
    }
    docker::engine()?;
    let engine = wanted.engine.checked(home)?.info()?;
    if let Some(existing) = Deployment::load(&home.trust_dir())
        .ok()
        .filter(|found| found.posture != posture)
    {
        bail!(
            "the deployment in {} is in the {} posture, for good; start it with `bulkhead up{}`, set \
             BULKHEAD_HOME to another folder, or erase it with `bulkhead down --purge`",
            home.root().display(),
            existing.posture,
            if existing.posture == Posture::Demo {
                " --demo"
            } else {
                ""
            },
        );
    }
    ensure!(
        posture == Posture::Demo || engine["Runtimes"].get("runsc").is_some(),
        "the hardened posture needs gVisor, and the engine has no `runsc` runtime; run `make gvisor`, \
         or try Bulkhead without it: `bulkhead up --demo`"
    );

    let last = stack::last_listen(home);
    let listen = SocketAddr::new(
        wanted.listen.map_or(last.ip(), Into::into),
        wanted.port.unwrap_or(last.port()),
    );
    let tls = home.config_dir(Service::Gateway);
    ensure!(
        listen.ip().is_loopback() || (tls.join("tls.crt").exists() && tls.join("tls.key").exists()),
        "any address but loopback needs TLS; put tls.crt and tls.key in {}",
        tls.display()
    );
    let project = stack::project_for(home)?;
    check_port(&project, listen)?;
    Ok((project, listen))
}

fn check_port(project: &str, listen: SocketAddr) -> Result<()> {
    match TcpListener::bind(listen).map_err(|error| error.kind()) {
        Err(ErrorKind::AddrInUse) => {
            let port = listen.port();
            ensure!(
                docker::publishes(project, port)?,
                "port {port} is in use; choose another with `--port N`"
            );
            Ok(())
        }
        Err(ErrorKind::AddrNotAvailable) => bail!(
            "{} is not an address of this machine; check `--listen`",
            listen.ip()
        ),
        // Binding a low port is the engine's privilege, not ours.
        _ => Ok(()),
    }
}

/// Starts whatever is not running, and returns once every service is ready.
pub(super) async fn start(stack: &Stack) -> Result<GetStatusResponse> {
    let progress = ProgressBar::new_spinner().with_message("Starting the services");
    progress.enable_steady_tick(Duration::from_millis(100));
    let started = async {
        let saved = Deployment::load(&stack.home.trust_dir());
        if saved.is_ok_and(|saved| saved.version < Deployment::VERSION) {
            // An older service that saw the version rise would stop trusting every grant.
            down::stop_services(&stack.project)?;
        }
        let mut up = stack.compose(&["up", "--detach", "--no-build", "--remove-orphans"])?;
        if let Err(complaint) = docker::capture(&mut up, b"") {
            return Err(failed_service(&stack.project)?.unwrap_or(complaint));
        }
        let status = until_ready(stack).await?;
        master_key::publish_recipient(stack)?;
        image::remove_tags(&stack.project, Some(&stack.image))?;
        Ok(status)
    };
    let started = started.await;
    progress.finish_and_clear();
    started
}

async fn until_ready(stack: &Stack) -> Result<GetStatusResponse> {
    let deadline = Instant::now() + READY_TIMEOUT;
    loop {
        let waiting = match status_if_ready(&stack.home).await {
            Ok(status) => return Ok(status),
            Err(waiting) => waiting,
        };
        if let Some(failure) = failed_service(&stack.project)? {
            return Err(failure);
        }
        if Instant::now() > deadline {
            return Err(waiting.context("the services did not become ready"));
        }
        tokio::time::sleep(READY_POLL).await;
    }
}

async fn status_if_ready(home: &Home) -> Result<GetStatusResponse> {
    let client = Client::connect(home, None).await?;
    let status = client
        .status()
        .get_status(GetStatusRequest {})
        .await?
        .into_inner();
    if let Some(service) = status.services.iter().find(|service| !service.ready) {
        bail!("{}: {}", service.name, service.problem);
    }
    Ok(status)
}

/// Why a service gave up, in its own words, if one has.
pub(super) fn failed_service(project: &str) -> Result<Option<anyhow::Error>> {
    let format = r#"{{.ID}} {{.Label "com.docker.compose.service"}} {{.Status}}"#;
    let containers = docker::run(&[
        "ps",
        "--all",
        "--filter",
        &docker::in_project(project),
        "--format",
        format,
    ])?;
    for line in containers.lines() {
        let [id, service, "Exited" | "Restarting", code, ..] =
            line.split(' ').collect::<Vec<_>>()[..]
        else {
            continue;
        };
        if code != "(0)" {
            let log = Command::new("docker")
                .args(["logs", "--tail", "20", id])
                .output()?;
            let why = docker::last_error(&String::from_utf8_lossy(&log.stderr));
            let why = why.unwrap_or_else(|| format!("it ended with status {code}"));
            return Ok(Some(anyhow!("the {service} service cannot start: {why}")));
        }
    }
    Ok(None)
}

fn describe(stack: &Stack, status: &GetStatusResponse) -> Result<Done> {
    let engine = status
        .engine
        .as_ref()
        .context("the gateway did not describe the engine")?;
    let (runtime, explained) = match engine.default_runtime() {
        Runtime::Runsc => ("runsc", "gVisor (runsc)"),
        _ => (
            "runc",
            "runc, which shares the host's kernel; `make gvisor` installs gVisor",
        ),
    };
    let (address, posture) = (stack.home.address()?, stack.posture);
    let id = Deployment::load(&stack.home.trust_dir())?.id;
    let sealed = master_key::is_sealed(stack)?;
    let mut text = format!(
        "Bulkhead is up at {address}, in the {posture} posture.\nSandboxes run under {explained}."
    );
    let separate = SandboxEngine::of(&stack.home)?;
    if let Some(socket) = separate.socket() {
        text += &format!("\nThey run on the engine at {}.", socket.display());
    }
    let dashboard = stack
        .home
        .dashboard_link()
        .context("the init job left no dashboard link")?;
    text += &format!("\nThe dashboard, read-only: {dashboard}");
    if sealed {
        text += "\nThe keyvault is sealed; run `bulkhead unseal`.";
    }
    let json = json!({ "id": id, "address": address, "posture": posture, "runtime": runtime, "sandbox_engine": separate.socket(), "sealed": sealed, "dashboard": dashboard });
    Ok(Done { text, json })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn home_with(file: &str) -> (Home, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "text").unwrap();
        (Home::at(&folder).unwrap(), folder)
    }

    #[test]
    fn a_home_that_has_lost_its_trust_folder_is_no_first_run() {
        assert!(!is_new(&home_with("project").0));
        assert!(is_new(&home_with("notes.txt").0));
    }

    #[test]
    fn a_new_home_holds_nothing_that_a_purge_would_take() {
        let wanted = Listen {
            port: None,
            listen: None,
            engine: Choice::default(),
        };
        for file in ["compose/app.yaml", "config/app.toml", "project/main.rs"] {
            let refusal = check(&home_with(file).0, Posture::Demo, &wanted).unwrap_err();
            assert!(refusal.to_string().contains("in the way"), "{refusal}");
        }
        for file in ["notes.txt", "config/egress-proxy/proxy.toml"] {
            check_nothing_in_the_way(&home_with(file).0).unwrap();
        }
    }
}
