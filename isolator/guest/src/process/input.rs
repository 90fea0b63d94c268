//! Carries stdin, signals and resizes to a command.

use std::io;
use std::sync::Arc;

use bulkhead_proto::gateway::v1::ProcessInput;
use bulkhead_proto::gateway::v1::process_input::Event;
use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::children::Child;
use super::terminal::Terminal;
use crate::endpoint::Endpoint;

/// Signals and resizes overtake this much stdin that the command has not read. Beyond it the
/// sender waits, and can still end the call or signal through another.
const READ_AHEAD_BYTES: usize = 4 << 20;
/// What a queued frame costs beyond its bytes.
const FRAME_OVERHEAD_BYTES: usize = 64;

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
    queue: mpsc::UnboundedSender<(Write, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

enum Write {
    Data(Bytes),
    End,
}

impl Input {
    pub(super) fn new(stdin: Stdin, child: Child) -> Self {
        let (queue, writes) = mpsc::unbounded_channel();
        let target = Target {
            child: child.clone(),
            terminal: match &stdin {
                Stdin::Pipe(_) => None,
                Stdin::Terminal(terminal) => Some(Arc::clone(terminal)),
            },
            queue,
            room: Arc::new(Semaphore::new(READ_AHEAD_BYTES)),
        };
        // Once this task ends, stdin is closed and further writes are discarded.
        tokio::spawn(async move {
            tokio::select! {
                _ = write_in_order(stdin, writes) => {}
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
            Event::Stdin(bytes) => target.enqueue(bytes.len(), Write::Data(bytes)).await,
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
    async fn enqueue(&self, length: usize, write: Write) {
        let cost = READ_AHEAD_BYTES.min(length + FRAME_OVERHEAD_BYTES) as u32;
        if let Ok(room) = Arc::clone(&self.room).acquire_many_owned(cost).await {
            let _ = self.queue.send((write, room));
        }
    }
}

async fn write_in_order(
    mut stdin: Stdin,
    mut writes: mpsc::UnboundedReceiver<(Write, OwnedSemaphorePermit)>,
) -> io::Result<()> {
    let mut mid_line = false;
    while let Some((write, _room)) = writes.recv().await {
        match (&mut stdin, write) {
            (Stdin::Pipe(pipe), Write::Data(bytes)) => pipe.write_all(&bytes).await?,
            (Stdin::Pipe(_), Write::End) => break,
            (Stdin::Terminal(terminal), Write::Data(bytes)) => {
                mid_line = bytes
                    .last()
                    .map_or(mid_line, |last| !b"\r\n".contains(last));
                terminal.type_keys(&bytes).await?;
            }
            (Stdin::Terminal(terminal), Write::End) => terminal.type_end(mid_line).await?,
        }
    }
    Ok(())
}
