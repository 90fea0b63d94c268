//! What a process holds and spends, from /proc.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::rig::{Rig, inspect};

pub const SERVICES: [&str; 4] = ["gateway", "isolator", "keyvault", "egress-proxy"];

#[derive(Clone, Copy)]
pub struct Process(pub u64);

/// For each thread: its nanoseconds on a CPU, and the times that it went to sleep.
pub struct Activity(HashMap<String, [u64; 2]>);

impl Process {
    /// The first process of a container, as the host sees it.
    pub fn of(container: &str) -> Result<Self> {
        let pid = inspect(container)["State"]["Pid"].as_u64();
        let pid = pid.filter(|pid| *pid != 0);
        pid.map(Self).context("the container is not running")
    }

    pub fn services(rig: &Rig) -> Result<Vec<Self>> {
        let process = |service: &&str| Self::of(&rig.container(service));
        SERVICES.iter().map(process).collect()
    }

    /// A line of its `status`, such as `VmRSS`.
    pub fn megabytes(self, key: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        megabytes_in(&status, key)
    }

    /// Makes `VmHWM` count from now.
    pub fn reset_peak(self) -> Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.0), "5")?)
    }

    fn descriptors(self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.0))?.count())
    }

    pub fn activity(self) -> Result<Activity> {
        let mut threads = HashMap::new();
        for thread in fs::read_dir(format!("/proc/{}/task", self.0))? {
            let path = thread?.path();
            let read = |file| fs::read_to_string(path.join(file));
            let (Ok(times), Ok(status)) = (read("schedstat"), read("status")) else {
                continue; // The thread has just ended.
            };
            let nanos = times.split(' ').next().unwrap_or_default().parse()?;
            let sleeps = number_in(&status, "voluntary_ctxt_switches")?;
            threads.insert(path.display().to_string(), [nanos, sleeps]);
        }
        Ok(Activity(threads))
    }
}

impl Activity {
    /// The seconds on a CPU and the wake-ups, of the threads that there are now.
    pub fn since(&self, earlier: &Self) -> [f64; 2] {
        let total = |field: usize| {
            let before = |thread| earlier.0.get(thread).map_or(0, |counts| counts[field]);
            let each = self
                .0
                .iter()
                .map(|(thread, now)| now[field] - before(thread));
            each.sum::<u64>() as f64
        };
        [total(0) / 1e9, total(1)]
    }
}

/// What each of the four services holds.
pub struct Holdings {
    /// `RssAnon`: resident memory without the program's own pages, which only come and go.
    megabytes: Vec<f64>,
    descriptors: Vec<f64>,
}

impl Holdings {
    /// The least of a few looks, so that a passing health check is not counted.
    pub fn of(services: &[Process]) -> Result<Self> {
        let mut least = Self {
            megabytes: vec![f64::MAX; services.len()],
            descriptors: vec![f64::MAX; services.len()],
        };
        for _ in 0..8 {
            std::thread::sleep(Duration::from_millis(250));
            for (at, service) in services.iter().enumerate() {
                least.megabytes[at] = least.megabytes[at].min(service.megabytes("RssAnon")?);
                least.descriptors[at] = least.descriptors[at].min(service.descriptors()? as f64);
            }
        }
        Ok(least)
    }

    pub fn megabytes(&self) -> f64 {
        self.megabytes.iter().sum()
    }

    pub fn descriptors(&self) -> f64 {
        self.descriptors.iter().sum()
    }

    pub fn log(&self, when: &str) {
        let (megabytes, descriptors) = (
            by_service(&self.megabytes, 1),
            by_service(&self.descriptors, 0),
        );
        eprintln!("  {when}: MB {megabytes}; descriptors {descriptors}");
    }
}

pub fn by_service(values: &[f64], decimals: usize) -> String {
    let pairs = SERVICES.iter().zip(values);
    let pairs = pairs.map(|(service, value)| format!("{service} {value:.decimals$}"));
    pairs.collect::<Vec<_>>().join(", ")
}

/// In millions of bytes.
pub fn megabytes_in(status: &str, key: &str) -> Result<f64> {
    Ok(number_in(status, key)? as f64 * 1024.0 / 1e6)
}

fn number_in(status: &str, key: &str) -> Result<u64> {
    let mut values = status
        .lines()
        .filter_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    let number = values
        .next()
        .and_then(|value| value.split_whitespace().next());
    Ok(number
        .with_context(|| format!("no {key} in /proc"))?
        .parse()?)
}
