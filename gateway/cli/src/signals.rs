//! Catches the signals that would end us, so that there is time to tidy up.

use std::future::poll_fn;
use std::task::Poll;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Linux's numbers, which are what a sandbox takes.
pub const HANG_UP: u8 = 1;
pub const INTERRUPT: u8 = 2;
pub const QUIT: u8 = 3;
pub const USER_1: u8 = 10;
pub const PIPE: u8 = 13;
pub const USER_2: u8 = 12;
pub const TERMINATE: u8 = 15;

/// A signal ended the work.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub struct Interrupted(pub u8);

impl Interrupted {
    pub fn exit_status(self) -> u8 {
        128 + self.0
    }
}

/// Once a signal is caught it stays caught, so its holder must keep listening until the end.
pub struct Signals(Vec<(u8, Signal)>);

impl Signals {
    /// SIGHUP is left alone, so that `nohup` works.
    pub fn catch() -> Result<Self> {
        let mut signals = Self(Vec::new());
        signals.also(INTERRUPT, SignalKind::interrupt())?;
        signals.also(QUIT, SignalKind::quit())?;
        signals.also(TERMINATE, SignalKind::terminate())?;
        Ok(signals)
    }

    pub fn also(&mut self, number: u8, kind: SignalKind) -> Result<()> {
        self.0.push((number, signal(kind)?));
        Ok(())
    }

    pub async fn next(&mut self) -> u8 {
        poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let caught = signals.find_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Does the work, or drops it at the first signal.
    pub async fn or_interrupt<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            number = self.next() => Err(Interrupted(number).into()),
            outcome = work => outcome,
        }
    }
}

/// For work that changes the terminal's mode: dropping it puts the mode back.
pub async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    Signals::catch()?.or_interrupt(work).await
}
