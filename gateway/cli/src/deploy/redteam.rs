//! `bulkhead redteam`. The harness holds the Docker socket, so it is a program of its own.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use super::Binaries;
use crate::{exit, output};

/// Never 1, which is a breach.
pub const COULD_NOT_TELL: u8 = 2;

/// Attack a sandbox from inside, and show which walls hold
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead redteam
  bulkhead redteam --attach --json
  bulkhead redteam --runtime runc --json out.json --junit out.xml

Exit status: 0 if every wall held, 1 on a breach, 2 if it could not tell.")]
pub struct Redteam {
    #[command(flatten)]
    flags: Flags,
    /// With --json: write the JSON here, and print the table
    file: Option<PathBuf>,
}

// What this command and the harness both take.
#[derive(clap::Args)]
pub struct Flags {
    /// What the sandboxes run under [default: gVisor if the engine has it]
    #[arg(long)]
    pub runtime: Option<Runtime>,
    /// Check the live deployment in BULKHEAD_HOME, not a throwaway one
    #[arg(long)]
    pub attach: bool,
    /// Leave the throwaway deployment running
    #[arg(long, conflicts_with = "attach")]
    pub keep: bool,
    /// Also write the results here, as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Test the red team itself: attack a runc twin that has a network. This must exit 1
    #[arg(long)]
    pub gate: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Runtime {
    Runc,
    Runsc,
}

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::Runsc => "runsc",
        }
    }
}

impl Redteam {
    /// Returns the exit status.
    pub async fn run(self, json: bool) -> u8 {
        self.run_harness(json).await.unwrap_or_else(|error| {
            output::error(exit::message(&error));
            COULD_NOT_TELL
        })
    }

    async fn run_harness(self, json: bool) -> Result<u8> {
        let Self { flags, file } = self;
        ensure!(
            json || file.is_none(),
            "a file needs --json or --junit before it"
        );
        // Ctrl-C reaches the harness, which needs its binaries until it has torn down.
        let _interrupts = signal(SignalKind::interrupt())?;
        let binaries = Binaries::find()?;
        let program = binaries.dir().join("bulkhead-redteam");

        let mut harness = Command::new(&program);
        harness.args(flags.attach.then_some("--attach"));
        harness.args(flags.keep.then_some("--keep"));
        harness.args(flags.gate.then_some("--gate"));
        harness.args((json && file.is_none()).then_some("--raw"));
        if let Some(runtime) = flags.runtime {
            harness.args(["--runtime", runtime.name()]);
        }
        for (flag, path) in [("--json", file), ("--junit", flags.junit)] {
            if let Some(path) = path {
                harness.arg(flag).arg(std::path::absolute(path)?);
            }
        }
        let status = harness.status().await.with_context(|| {
            let program = program.display();
            format!("cannot run {program}; if its folder is noexec, set TMPDIR to another")
        })?;
        Ok(match status.code() {
            Some(verdict @ 0..=1) => verdict as u8,
            _ => COULD_NOT_TELL,
        })
    }
}
