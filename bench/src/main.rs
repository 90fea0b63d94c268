//! `make bench`: real deployments beside Docker and nginx. docs/performance.md has each method.

mod approval;
mod commands;
mod copy;
mod docker_run;
mod download;
mod idle;
mod leaks;
mod live;
mod measure;
mod model;
mod nginx;
mod report;
mod rig;
mod start;
mod upstream;
mod usage;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bulkhead_tests::RUNTIMES;
use clap::Parser;

use crate::report::Row;
use crate::rig::Rig;

type Topic = fn(&mut Bench) -> Result<Vec<Row>>;

/// Those that share a deployment come first.
const TOPICS: [(&str, Topic); 11] = [
    ("idle", idle::rows),
    ("exec", commands::exec),
    ("chat", commands::chat),
    ("approval", approval::rows),
    ("model", model::rows),
    ("download", download::rows),
    ("copy", copy::rows),
    ("run-warm", start::warm),
    ("run-cold", start::cold),
    ("live", live::rows),
    ("leaks", leaks::rows),
];

/// Measures the binaries in BULKHEAD_BIN. A missed target is no failure; a failed operation is.
#[derive(Parser)]
struct Options {
    /// Only these topics [default: all]. `run` is both `run-warm` and `run-cold`
    #[arg(value_name = "TOPIC", value_parser = parse_topic)]
    only: Vec<String>,
    /// Cut every count and size to this share
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u8).range(1..=100))]
    percent: u8,
    /// Only this runtime, in the topics that try each
    #[arg(long, value_parser = RUNTIMES)]
    runtime: Option<String>,
    /// Also write the rows here, as JSON
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(
        rustix::process::geteuid().is_root(),
        "this reads the services' /proc and sockets, so it needs root; run `make bench`"
    );
    // A run that is cut short must not leave an older one's figures to be taken for its own.
    save(&options, &[])?;

    let mut bench = Bench {
        options: &options,
        shared: None,
    };
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for (name, topic) in TOPICS.into_iter().filter(|(name, _)| options.wants(name)) {
        eprintln!("{name} ...");
        let began = Instant::now();
        // The harness is made for tests: it panics, and the hook has already said why.
        match catch_unwind(AssertUnwindSafe(|| topic(&mut bench))) {
            Ok(Ok(found)) => {
                rows.extend(found);
                save(&options, &rows)?;
                eprintln!("{name} took {} s", began.elapsed().as_secs());
                continue;
            }
            Ok(Err(error)) => eprintln!("{name} failed: {error:#}"),
            Err(_) => {}
        }
        failed.push(name);
        bench.shared = None;
    }
    drop(bench);

    println!("\n{}", report::table(&rows));
    if options.percent < 100 {
        println!("Counts and sizes were cut to {}%.", options.percent);
    }
    ensure!(failed.is_empty(), "not measured: {}", failed.join(", "));
    Ok(())
}

fn save(options: &Options, rows: &[Row]) -> Result<()> {
    let Some(file) = &options.output else {
        return Ok(());
    };
    let json = format!("{:#}\n", report::json(rows));
    std::fs::write(file, json).with_context(|| format!("cannot write {}", file.display()))
}

/// What each topic is given.
struct Bench<'a> {
    options: &'a Options,
    shared: Option<Rig>,
}

impl Bench<'_> {
    /// A deployment with the default settings. A topic removes the sessions that it makes there.
    fn shared(&mut self) -> &Rig {
        self.shared.get_or_insert_with(|| Rig::up(&[]))
    }

    /// A new deployment with these variables, and no other beside it.
    fn fresh(&mut self, settings: &[(&str, usize)]) -> Rig {
        self.shared = None;
        Rig::up(settings)
    }

    /// A count under `--percent`, but never below `least`.
    fn scaled(&self, full: usize, least: usize) -> usize {
        (full * usize::from(self.options.percent) / 100).max(least)
    }

    fn runtimes(&self) -> Vec<&'static str> {
        let only = self.options.runtime.as_deref();
        let wanted = |runtime: &&str| only.is_none_or(|only| only == *runtime);
        RUNTIMES.into_iter().filter(wanted).collect()
    }
}

impl Options {
    fn wants(&self, topic: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|word| selects(word, topic))
    }
}

fn parse_topic(word: &str) -> Result<String, String> {
    let names = TOPICS.map(|(name, _)| name);
    match names.iter().any(|topic| selects(word, topic)) {
        true => Ok(word.to_owned()),
        false => Err(format!("the topics are {}", names.join(", "))),
    }
}

fn selects(word: &str, topic: &str) -> bool {
    topic == word || topic.split('-').next() == Some(word)
}
