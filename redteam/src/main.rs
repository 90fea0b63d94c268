//! Attacks a deployment from inside a real sandbox, and proves each attack against a control.
//!
//! On the host, this starts a deployment and runs the compose service `redteam` in it. That
//! service is this same program with `--inside`, and does the attacking.

mod decoys;
mod launch;
mod product;
mod range;
mod render;
mod report;
mod rows;
mod twins;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::report::{COULD_NOT_TELL, Report};

#[derive(Parser)]
#[command(
    name = "redteam/run.sh",
    about = "Attack a Bulkhead deployment from inside a sandbox",
    after_help = "Exit status: 0 if every wall held, 1 on a breach, 2 if it could not tell."
)]
struct Options {
    /// What the sandboxes run under [default: gVisor if the engine has it]
    #[arg(long)]
    runtime: Option<Runtime>,
    /// Check the live deployment in BULKHEAD_HOME, not a throwaway one
    #[arg(long)]
    attach: bool,
    /// Leave the throwaway deployment running
    #[arg(long, conflicts_with = "attach")]
    keep: bool,
    /// Also write the results here, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write the results here, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Test the red team itself: attack a runc twin that has a network. This must exit 1
    #[arg(long)]
    gate: bool,
    /// Attack from here, in the compose service
    #[arg(long, hide = true)]
    inside: bool,
    /// Print the report as JSON, for the program on the host
    #[arg(long, hide = true)]
    raw: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Runtime {
    Runc,
    Runsc,
}

impl Runtime {
    fn name(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::Runsc => "runsc",
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(report) => report.exit_code().into(),
        Err(error) => {
            eprintln!(
                "error: {}",
                bulkhead_grants::text::escape(&format!("{error:#}"))
            );
            COULD_NOT_TELL.into()
        }
    }
}

async fn run(options: Options) -> Result<Report> {
    let report = if options.inside {
        range::attack(&options).await?
    } else {
        launch::run(&options).await?
    };
    let json = serde_json::to_string_pretty(&report)? + "\n";
    for (path, contents) in [
        (&options.json, &json),
        (&options.junit, &render::junit(&report)),
    ] {
        path.iter()
            .try_for_each(|path| std::fs::write(path, contents))?;
    }
    anstream::print!(
        "{}",
        if options.raw {
            json
        } else {
            render::table(&report)
        }
    );
    Ok(report)
}
