//! The host's part: bring a deployment up, run the `redteam` profile in it, and tear it down.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bulkhead::deploy::{Binaries, SandboxEngine, Stack, docker};
use bulkhead::home::Home;

use crate::report::Report;
use crate::{Options, Runtime};

pub async fn run(options: &Options) -> Result<Report> {
    // Ctrl-C reaches the child that is running, and this process lives on to tear down.
    let _interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    if options.flags.attach {
        let home = Home::from_env()?;
        ensure!(
            SandboxEngine::of(&home)?.socket().is_none(),
            "the red team builds its controls beside the services, and this deployment's sandboxes \
             have a separate engine; leave out --attach, or run `bulkhead doctor`"
        );
        return attack(&home, options, &[]);
    }

    let has_gvisor = docker::engine()?["Runtimes"].get("runsc").is_some();
    let hardened = options
        .flags
        .runtime
        .map_or(has_gvisor, |runtime| runtime == Runtime::Runsc);
    let home = Home::at(
        tempfile::Builder::new()
            .prefix("bulkhead-redteam-")
            .tempdir()?
            .keep(),
    )?;
    let port = TcpListener::bind("127.0.0.1:0")?
        .local_addr()?
        .port()
        .to_string();
    let mut up = vec!["up", "--port", &port];
    up.extend((!hardened).then_some("--demo"));

    eprintln!("Starting a throwaway deployment…");
    let report =
        bulkhead(&home, &up).and_then(|()| attack(&home, options, &["--file", "redteam.yaml"]));
    if options.flags.keep {
        eprintln!(
            "Kept. Remove it with: BULKHEAD_HOME={} bulkhead down --purge",
            home.root().display()
        );
        return report;
    }
    let removed = bulkhead(&home, &["down", "--purge"]);
    let _ = std::fs::remove_dir(home.root());
    report.and_then(|report| removed.map(|()| report))
}

fn bulkhead(home: &Home, arguments: &[&str]) -> Result<()> {
    let binaries = Binaries::find()?;
    let mut command = Command::new(binaries.dir().join("bulkhead"));
    command
        .args(arguments)
        .env("BULKHEAD_HOME", home.root())
        .env_remove("BULKHEAD_OPERATOR")
        .env_remove("BULKHEAD_SANDBOX_ENGINE");
    docker::capture(&mut command, b"").map(drop)
}

fn attack(home: &Home, options: &Options, overrides: &[&str]) -> Result<Report> {
    let mut arguments = overrides.to_vec();
    arguments.extend([
        "--profile",
        "redteam",
        "run",
        "--rm",
        "--no-deps",
        "-T",
        "redteam",
        "--raw",
    ]);
    arguments.extend(
        options
            .flags
            .runtime
            .iter()
            .flat_map(|runtime| ["--runtime", runtime.name()]),
    );
    arguments.extend(options.flags.gate.then_some("--gate"));

    let mut compose = Stack::existing(home)?.compose(&arguments)?;
    eprintln!("Attacking…");
    let output = compose.stdin(Stdio::null()).output()?;
    // A breach is a report and a failing status, so the report decides.
    serde_json::from_slice(&output.stdout)
        .ok()
        .with_context(|| {
            let why = docker::last_error(&String::from_utf8_lossy(&output.stderr));
            why.unwrap_or_else(|| "the red team gave no report".to_owned())
        })
}
