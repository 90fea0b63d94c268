//! PID 1 of every sandbox: one static binary that needs nothing from the image.
//!
//! It confines itself, and so everything it starts. Then, on a single thread, it runs commands
//! for the gateway, forwards loopback traffic to the egress proxy and holds the built-in agent.
//! Code in the sandbox can kill or impersonate it, so the host relies on nothing that it says.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

mod agent;
mod ask;
mod check;
mod confine;
mod control;
mod egress;
mod endpoint;
mod environment;
mod error;
mod files;
mod init;
mod preload;
mod process;
mod queues;

/// The program that Bulkhead mounts into every sandbox.
#[derive(Parser)]
#[command(name = "guest", version)]
enum Cli {
    /// Runs as the sandbox's PID 1.
    Init(init::Options),
    /// Asks the operators for a grant.
    Ask(ask::Options),
    /// Reports what the sandbox can reach, for `bulkhead doctor`.
    #[command(hide = true)]
    Check(check::Options),
    /// Copies or compares files for the gateway.
    #[command(hide = true)]
    Files(files::Options),
    #[command(name = process::job_control::PROBE, hide = true)]
    ProbeTerminal,
    #[command(name = process::job_control::RELAY, hide = true)]
    RelaySignals,
}

pub fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("guest: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Result<ExitCode> {
    match cli {
        Cli::Init(options) => match init::run(&options)? {},
        Cli::Ask(options) => ask::run(options),
        Cli::Check(options) => check::run(&options),
        Cli::Files(options) => files::run(&options),
        Cli::ProbeTerminal => process::job_control::probe(),
        Cli::RelaySignals => process::job_control::relay(),
    }
}
