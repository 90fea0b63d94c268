//! What is sent to a command: stdin, with back pressure, and events that overtake it.

use std::thread;

use anyhow::{Context, Result};
use bulkhead_proto::gateway::v1::ProcessInput;
use bulkhead_proto::gateway::v1::process_input::Event;
use futures::stream::{self, BoxStream, PollNext};
use futures::{StreamExt, future};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};

use super::Ending;
use crate::signals::{self, Interrupted};
use crate::terminal::read_stdin;

const FRAME_BYTES: usize = 64 * 1024;
const QUEUED_FRAMES: usize = 4;

/// Ctrl-], then `d`.
const DETACH_KEYS: [u8; 2] = [0x1d, b'd'];

pub type Frames = BoxStream<'static, ProcessInput>;

pub struct Inputs {
    urgent: mpsc::UnboundedSender<Event>,
    stdin: mpsc::Sender<Event>,
}

impl Inputs {
    pub fn new() -> (Self, Frames) {
        let (urgent, urgent_events) = mpsc::unbounded_channel();
        let (stdin, stdin_events) = mpsc::channel(QUEUED_FRAMES);
        let events = stream::select_with_strategy(
            UnboundedReceiverStream::new(urgent_events),
            ReceiverStream::new(stdin_events),
            |(): &mut ()| PollNext::Left,
        );
        // The gateway takes the end of this stream for the end of stdin, which a client that is
        // only leaving must not say.
        let frames = events.map(|event| ProcessInput { event: Some(event) });
        (
            Self { urgent, stdin },
            frames.chain(stream::pending()).boxed(),
        )
    }

    /// If the call has ended, its output says why.
    pub fn send(&self, event: Event) {
        let _ = self.urgent.send(event);
    }

    pub fn is_stuck(&self) -> bool {
        self.stdin.capacity() == 0
    }

    /// Returns only if the user leaves, or stdin fails. A thread does the reading, since a read
    /// cannot be cancelled and must not hold up our exit.
    pub async fn copy_stdin(&self, is_raw: bool, close_at_end: bool) -> Result<Ending> {
        let (frames, (finished, outcome)) = (self.stdin.clone(), oneshot::channel());
        thread::spawn(move || finished.send(pump(&frames, is_raw, close_at_end)));
        match outcome.await?? {
            Some(ending) => Ok(ending),
            None => future::pending().await,
        }
    }
}

fn pump(frames: &mpsc::Sender<Event>, is_raw: bool, close_at_end: bool) -> Result<Option<Ending>> {
    let (mut buffer, mut keys) = (vec![0; FRAME_BYTES], DetachKeys::default());
    loop {
        let (bytes, detach) = match read_stdin(&mut buffer) {
            Ok(0) | Err(_) if is_raw => return Err(Interrupted(signals::HANG_UP).into()),
            Ok(0) => break,
            Ok(length) if is_raw => keys.filter(&buffer[..length]),
            Ok(length) => (buffer[..length].to_vec(), false),
            // `nohup` leaves a stdin that is open only for writing.
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::BADF.raw_os_error()) => {
                break;
            }
            Err(error) => return Err(error).context("cannot read stdin"),
        };
        if !bytes.is_empty() && frames.blocking_send(Event::Stdin(bytes.into())).is_err() {
            return Ok(None);
        }
        if detach {
            return Ok(Some(Ending::Detached));
        }
    }
    if close_at_end {
        let _ = frames.blocking_send(Event::CloseStdin(true));
    }
    Ok(None)
}

/// Holds the first detach key back until the next key shows what it was for.
#[derive(Default)]
struct DetachKeys {
    holding: bool,
}

impl DetachKeys {
    /// The keys to pass on, and whether to detach. The first key twice sends it once.
    fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        let [first, second] = DETACH_KEYS;
        let mut passed = Vec::with_capacity(typed.len() + 1);
        for &key in typed {
            match std::mem::take(&mut self.holding) {
                true if key == second => return (passed, true),
                true if key != first => passed.extend([first, key]),
                false if key == first => self.holding = true,
                _ => passed.push(key),
            }
        }
        (passed, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_sequence_detaches_however_it_is_split() {
        let mut keys = DetachKeys::default();
        assert_eq!(keys.filter(b"d\x1dx"), (b"d\x1dx".to_vec(), false));
        assert_eq!(keys.filter(b"\x1d\x1dd"), (b"\x1dd".to_vec(), false));
        assert_eq!(keys.filter(b"a\x1d"), (b"a".to_vec(), false));
        assert_eq!(keys.filter(b"dz"), (Vec::new(), true));
    }
}
