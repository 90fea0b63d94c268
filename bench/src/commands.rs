//! A command and a chat turn in a running session, beside `docker exec` in the same sandbox.

use anyhow::{Result, ensure};
use bulkhead_tests::BUSYBOX;

use crate::Bench;
use crate::measure::{pause, side_by_side, timed};
use crate::report::{Row, Target};
use crate::rig::{Rig, Session};

const ROUNDS: usize = 20;

const SCRIPTED_MODEL: &str = r#"
[[model]]
api = "anthropic"
base_url = "http://demo-model.test"
secret = "demo-model"
"#;

pub fn exec(bench: &mut Bench) -> Result<Vec<Row>> {
    beside_docker_exec(bench, "exec", 0.3, |_, session, _| session.time_exec())
}

pub fn chat(bench: &mut Bench) -> Result<Vec<Row>> {
    beside_docker_exec(bench, "chat", 0.3, |rig, session, turn| {
        let message = format!("This is message {turn}.");
        let (millis, reply) = timed(rig.cli(&["chat", "--session", &session.id, &message]))?;
        ensure!(reply.contains(&message), "the reply is wrong: {reply}");
        Ok(millis)
    })
}

/// `sample` gets a number that is new each time, and returns milliseconds.
pub fn beside_docker_exec(
    bench: &mut Bench,
    name: &'static str,
    most: f64,
    sample: impl Fn(&Rig, &Session, usize) -> Result<f64>,
) -> Result<Vec<Row>> {
    let (rounds, runtimes) = (bench.scaled(ROUNDS, 3), bench.runtimes());
    let rig = bench.shared();
    let group = rig.group(&format!("image = \"{BUSYBOX}\"{SCRIPTED_MODEL}"));
    let (mut rows, mut number) = (Vec::new(), 0);
    for runtime in runtimes {
        let session = rig.start_settled(&group, runtime);
        let ours = || {
            pause();
            number += 1;
            sample(rig, &session, number)
        };
        let baseline = || {
            pause();
            session.time_docker_exec()
        };
        let medians = side_by_side(rounds, ours, baseline)?;
        rows.push(Row::new(
            (name, runtime),
            "ms",
            medians,
            Target::MaxRatio(most),
        ));
        session.remove();
    }
    Ok(rows)
}
