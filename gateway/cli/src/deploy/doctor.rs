//! `bulkhead doctor`: each check asks the real thing, and each finding comes with its fix.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bulkhead_grants::{Deployment, Posture, Trust};
use bulkhead_mesh::pki::VALIDITY;
use bulkhead_proto::gateway::v1::GetStatusRequest;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{docker, stack, up};
use crate::client::Client;
use crate::home::Home;
use crate::output;

const LOW_DISK_BYTES: u64 = 2 << 30;
const RENEW_WITHIN_DAYS: i64 = 30;

/// What a check that did not fail found. A failure is an error.
enum Found {
    Fine(String),
    Warning(String),
}

pub(super) async fn run(home: &Home, json: bool) -> Result<()> {
    let findings = examine(home).await;
    let rows = findings.iter().map(|(check, found)| match found {
        Ok(Found::Fine(text)) => (check, "ok", text.clone()),
        Ok(Found::Warning(text)) => (check, "warning", text.clone()),
        Err(error) => (check, "failed", format!("{error:#}")),
    });
    if json {
        let rows = rows.map(
            |(check, result, detail)| json!({ "check": check, "result": result, "detail": detail }),
        );
        output::json(&rows.collect())?;
    } else {
        for (check, result, detail) in rows {
            output::line(format!("{result:8} {check:15} {detail}"))?;
        }
    }
    let failed = findings.iter().filter(|(_, found)| found.is_err()).count();
    ensure!(
        failed == 0,
        "{failed} of the checks failed; each says what to do"
    );
    Ok(())
}

async fn examine(home: &Home) -> Vec<(&'static str, Result<Found>)> {
    let engine = match docker::engine() {
        Ok(engine) => engine,
        Err(error) => return vec![("engine", Err(error))],
    };
    let deployment = home
        .address()
        .and_then(|_| Ok(Deployment::load(&home.trust_dir())?));
    let posture = deployment
        .as_ref()
        .map_or(Posture::Hardened, |deployment| deployment.posture);
    let mut findings = vec![
        ("engine", engine_version()),
        (
            "compose",
            stack::find_compose().map(|command| Found::Fine(command.join(" "))),
        ),
        ("gvisor", gvisor(&engine, posture)),
        ("user namespace", Ok(user_namespace(&engine))),
        ("free disk", free_disk(&engine)),
    ];
    match deployment {
        Err(error) => findings.push(("deployment", Err(error))),
        Ok(_) => findings.extend([
            ("approvers", approvers(home)),
            ("permissions", permissions(home)),
            ("certificates", certificates(home)),
            ("services", services(home).await),
        ]),
    }
    findings
}

fn engine_version() -> Result<Found> {
    let version = docker::run(&[
        "version",
        "--format",
        "{{.Server.Version}}, API {{.Server.APIVersion}}",
    ])?;
    Ok(Found::Fine(version.trim().to_owned()))
}

fn gvisor(engine: &Value, posture: Posture) -> Result<Found> {
    let Some(runsc) = engine["Runtimes"].get("runsc") else {
        ensure!(
            posture == Posture::Demo,
            "the engine has no `runsc` runtime; run `make gvisor`"
        );
        return Ok(Found::Warning(
            "sandboxes share the host's kernel; run `make gvisor`".into(),
        ));
    };
    let flags = runsc["runtimeArgs"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    let flags = flags.collect::<Vec<_>>().join(" ");
    ensure!(
        ["host-uds=open", "host-uds=all"]
            .iter()
            .any(|flag| flags.replace(' ', "=").contains(flag)),
        "runsc is registered without --host-uds=open; run `make gvisor`"
    );
    Ok(Found::Fine(format!("runsc {flags}")))
}

fn user_namespace(engine: &Value) -> Found {
    let options = engine["SecurityOptions"].to_string();
    if options.contains("name=userns") || options.contains("name=rootless") {
        return Found::Fine("the engine remaps users".into());
    }
    Found::Warning(
        "none, so the isolator's Docker socket is root on this host; keep other work off it".into(),
    )
}

fn free_disk(engine: &Value) -> Result<Found> {
    let root = Path::new(engine["DockerRootDir"].as_str().unwrap_or("/"));
    let disk = root
        .ancestors()
        .find_map(|dir| rustix::fs::statvfs(dir).ok())
        .context("cannot measure it")?;
    let free = disk.f_bavail * disk.f_frsize;
    let text = format!("{} MiB under {}", free >> 20, root.display());
    Ok(if free < LOW_DISK_BYTES {
        Found::Warning(text + "; remove old sessions")
    } else {
        Found::Fine(text)
    })
}

fn approvers(home: &Home) -> Result<Found> {
    let trust = Trust::load(&home.trust_dir())?;
    let (names, quorum) = (trust.approvers.names(), trust.deployment.quorum.get());
    ensure!(
        names.len() >= quorum,
        "too few for the quorum of {quorum}; run `bulkhead operator add`"
    );
    let names: Vec<_> = names.iter().map(|name| name.as_str()).collect();
    Ok(Found::Fine(format!("any {quorum} of {}", names.join(", "))))
}

fn permissions(home: &Home) -> Result<Found> {
    let trusted = fs::read_dir(home.trust_dir())?
        .flatten()
        .map(|entry| entry.path())
        .chain([home.trust_dir()]);
    let private = [home.root().to_owned(), home.operators_dir()].map(|path| (path, 0o077, "go="));
    for (path, forbidden, fix) in trusted.map(|path| (path, 0o022, "go-w")).chain(private) {
        let (mode, path) = (fs::metadata(&path)?.permissions().mode(), path.display());
        ensure!(
            mode & forbidden == 0,
            "{path} is open to others; run `chmod {fix} {path}`"
        );
    }
    Ok(Found::Fine(
        "only you can read the keys or change whom the services trust".into(),
    ))
}

/// They were issued when the init job last ran.
fn certificates(home: &Home) -> Result<Found> {
    let init = docker::service_container(&home.project().unwrap_or_default(), "init")?;
    let init = init.context("the deployment is down; run `bulkhead up`")?;
    let issued: Timestamp = docker::run(&["inspect", "--format", "{{.State.StartedAt}}", &init])?
        .trim()
        .parse()?;
    let days = issued
        .checked_add(VALIDITY)?
        .duration_since(Timestamp::now())
        .as_hours()
        / 24;
    ensure!(days > 0, "they have expired; run `bulkhead up`");
    let text = format!("{days} days left");
    Ok(if days < RENEW_WITHIN_DAYS {
        Found::Warning(text + "; run `bulkhead up`")
    } else {
        Found::Fine(text)
    })
}

async fn services(home: &Home) -> Result<Found> {
    if let Some(failure) = up::failed_service(&home.project().unwrap_or_default())? {
        return Err(failure);
    }
    let status = Client::connect(home, None)
        .await?
        .status()
        .get_status(GetStatusRequest {})
        .await?
        .into_inner();
    if let Some(service) = status.services.iter().find(|service| !service.ready) {
        anyhow::bail!("the {} is not ready: {}", service.name, service.problem);
    }
    let names: Vec<_> = status
        .services
        .iter()
        .map(|service| service.name.as_str())
        .collect();
    Ok(Found::Fine(names.join(", ")))
}
