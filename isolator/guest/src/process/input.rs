//! Carries stdin, signals and resizes to a command.
//!
//! They arrive in one stream, so a signal can be reached only by taking the stdin before it.
//! Up to a limit that stdin is queued. Past it the sender waits, for as long as the command keeps
//! reading. If it has stopped, the rest of stdin is dropped; and should the command then read
//! as far as the gap, it is killed rather than left to take part of its input for the whole.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bulkhead_proto::gateway::v1::process_input::Event;
use bulkhead_proto::gateway::v1::{ProcessInput, process_output};
use bytes::{Buf, Bytes};
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;

use super::children::Child;
use super::terminal::Terminal;
use crate::endpoint::Endpoint;

const READ_AHEAD_BYTES: usize = 4 << 20;
/// What a queued frame costs beyond its bytes.
const FRAME_OVERHEAD_BYTES: usize = 64;
/// How long a command may read nothing while its sender waits.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(300);

pub enum Stdin {
    Pipe(Endpoint),
    Terminal(Arc<Terminal>),
}

/// The default discards everything, for a command that never started.
#[derive(Clone, Default)]
pub struct Input(Option<Arc<Target>>);

struct Target {
    child: Child,
    terminal: Option<Arc<Terminal>>,
    queue: mpsc::UnboundedSender<Write>,
    room: Arc<Semaphore>,
    /// Set by each write to the command.
    progress: Arc<AtomicBool>,
    stall_timeout: Duration,
}

enum Write {
    Data(Bytes, OwnedSemaphorePermit),
    End(OwnedSemaphorePermit),
    Gap,
}

impl Input {
    pub(super) fn new(
        stdin: Stdin,
        child: Child,
        output: mpsc::WeakSender<process_output::Event>,
        stall_timeout: Duration,
    ) -> Self {
        let (queue, writes) = mpsc::unbounded_channel();
        let progress = Arc::<AtomicBool>::default();
        let target = Target {
            child: child.clone(),
            terminal: match &stdin {
                Stdin::Pipe(_) => None,
                Stdin::Terminal(terminal) => Some(Arc::clone(terminal)),
            },
            queue,
            room: Arc::new(Semaphore::new(READ_AHEAD_BYTES)),
            progress: Arc::clone(&progress),
            stall_timeout,
        };
        let writer = Writer {
            stdin,
            child: child.clone(),
            output,
            progress,
        };
        // Once this task ends, stdin is closed and further writes are discarded.
        tokio::spawn(async move {
            tokio::select! {
                _ = writer.run(writes) => {}
                _ = child.exit() => {}
            }
        });
        Self(Some(Arc::new(target)))
    }

    pub async fn send(&self, input: ProcessInput) {
        let (Some(target), Some(event)) = (&self.0, input.event) else {
            return;
        };
        match event {
            Event::Stdin(bytes) => {
                target
                    .enqueue(bytes.len(), |room| Write::Data(bytes, room))
                    .await
            }
            Event::CloseStdin(true) => target.enqueue(0, Write::End).await,
            Event::CloseStdin(false) => {}
            Event::Signal(signal) => target.child.signal_group(signal.cast_signed()),
            Event::Resize(size) => {
                if let Some(terminal) = &target.terminal {
                    terminal.resize(size).await;
                }
            }
        }
    }
}

impl Target {
    async fn enqueue(&self, length: usize, write: impl FnOnce(OwnedSemaphorePermit) -> Write) {
        let cost = READ_AHEAD_BYTES.min(length + FRAME_OVERHEAD_BYTES) as u32;
        let mut room = pin!(Arc::clone(&self.room).acquire_many_owned(cost));
        let write = loop {
            self.progress.store(false, Ordering::Relaxed);
            match timeout(self.stall_timeout, &mut room).await {
                Ok(Ok(room)) => break write(room),
                Ok(Err(_after_a_gap)) => return,
                Err(_) if self.progress.load(Ordering::Relaxed) => {}
                Err(_) => {
                    self.room.close();
                    break Write::Gap;
                }
            }
        };
        let _ = self.queue.send(write);
    }
}

struct Writer {
    stdin: Stdin,
    child: Child,
    output: mpsc::WeakSender<process_output::Event>,
    progress: Arc<AtomicBool>,
}

impl Writer {
    async fn run(mut self, mut writes: mpsc::UnboundedReceiver<Write>) -> io::Result<()> {
        let mut mid_line = false;
        while let Some(write) = writes.recv().await {
            match (&mut self.stdin, write) {
                (Stdin::Pipe(pipe), Write::Data(mut bytes, _room)) => {
                    while !bytes.is_empty() {
                        bytes.advance(pipe.write(&bytes).await?);
                        self.progress.store(true, Ordering::Relaxed);
                    }
                }
                (Stdin::Pipe(_), Write::End(_room)) => break,
                (Stdin::Terminal(terminal), Write::Data(bytes, _room)) => {
                    mid_line = bytes
                        .last()
                        .map_or(mid_line, |last| !b"\r\n".contains(last));
                    terminal.type_keys(&bytes).await?;
                    self.progress.store(true, Ordering::Relaxed);
                }
                (Stdin::Terminal(terminal), Write::End(_room)) => {
                    terminal.type_end(mid_line).await?
                }
                (_, Write::Gap) => self.kill_at_gap().await,
            }
        }
        Ok(())
    }

    async fn kill_at_gap(&self) {
        if let Some(output) = self.output.upgrade() {
            let problem = "killed, as stdin went unread for too long and part of it was dropped; \
                copy the input in with `bulkhead cp`";
            let terminal = matches!(self.stdin, Stdin::Terminal(_));
            let _ = output.send(super::complaint(terminal, problem)).await;
        }
        self.child.signal_group(libc::SIGKILL);
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use process_output::Event::{Exit, Stderr, Stdout};

    use super::*;
    use crate::process::{Client, Launcher};

    #[tokio::test]
    async fn a_stalled_stdin_lets_signals_through_and_never_passes_for_whole() {
        let mut launcher = Launcher::start().unwrap();
        launcher.stall_timeout = Duration::from_millis(10);
        let script = "trap 'wc -c; exit' USR1; echo ready; while :; do sleep 0.02; done 2>&-";
        let argv = ["sh", "-c", script].map(String::from);
        let environment = std::env::vars_os().collect();
        let launched = launcher.on_pipes(&argv, &environment, "/".as_ref());
        let Client { input, mut output } = launched.unwrap();
        while !matches!(output.next().await.unwrap(), Stdout(_)) {}

        let flood = std::iter::repeat_n(Event::Stdin(vec![0; 1 << 20].into()), 12);
        for event in flood.chain([Event::CloseStdin(true), Event::Signal(libc::SIGUSR1 as u32)]) {
            let sent = input.send(ProcessInput { event: Some(event) });
            timeout(Duration::from_secs(60), sent).await.unwrap();
        }
        let events: Vec<_> = output.collect().await;
        let [.., Stderr(complaint), Exit(exit)] = &events[..] else {
            panic!("{events:?}");
        };
        assert!(complaint.starts_with(b"bulkhead: killed"));
        assert_eq!(exit.signal, 9);
    }
}
