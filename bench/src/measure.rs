//! Timing, with every result checked.

use std::process::{Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::Command;
use tokio::runtime::{Builder, Runtime};

/// So that a hang fails one topic and not the whole run.
const TIME_LIMIT: Duration = Duration::from_secs(240);
/// How many sessions are started or removed at once.
const WORKERS: usize = 4;

/// The medians of ours and of the baseline. They take turns, so that noise hits both alike, and
/// each goes first in half of the rounds. One round before them is not counted.
pub fn side_by_side(
    rounds: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut baseline: impl FnMut() -> Result<f64>,
) -> Result<[f64; 2]> {
    let sides: [&mut dyn FnMut() -> Result<f64>; 2] = [&mut ours, &mut baseline];
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=rounds {
        for side in [round % 2, 1 - round % 2] {
            let sample = sides[side]().context(["ours", "the baseline"][side])?;
            samples[side].extend((round > 0).then_some(sample));
        }
    }
    Ok(samples.map(median))
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

pub fn millis_since(began: Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1e3
}

/// Lets whatever the last sample left running in the background end before the next begins.
pub fn pause() {
    std::thread::sleep(Duration::from_millis(50));
}

/// A whole process, which must succeed: its milliseconds, and its stdout.
pub fn timed(command: Command) -> Result<(f64, String)> {
    let name = format!("{:?}", command.as_std());
    let (millis, output) = timed_however_it_ends(command)?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{name}: {}\n{stderr}",
        output.status
    );
    Ok((millis, String::from_utf8(output.stdout)?))
}

pub fn timed_however_it_ends(mut command: Command) -> Result<(f64, Output)> {
    command.stdin(Stdio::null()).kill_on_drop(true);
    block_on(async {
        let began = Instant::now();
        let output = command.output().await?;
        Ok((millis_since(began), output))
    })
}

pub fn program(name: &str, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Command {
    let mut command = Command::new(name);
    command.args(arguments);
    command
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_all().build();
        runtime.expect("a runtime can be made")
    });
    let limited = async { tokio::time::timeout(TIME_LIMIT, work).await };
    RUNTIME.block_on(limited).context("it took too long")?
}

pub type Connection = SendRequest<Full<Bytes>>;

/// HTTP/1.1 over any stream, kept alive.
pub async fn http_over(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Connection> {
    let (connection, driver) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(driver);
    Ok(connection)
}

/// Does the job for each number below `count`, a few at once. The results are in no order.
pub fn in_parallel<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| *number < count);
    std::thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                while let Some(result) = take().map(&job) {
                    results
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner)
                        .push(result);
                }
            });
        }
    });
    results.into_inner().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_round_is_not_counted() {
        let mut ours = [900.0, 4.0, 1.0].into_iter();
        let medians = side_by_side(2, || Ok(ours.next().unwrap()), || Ok(7.0));
        assert_eq!(medians.unwrap(), [2.5, 7.0]);
    }

    #[test]
    fn a_fast_failure_is_no_sample() {
        let run = |script| timed(program("sh", &["-c", script])).map(|(millis, _)| millis);
        let error = side_by_side(1, || run("echo refused >&2; exit 3"), || run("true"));
        assert!(format!("{:#}", error.unwrap_err()).contains("\nrefused"));
    }
}
