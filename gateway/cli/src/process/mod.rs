//! Joins our standard streams and signals to a command in a sandbox.

mod blocked;
mod input;

use std::io::{self, IsTerminal, stderr, stdin, stdout};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bulkhead_proto::gateway::v1::process_input::Event as Input;
use bulkhead_proto::gateway::v1::process_output::Event as Output;
use bulkhead_proto::gateway::v1::{ExitStatus, ProcessOutput};
use futures::{Stream, StreamExt, TryStreamExt, future};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};
use tonic::Status;

pub use self::blocked::Blocked;
use self::input::{Frames, Inputs};
use crate::signals::{self, Interrupted, Signals};
use crate::terminal::{self, Mode};

/// A signal travels behind the stdin that was sent before it. If that has not moved for this
/// long, the signal will never arrive.
const STUCK_SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);
/// This many interrupts in a row, each soon after the last, give up on the command.
const INSISTENT_INTERRUPTS: u32 = 3;

/// Undoes what a full-screen program may have left on: the alternate screen, mouse and focus
/// reports, bracketed paste, extended keys, a hidden cursor and colours.
const RESET_SCREEN: &[u8] =
    b"\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[<u\x1b[?25h\x1b[0m\r\n";

pub enum Ending {
    Exited(ExitStatus),
    /// The user pressed the detach keys.
    Detached,
    /// The user wants the command ended, and this signal did not do it.
    Abandoned(u8),
}

#[derive(Clone, Copy)]
pub struct Streams {
    /// Whether the user agreed to a terminal. The sandbox alone cannot make ours raw.
    pub terminal: bool,
    /// Whether the end of our stdin is the end of the command's.
    pub close_stdin: bool,
}

pub struct Relay<'a> {
    signals: &'a mut Signals,
    blocked: Blocked,
    started: bool,
}

impl<'a> Relay<'a> {
    pub fn new(signals: &'a mut Signals, blocked: Blocked) -> Self {
        Self {
            signals,
            blocked,
            started: false,
        }
    }

    pub fn has_started(&self) -> bool {
        self.started
    }

    /// `call` opens the RPC that carries the frames.
    pub async fn run<S>(
        &mut self,
        streams: Streams,
        call: impl FnOnce(Frames) -> S,
    ) -> Result<Ending>
    where
        S: Stream<Item = Result<Option<ProcessOutput>, Status>>,
    {
        let (inputs, frames) = Inputs::new();
        let events = call(frames).try_filter_map(|frame| future::ok(frame.and_then(|f| f.event)));
        let mut events = pin!(events.peekable());
        let first = async { Ok(events.as_mut().peek().await.cloned().transpose()?) };
        let first = self.signals.or_interrupt(first).await?;
        self.started = first.is_some();

        let has_terminal = matches!(first, Some(Output::Started(started)) if started.terminal);
        let is_raw = streams.terminal && has_terminal && stdin().is_terminal();
        self.signals
            .also(signals::USER_1, SignalKind::user_defined1())?;
        self.signals
            .also(signals::USER_2, SignalKind::user_defined2())?;
        if is_raw {
            self.signals.also(signals::HANG_UP, SignalKind::hangup())?;
        }
        let raw = is_raw.then(Mode::raw).transpose()?;
        let ending = tokio::select! {
            ending = copy_output(events, &inputs) => ending,
            ending = forward_signals(self.signals, &inputs, is_raw) => ending,
            Err(error) = forward_resizes(&inputs), if streams.terminal && has_terminal => Err(error),
            ending = inputs.copy_stdin(is_raw, streams.close_stdin) => ending,
            never = self.blocked.follow(!is_raw) => match never {},
        };
        if is_raw && !matches!(ending, Ok(Ending::Exited(_))) && stdout().is_terminal() {
            let _ = terminal::write_all(stdout(), RESET_SCREEN);
        }
        drop(raw);
        self.blocked.finish().await;
        ending
    }
}

async fn copy_output(
    events: impl Stream<Item = Result<Output, Status>>,
    inputs: &Inputs,
) -> Result<Ending> {
    let mut events = pin!(events);
    let mut pipe_broke = false;
    while let Some(event) = events.try_next().await? {
        let written = match event {
            Output::Started(_) => continue,
            Output::Exit(status) => return Ok(Ending::Exited(status)),
            Output::Stdout(bytes) => spawn_blocking(move || terminal::write_all(stdout(), &bytes)),
            Output::Stderr(bytes) => spawn_blocking(move || terminal::write_all(stderr(), &bytes)),
        };
        match written.await? {
            // The command learns of it as it would in a shell's pipeline.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                if std::mem::replace(&mut pipe_broke, true) {
                    return Ok(Ending::Abandoned(signals::PIPE));
                }
                inputs.send(Input::Signal(signals::PIPE.into()));
            }
            // Our terminal has gone. That ends us, and not the command.
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()) => {
                return Err(Interrupted(signals::HANG_UP).into());
            }
            written => written.context("cannot write the command's output")?,
        }
    }
    bail!("the command's output ended with no exit status; see `bulkhead session list`")
}

/// On a raw terminal Ctrl-C is a key, so a signal is meant for us, and we leave.
async fn forward_signals(signals: &mut Signals, inputs: &Inputs, is_raw: bool) -> Result<Ending> {
    let mut recent: Option<(u8, Instant)> = None;
    let mut interrupts = 0;
    loop {
        let deadline = recent.map_or_else(Instant::now, |(_, deadline)| deadline);
        let number = tokio::select! {
            number = signals.next() => number,
            () = sleep_until(deadline), if recent.is_some() => {
                match recent.take() {
                    Some((number, _)) if inputs.is_stuck() => return Ok(Ending::Abandoned(number)),
                    _ => interrupts = 0,
                }
                continue;
            }
        };
        let asks_to_end = !matches!(number, signals::USER_1 | signals::USER_2);
        if asks_to_end && is_raw {
            return Err(Interrupted(number).into());
        }
        if asks_to_end {
            interrupts += 1;
            recent = Some((number, Instant::now() + STUCK_SIGNAL_TIMEOUT));
        }
        if interrupts == INSISTENT_INTERRUPTS {
            return Ok(Ending::Abandoned(number));
        }
        inputs.send(Input::Signal(number.into()));
    }
}

/// The first size is sent too: it may have changed since the command was made.
async fn forward_resizes(inputs: &Inputs) -> Result<()> {
    let mut resizes = signal(SignalKind::window_change())?;
    loop {
        inputs.send(Input::Resize(terminal::size()));
        resizes.recv().await;
    }
}
