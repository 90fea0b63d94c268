//! What a deployment costs while nothing happens.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::Bench;
use crate::report::{ANY, Row};
use crate::upstream::call_from_inside;
use crate::usage::{Process, by_service, megabytes_in};

/// Long enough for the threads that start-up needed to end.
const CALM: Duration = Duration::from_secs(11);
/// Whole rounds of both Docker's health checks and the export of metrics.
const WINDOW: Duration = Duration::from_secs(30);

pub fn rows(bench: &mut Bench) -> Result<Vec<Row>> {
    let rig = bench.shared();
    let group = rig.busybox_group("");
    let [runc, runsc] = ["runc", "runsc"].map(|runtime| rig.start_settled(&group, runtime));
    for session in [&runc, &runsc] {
        session.exec(&["sh", "-c", &call_from_inside(false)]).ok();
    }
    let (services, guest) = (Process::services(rig)?, Process::of(&runc.container)?);
    std::thread::sleep(CALM);

    let mut rates = rates(&[&services[..], &[guest]].concat())?;
    let [_, guest_wake_ups] = rates.split_off(services.len())[0];
    let cpu: Vec<f64> = rates.iter().map(|rate| rate[0] * 1e3).collect();
    let wake_ups: Vec<f64> = rates.iter().map(|rate| rate[1]).collect();
    let memory = services.iter().map(|service| service.megabytes("VmRSS"));
    let memory = memory.collect::<Result<Vec<f64>>>()?;
    // Under gVisor the host sees only gVisor, so this is its own count for the guest.
    let inside = runsc.exec(&["cat", "/proc/1/status"]).ok();

    let total = |name, unit, each: &[f64], most| {
        eprintln!("  {name}: {}", by_service(each, 1));
        Row::at_most((name, ANY), unit, each.iter().sum(), most)
    };
    let guest_memory = |runtime, mb| Row::at_most(("idle-guest-memory", runtime), "MB", mb, 5.0);
    let private = guest.megabytes("RssAnon")?;
    let rows = vec![
        total("idle-services-memory", "MB", &memory, 80.0),
        total("idle-services-cpu", "ms/s", &cpu, 10.0),
        total("idle-services-wake-ups", "/s", &wake_ups, 20.0),
        guest_memory("runc", guest.megabytes("VmRSS")?),
        guest_memory("runsc", megabytes_in(&inside, "VmRSS")?),
        Row::at_most(("idle-guest-private", "runc"), "MB", private, 5.0),
        Row::at_most(("idle-guest-wake-ups", "runc"), "/s", guest_wake_ups, 1.0),
    ];
    runc.remove();
    runsc.remove();
    Ok(rows)
}

/// For each process, its share of a CPU and its wake-ups a second.
fn rates(processes: &[Process]) -> Result<Vec<[f64; 2]>> {
    let look = || processes.iter().map(|process| process.activity());
    let (before, began) = (look().collect::<Result<Vec<_>>>()?, Instant::now());
    std::thread::sleep(WINDOW);
    let seconds = began.elapsed().as_secs_f64();
    let pairs = look().zip(before);
    pairs
        .map(|(now, before)| Ok(now?.since(&before).map(|total| total / seconds)))
        .collect()
}
