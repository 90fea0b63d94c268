//! Many gVisor sessions at once: what each costs, streaming under that load, and one too many.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bulkhead_tests::{docker, eventually};

use crate::Bench;
use crate::measure::{in_parallel, median, pause, side_by_side, timed_however_it_ends};
use crate::report::{Row, Target};
use crate::rig::{Rig, Session, inspect};
use crate::upstream::call_from_inside;
use crate::usage::{Holdings, Process, SERVICES};

const RUNTIME: &str = "runsc";
const FEW: usize = 10;
const MANY: usize = 100;
/// Room under the capacity for the pool, so that it is as full with many sessions as with few.
const SPARE: usize = 2;
const STREAM_FOR: Duration = Duration::from_secs(10);
const FLAT: Target = Target::MaxRatio(1.25);

pub fn rows(bench: &mut Bench) -> Result<Vec<Row>> {
    let (few, many) = (bench.scaled(FEW, 4), bench.scaled(MANY, 10));
    let rig = bench.fresh(&[("BULKHEAD_MAX_SESSIONS", many + SPARE)]);
    let (group, services) = (rig.busybox_group(""), Process::services(&rig)?);
    let (start, call) = (|_| rig.start(&group, RUNTIME), call_from_inside(false));

    // The first session also pays for what is set up once, so costs are counted from there.
    let mut sessions = vec![rig.start_settled(&group, RUNTIME)];
    let mut grow_to = |count: usize| -> Result<(Holdings, f64)> {
        sessions.extend(in_parallel(count - sessions.len(), start));
        rig.settle();
        // Each time, so that every session holds a connection to the model when it is counted.
        in_parallel(count, |at| sessions[at].exec(&["sh", "-c", &call]).ok());
        let exec = exec_latency(&sessions)?;
        let holdings = Holdings::of(&services)?;
        holdings.log(&format!("{count} live"));
        Ok((holdings, exec))
    };
    let [(one, _), at_few, at_many] = [grow_to(1)?, grow_to(few)?, grow_to(many)?];
    let each = |cost: fn(&Holdings) -> f64| {
        [(&at_many.0, many), (&at_few.0, few)]
            .map(|(holdings, count)| (cost(holdings) - cost(&one)) / (count - 1) as f64)
    };
    let kilobytes = each(Holdings::megabytes).map(|megabytes| megabytes * 1e3);
    let mut rows = vec![
        Row::new(("live-memory-each", RUNTIME), "kB", kilobytes, FLAT),
        Row::new(
            ("live-descriptors-each", RUNTIME),
            "",
            each(Holdings::descriptors),
            FLAT,
        ),
        Row::new(("live-exec", RUNTIME), "ms", [at_many.1, at_few.1], FLAT),
    ];

    stream_while_all_answer(&rig, &sessions, many / 5)?;
    rows.push(Row::at_most(
        ("live-errors", RUNTIME),
        "",
        errors(&rig, many) as f64,
        0.0,
    ));

    sessions.extend(in_parallel(SPARE, start));
    let baseline = || {
        pause();
        sessions[0].time_docker_exec()
    };
    let medians = side_by_side(5, || time_refusal(&rig, &group), baseline)?;
    rows.push(Row::new(
        ("live-refusal", RUNTIME),
        "ms",
        medians,
        Target::MaxRatio(0.5),
    ));
    Ok(rows)
}

/// The median milliseconds of `exec`, over the first few sessions.
fn exec_latency(sessions: &[Session]) -> Result<f64> {
    let turns = sessions.iter().take(FEW).cycle().take(50);
    Ok(median(
        turns.map(Session::time_exec).collect::<Result<_>>()?,
    ))
}

/// Some sessions stream from the model, all at once, and meanwhile every session runs a command.
fn stream_while_all_answer(rig: &Rig, sessions: &[Session], count: usize) -> Result<()> {
    let (streams, call) = (&rig.upstream.streams, &call_from_inside(true));
    let replies = std::thread::scope(|scope| {
        let stream =
            |session| scope.spawn(move || Session::exec(session, &["sh", "-c", call]).ok());
        let streaming: Vec<_> = sessions[..count].iter().map(stream).collect();
        let meanwhile = scope.spawn(|| {
            eventually("every stream is open", || {
                (streams.opened.load(Ordering::Relaxed) == count).then_some(())
            });
            let began = Instant::now();
            for session in sessions {
                let said = session.exec(&["sh", "-c", "echo $BULKHEAD_SESSION"]).ok();
                assert_eq!(said, session.id);
            }
            std::thread::sleep(STREAM_FOR.saturating_sub(began.elapsed()));
        });
        let answered = meanwhile.join().is_ok();
        streams.finish.store(true, Ordering::Relaxed);
        let replies: Vec<_> = streaming
            .into_iter()
            .filter_map(|it| it.join().ok())
            .collect();
        ensure!(answered, "a session did not answer");
        Ok(replies)
    })?;

    let whole = replies
        .iter()
        .filter(|reply| reply.ends_with(r#""message_stop"}"#))
        .count();
    ensure!(
        whole == count,
        "{whole} streams of {count} came to their end"
    );
    let received: usize = replies
        .iter()
        .map(|reply| reply.matches("text_delta").count())
        .sum();
    let sent = streams.deltas.load(Ordering::Relaxed);
    ensure!(received == sent, "{received} events of {sent} arrived");
    eprintln!(
        "  {} sessions answered while {count} streamed {sent} events",
        sessions.len()
    );
    Ok(())
}

/// What went wrong that no command showed: lost sessions, restarts, and errors in the logs.
fn errors(rig: &Rig, sessions: usize) -> usize {
    let running = rig.json(&["session", "list", "--running"]);
    let mut errors = sessions.abs_diff(running.as_array().map_or(0, Vec::len));
    for service in SERVICES {
        let container = rig.container(service);
        errors += usize::from(inspect(&container)["RestartCount"] != 0);
        let logs = docker(&["logs", &container]).run();
        let logs = logs.text() + &logs.stderr;
        for line in logs
            .lines()
            .filter(|line| line.contains(r#""level":"ERROR""#))
        {
            eprintln!("  {service}: {line}");
            errors += 1;
        }
    }
    errors
}

fn time_refusal(rig: &Rig, group: &str) -> Result<f64> {
    pause();
    let (millis, output) =
        timed_however_it_ends(rig.cli(&["run", "--group", group, "--", "true"]))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let clear = output.status.code() == Some(125) && said.contains("BULKHEAD_MAX_SESSIONS");
    ensure!(
        clear,
        "past capacity, `run` ended with {}: {said}",
        output.status
    );
    Ok(millis)
}
