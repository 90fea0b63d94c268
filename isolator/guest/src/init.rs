//! The start-up sequence of PID 1.

use std::convert::Infallible;
use std::fs;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bulkhead_proto::sandbox::{EGRESS_PORT, HOME, WORKSPACE};
use tokio::net::{TcpListener, UnixListener};

use crate::process::Launcher;
use crate::queues::Queues;
use crate::{agent, ask, confine, control, egress};

#[derive(clap::Args)]
pub struct Options {
    /// Where the sandbox's files live.
    #[arg(long)]
    pub workspace: Workspace,
    /// Caps processes with RLIMIT_NPROC, for runtimes in which a cgroup cannot.
    #[arg(long, value_name = "N")]
    pub max_processes: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Workspace {
    /// Memory, from which nothing may be run.
    Scratch,
    /// A volume, from which programs may be run.
    Disk,
}

pub fn run(options: &Options) -> Result<Infallible> {
    ensure!(
        std::process::id() == 1,
        "`init` runs only as PID 1 of a sandbox; start one with `bulkhead run`"
    );
    confine::apply(options).context("cannot confine the sandbox")?;
    for directory in [HOME, WORKSPACE] {
        fs::create_dir_all(directory).with_context(|| format!("cannot create {directory}"))?;
    }
    // The guest never starts a thread, so it keeps working when a command has used up the
    // sandbox's processes.
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(serve())
}

async fn serve() -> Result<Infallible> {
    let launcher = Launcher::start().context("cannot watch for ended processes")?;
    let (queues, chats) = Queues::new();
    let loopback = TcpListener::bind((Ipv4Addr::LOCALHOST, EGRESS_PORT))
        .await
        .with_context(|| format!("cannot listen on 127.0.0.1:{EGRESS_PORT}"))?;
    let askers = UnixListener::bind(ask::socket_path())
        .with_context(|| format!("cannot listen on {}", ask::socket_path().display()))?;

    tokio::spawn(egress::forward(loopback));
    tokio::spawn(ask::serve(askers, Arc::clone(&queues)));
    tokio::spawn(agent::run(chats, Arc::clone(&queues)));
    Ok(control::serve(launcher, queues).await)
}
