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
use bulkhead::deploy::redteam::{COULD_NOT_TELL, Flags, Runtime};
use clap::Parser;

use crate::report::Report;

#[derive(Parser)]
#[command(
    name = "redteam/run.sh",
    about = "Attack a Bulkhead deployment from inside a sandbox",
    after_help = "Exit status: 0 if every wall held, 1 on a breach, 2 if it could not tell."
)]
struct Options {
    #[command(flatten)]
    flags: Flags,
    /// Also write the results here, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Attack from here, in the compose service
    #[arg(long, hide = true)]
    inside: bool,
    /// Print the report as JSON, for the program on the host
    #[arg(long, hide = true)]
    raw: bool,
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
        (&options.flags.junit, &render::junit(&report)),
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
