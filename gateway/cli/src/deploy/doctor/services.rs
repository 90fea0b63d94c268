//! Each service, as the engine sees it and then as the gateway does.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use bulkhead_grants::Posture;
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::{GetStatusRequest, ServiceHealth};
use serde_json::Value;

use super::finding::{Finding, Outcome, Report};
use crate::client::Client;
use crate::deploy::{SandboxEngine, docker, master_key};
use crate::home::Home;
use crate::identity::Identity;

const STATUS_TIMEOUT: Duration = Duration::from_secs(20);
const START_FIX: &str = "run `bulkhead up`";

/// A project's containers, as `docker inspect` has them.
pub(super) struct Containers(Vec<Value>);

/// Returns a connection to the gateway if a sandbox could start.
pub(super) async fn check(
    home: &Home,
    project: &str,
    posture: Posture,
    containers: Option<&Containers>,
    report: &mut Report,
) -> Result<Option<Client>> {
    let on_engine = |name| match containers {
        Some(all) => all.trouble(name),
        None => Some(Finding::skipped("it needs the engine")),
    };
    let status = match on_engine(Service::Gateway.name()) {
        Some(trouble) => Err(trouble),
        None => ask_gateway(home).await.map_err(Finding::from),
    };

    let mut all_ready = true;
    for service in Service::ALL {
        let found = on_engine(service.name()).unwrap_or_else(|| match &status {
            Ok((_, health)) => readiness(service, health, project),
            Err(trouble) if service == Service::Gateway => trouble.clone(),
            Err(_) => Finding::skipped("it runs, and only the gateway could say more"),
        });
        all_ready &= found.outcome == Outcome::Ok;
        report.add(service.name(), found)?;
    }
    let demo_model = (posture == Posture::Demo).then_some("demo-model");
    for name in ["collector", "dashboard"].into_iter().chain(demo_model) {
        let found = on_engine(name).unwrap_or_else(|| Finding::ok("running"));
        report.add(name, found.tolerated_if(true))?;
    }
    Ok(status.ok().filter(|_| all_ready).map(|(client, _)| client))
}

async fn ask_gateway(home: &Home) -> Result<(Client, Vec<ServiceHealth>)> {
    let asked = async {
        // With several operators here and no default, any will do.
        let anyone = Identity::local_names(home)?.into_iter().next();
        let by = anyone.filter(|_| Identity::find(home, None).is_err());
        let client = Client::connect(home, by.as_ref()).await?;
        let status = client.status().get_status(GetStatusRequest {}).await?;
        Ok((client, status.into_inner().services))
    };
    let answer = tokio::time::timeout(STATUS_TIMEOUT, asked).await.ok();
    answer.context("it runs, but does not answer; run `bulkhead down` and `up`")?
}

fn readiness(service: Service, all: &[ServiceHealth], project: &str) -> Finding {
    let see_log = format!("see `docker logs` for the {service}, then {START_FIX}");
    let Some(health) = all.iter().find(|health| health.name == service.name()) else {
        return Finding::failed("the gateway does not know of it", START_FIX);
    };
    if !health.ready {
        return Finding::from_message(&health.problem, see_log);
    }
    if service == Service::Keyvault {
        match master_key::ask_keyvault(project, "status", None) {
            Ok(status) if status["sealed"] == true => {
                return Finding::failed("it is sealed", "run `bulkhead unseal`");
            }
            Ok(_) => {}
            Err(error) => return Finding::from_message(&error.to_string(), see_log),
        }
    }
    Finding::ok("ready")
}

impl Containers {
    pub(super) fn of(project: &str) -> Result<Self> {
        let ids = docker::list("container", &docker::in_project(project))?;
        if ids.is_empty() {
            return Ok(Self(Vec::new()));
        }
        // It fails if a one-off has ended meanwhile, but prints the rest.
        let inspected = Command::new("docker").arg("inspect").args(ids).output()?;
        Ok(Self(serde_json::from_slice(&inspected.stdout)?))
    }

    pub(super) fn id(&self, service: &str) -> Option<&str> {
        self.find(service)?["Id"].as_str()
    }

    pub(super) fn setting(&self, service: &str, name: &str) -> Option<String> {
        let variables = self.find(service)?["Config"]["Env"].as_array()?;
        let value = |it: &Value| Some(it.as_str()?.strip_prefix(name)?.strip_prefix('=')?.into());
        variables.iter().find_map(value)
    }

    pub(super) fn use_other_than(&self, sandboxes: &SandboxEngine) -> bool {
        let used = self.setting("isolator", "BULKHEAD_SANDBOX_ENGINE");
        self.id("isolator").is_some() && used.as_deref().map(Path::new) != sandboxes.socket()
    }

    /// A sandbox has whatever labels its image gave it, but always has the deployment's too.
    fn find(&self, service: &str) -> Option<&Value> {
        self.0.iter().find(|container| {
            let labels = &container["Config"]["Labels"];
            labels["com.docker.compose.service"] == service
                && labels["com.docker.compose.oneoff"] == "False"
                && labels["dev.bulkhead.deployment"].is_null()
        })
    }

    /// Why a service is not running, in its own words if it gave up.
    fn trouble(&self, service: &str) -> Option<Finding> {
        let (Some(container), Some(id)) = (self.find(service), self.id(service)) else {
            return Some(Finding::failed("it is down", START_FIX));
        };
        let (state, id) = (&container["State"], id.get(..12).unwrap_or(id));
        Some(
            match (state["Status"].as_str(), state["ExitCode"].as_i64()) {
                (Some("running"), _) => return None,
                (Some("paused"), _) => {
                    Finding::failed("it is paused", format!("run `docker unpause {id}`"))
                }
                // A service that gives up logs why, and exits with 1.
                (_, Some(1)) => {
                    let log = Command::new("docker")
                        .args(["logs", "--tail", "20", id])
                        .output();
                    let why = |log: Vec<u8>| docker::last_error(&String::from_utf8_lossy(&log));
                    let why = log.ok().and_then(|log| why(log.stderr)).unwrap_or_default();
                    let see_log = format!("see `docker logs {id}`, then {START_FIX}");
                    Finding::from_message(&format!("it cannot start: {why}"), see_log)
                }
                _ => Finding::failed("it is stopped", START_FIX),
            },
        )
    }
}
