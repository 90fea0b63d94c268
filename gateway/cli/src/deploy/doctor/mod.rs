//! `bulkhead doctor`: each check asks the real thing, and each finding comes with its fix.

mod certificates;
mod engine;
mod files;
mod finding;
mod sandbox;
mod services;

use anyhow::{Context, Result, ensure};
use bulkhead_grants::{Deployment, Posture};

use self::finding::{Finding, Report};
use self::services::Containers;
use super::sandbox_engine::{Choice, SandboxEngine};
use super::stack;
use crate::home::Home;
use crate::output;

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    engine: Choice,
}

impl Doctor {
    pub(super) async fn run(self, home: &Home, json: bool) -> Result<()> {
        let mut report = Report::new(!json);
        examine(home, &self.engine.named(home)?, &mut report).await?;
        if json {
            output::json(&report.to_json())?;
        }
        let failed = report.failures();
        ensure!(
            failed == 0,
            "{failed} of the checks failed; mend the first, then run `bulkhead doctor` again"
        );
        Ok(())
    }
}

/// Causes come before their effects, and a failure stops only the checks that depend on it.
async fn examine(home: &Home, sandboxes: &SandboxEngine, report: &mut Report) -> Result<()> {
    let host = engine::Answer::of(&SandboxEngine::default()).await;
    report.add("engine", engine::version(&host))?;
    report.add("compose", compose())?;
    let mut separate = None;
    if sandboxes.socket().is_some() {
        let answer = separate.insert(engine::Answer::of(sandboxes).await);
        report.add("sandbox-engine", engine::apart(sandboxes, answer, &host))?;
    }

    let deployment = Deployment::load(&home.trust_dir());
    let posture = (deployment.as_ref()).map_or(Posture::Hardened, |found| found.posture);
    let runner = separate.as_ref().unwrap_or(&host);
    report.add("gvisor", engine::gvisor(runner, posture))?;
    report.add("user-namespace", engine::user_namespace(runner))?;

    let project = home.project();
    let containers = match (&host, &project) {
        (Ok(_), Some(project)) => {
            Some(Containers::of(project).context("cannot list the services; try again")?)
        }
        _ => None,
    };
    let engines = [&host].into_iter().chain(&separate).flatten();
    report.add("free-disk", engine::free_disk(engines, containers.as_ref()))?;

    let root = home.root().display();
    let (project, deployment) = match (project, deployment) {
        (Some(project), Ok(deployment)) => (project, deployment),
        (None, _) if !home.trust_dir().exists() => {
            let none = format!("there is none in {root}, so only the host was checked");
            return report.add("deployment", Finding::warning(none, "run `bulkhead up`"));
        }
        (_, loaded) => {
            let why = loaded.map_or_else(|why| why.to_string(), |_| "it names no project".into());
            let fix = "put the file back, or start from a backup with `bulkhead restore`";
            let damaged = Finding::failed(format!("{root} is damaged: {why}"), fix);
            return report.add("deployment", damaged);
        }
    };
    let found = if containers
        .as_ref()
        .is_some_and(|all| all.use_other_than(sandboxes))
    {
        let what = "its isolator does not use the engine that was checked";
        Finding::failed(what, "run `bulkhead up` with the same --sandbox-engine")
    } else {
        Finding::ok(format!("{} in {root}, {posture}", deployment.id))
    };
    report.add("deployment", found)?;
    report.add("approvers", files::approvers(home))?;
    report.add("permissions", files::permissions(home, &project))?;
    report.add(
        "certificates",
        certificates::check(home, containers.as_ref()),
    )?;

    let client = services::check(home, &project, posture, containers.as_ref(), report).await?;
    let found = match client {
        Some(client) => sandbox::check(&client).await?,
        None => Finding::skipped("it needs all four services"),
    };
    report.add("sandbox", found)
}

fn compose() -> Finding {
    stack::find_compose().map_or_else(Finding::from, |command| Finding::ok(command.join(" ")))
}
