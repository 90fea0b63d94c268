//! What is left after many sessions have come and gone, beside what was left after a warm-up.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bulkhead_proto::sandbox::{CONTROL_DIR, EGRESS_DIR};
use bulkhead_tests::{RUNTIMES, docker};

use crate::Bench;
use crate::measure::in_parallel;
use crate::report::{ANY, Row, Target};
use crate::rig::{Janitor, Rig};
use crate::upstream::{ANSWER, call_from_inside};
use crate::usage::{Holdings, Process};

const SESSIONS: usize = 1000;
const WARM_UP: usize = 100;
/// Memory is logged after each, to tell a leak from a cache that fills.
const STAGES: usize = 4;
/// Nothing has changed for this long when teardown counts as over.
const STILL: Duration = Duration::from_secs(3);

pub fn rows(bench: &mut Bench) -> Result<Vec<Row>> {
    let (stage, warm_up) = (
        bench.scaled(SESSIONS, 40) / STAGES,
        bench.scaled(WARM_UP, 20),
    );
    let rig = bench.fresh(&[]);
    let groups = ["", "workspace = \"disk\""].map(|keys| rig.busybox_group(keys));
    let census = Census::begin(&rig, &groups[1])?;
    let services = Process::services(&rig)?;

    let churn = |count, when: &str| -> Result<([usize; 4], Holdings)> {
        in_parallel(count, |number| one_session(&rig, &groups, number));
        let (counts, holdings) = (census.once_still()?, Holdings::of(&services)?);
        holdings.log(when);
        Ok((counts, holdings))
    };
    let (counts_before, before) = churn(warm_up, "after the warm-up")?;
    for done in 1..STAGES {
        churn(stage, &format!("after {}", done * stage))?;
    }
    let (counts, after) = churn(stage, &format!("after {}", STAGES * stage))?;
    let listed = rig.json(&["session", "list"]);
    ensure!(listed[0].is_null(), "sessions are still listed: {listed}");

    let none = |name, figures| Row::new((name, ANY), "", figures, Target::MaxExcess(0.0));
    let names = [
        "leak-containers",
        "leak-processes",
        "leak-volumes",
        "leak-sockets",
    ];
    let count = |(at, name): (usize, _)| none(name, [counts[at] as f64, counts_before[at] as f64]);
    let mut rows: Vec<Row> = names.into_iter().enumerate().map(count).collect();
    rows.push(none(
        "leak-descriptors",
        [after.descriptors(), before.descriptors()],
    ));
    let memory = [after.megabytes(), before.megabytes()];
    rows.push(Row::new(
        ("leak-memory", ANY),
        "MB",
        memory,
        Target::MaxRatio(1.1),
    ));
    Ok(rows)
}

/// The runtimes take turns, and one session in ten has a disk. Each calls the model.
fn one_session(rig: &Rig, [scratch, disk]: &[String; 2], number: usize) {
    let group = if number % 20 < 2 { disk } else { scratch };
    let run = [
        "run",
        "--rm",
        "--group",
        group,
        "--runtime",
        RUNTIMES[number % 2],
        "--",
    ];
    let reply = rig
        .bulkhead(&run)
        .args(&["sh", "-c", &call_from_inside(false)])
        .ok();
    assert!(reply.contains(ANSWER), "the model said {reply}");
}

/// Counts what belongs to one deployment, so that other work on the machine does not show.
struct Census<'a> {
    rig: &'a Rig,
    /// Lists the id of every container that the isolator has made.
    made: PathBuf,
    socket_dirs: Vec<PathBuf>,
    _listener: Janitor,
}

impl<'a> Census<'a> {
    fn begin(rig: &'a Rig, disk_group: &str) -> Result<Self> {
        let made = rig.dir.join("containers");
        let script = r#"docker events "$1" --since 1h --filter type=container --filter event=create \
            --format '{{.Actor.ID}}' >"$2" & cat; kill $! 2>/dev/null"#;
        let _listener = Janitor::start(script, &[&rig.filter, &made.to_string_lossy()])?;
        let (session, mut socket_dirs) = (rig.start(disk_group, "runsc"), Vec::new());
        for target in [CONTROL_DIR, EGRESS_DIR] {
            let leaf = session.source_of(target)?;
            socket_dirs.push(leaf.parent().context("no parent")?.to_owned());
        }
        let census = Self {
            rig,
            made,
            socket_dirs,
            _listener,
        };
        let counts = census.once_still()?;
        ensure!(
            !counts.contains(&0),
            "the census misses a live session: {counts:?}"
        );
        session.remove();
        Ok(census)
    }

    /// Containers, processes, volumes, and sockets with their directories.
    fn once_still(&self) -> Result<[usize; 4]> {
        let began = Instant::now();
        let (mut last, mut since) = (self.count()?, began);
        while since.elapsed() < STILL {
            ensure!(
                began.elapsed() < 40 * STILL,
                "the deployment never came to rest"
            );
            std::thread::sleep(STILL / 10);
            let now = self.count()?;
            if now != last {
                (last, since) = (now, Instant::now());
            }
        }
        Ok(last)
    }

    fn count(&self) -> Result<[usize; 4]> {
        let listed = |what: &[&str]| {
            let list = docker(what).args(&["--quiet", &self.rig.filter]);
            list.ok().lines().count()
        };
        let sockets = self.socket_dirs.iter().map(|dir| entries_under(dir)).sum();
        Ok([
            listed(&["ps", "--all"]),
            self.processes()?,
            listed(&["volume", "ls"]),
            sockets,
        ])
    }

    /// Those that name one of the containers in their command line, as a shim does, or their cgroup.
    fn processes(&self) -> Result<usize> {
        let made = fs::read_to_string(&self.made)?;
        let made: HashSet<&str> = made.lines().collect();
        let is_ours = |process: &fs::DirEntry| {
            ["cmdline", "cgroup"].iter().any(|file| {
                let text = fs::read_to_string(process.path().join(file)).unwrap_or_default();
                let mut words = text.split(|letter: char| !letter.is_ascii_hexdigit());
                words.any(|word| made.contains(word))
            })
        };
        Ok(fs::read_dir("/proc")?.flatten().filter(is_ours).count())
    }
}

fn entries_under(dir: &Path) -> usize {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| 1 + entries_under(&entry.path())).sum()
}
