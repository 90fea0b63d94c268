//! The host's part: bring a deployment up, run the `redteam` profile in it, and tear it down.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use bulkhead::deploy::{Stack, docker, image};
use bulkhead::home::Home;

use crate::report::Report;
use crate::{Options, Runtime};

pub async fn run(options: &Options) -> Result<Report> {
    // Ctrl-C reaches the child that is running, and this process lives on to tear down.
    let _interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    if options.attach {
        return attack(&Home::from_env()?, options, &[]);
    }

    let has_gvisor = docker::engine()?["Runtimes"].get("runsc").is_some();
    let hardened = options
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
    if options.keep {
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
    let mut command = Command::new(image::binaries_dir()?.join("bulkhead"));
    command
        .args(arguments)
        .env("BULKHEAD_HOME", home.root())
        .env_remove("BULKHEAD_OPERATOR");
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
            .runtime
            .iter()
            .flat_map(|runtime| ["--runtime", runtime.name()]),
    );
    arguments.extend(options.gate.then_some("--gate"));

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
