//! `bulkhead run -- true` as a whole process, beside `docker run --rm` with the same flags.

use anyhow::{Result, ensure};

use crate::Bench;
use crate::docker_run::DockerRun;
use crate::measure::{pause, side_by_side, timed};
use crate::report::{Row, Target};
use crate::rig::Rig;

const ROUNDS: usize = 10;

pub fn warm(bench: &mut Bench) -> Result<Vec<Row>> {
    let (rounds, runtimes) = (bench.scaled(ROUNDS, 3), bench.runtimes());
    let rig = bench.shared();
    let row = |runtime| {
        let (medians, from_pool) = time_runs(rig, runtime, rounds)?;
        ensure!(from_pool > rounds, "only {from_pool} runs were warm");
        Ok(Row::new(
            ("run-warm", runtime),
            "ms",
            medians,
            Target::MaxRatio(0.15),
        ))
    };
    runtimes.into_iter().map(row).collect()
}

pub fn cold(bench: &mut Bench) -> Result<Vec<Row>> {
    let (rounds, runtimes) = (bench.scaled(ROUNDS, 3), bench.runtimes());
    let rig = bench.fresh(&[("BULKHEAD_POOL_SIZE", 0)]);
    let row = |runtime| {
        let (medians, from_pool) = time_runs(&rig, runtime, rounds)?;
        ensure!(from_pool == 0, "{from_pool} runs were warm");
        Ok(Row::new(
            ("run-cold", runtime),
            "ms",
            medians,
            Target::MaxRatio(1.1),
        ))
    };
    runtimes.into_iter().map(row).collect()
}

/// The two medians, and how many sandboxes came from the pool.
fn time_runs(rig: &Rig, runtime: &str, rounds: usize) -> Result<([f64; 2], usize)> {
    let group = rig.busybox_group("");
    // It stays, as the baseline mounts its directories.
    let original = rig.start_settled(&group, runtime);
    let docker_run = DockerRun::like(&original)?;
    let settled = |command| {
        rig.settle();
        pause();
        Ok(timed(command)?.0)
    };
    let run = ["run", "--group", &group, "--runtime", runtime, "--", "true"];
    let medians = side_by_side(
        rounds,
        || settled(rig.cli(&run)),
        || settled(docker_run.command()),
    )?;
    original.remove();

    let starts = rig.json(&[
        "audit",
        "list",
        "--group",
        &group,
        "--kind",
        "sandbox.started",
    ]);
    let starts = starts.as_array().into_iter().flatten();
    Ok((
        medians,
        starts
            .filter(|start| start["details"]["warm"] == "true")
            .count(),
    ))
}
