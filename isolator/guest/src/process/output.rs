//! Carries a command's output, and then its exit status, at the pace of its reader.

use std::io::ErrorKind;
use std::time::Duration;

use bulkhead_proto::gateway::v1::process_output::Event;
use bytes::Bytes;
use futures::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::children::Child;
use super::{complaint, memory};
use crate::endpoint::Endpoint;

const CHUNK_BYTES: usize = 64 << 10;
/// The most that a pipe can hold, and so the most that an ended command can have left unread.
const DRAIN_BYTES: usize = 1 << 20;
/// How long a pipe may stay open after its command, for a child such as `tee` to finish.
const LINGER: Duration = Duration::from_millis(250);

pub struct Source {
    endpoint: Endpoint,
    event: fn(Bytes) -> Event,
    is_pipe: bool,
}

/// Closing the channel kills the command's process group, unless the command has ended.
pub async fn relay(child: Child, sources: Vec<Source>, events: mpsc::Sender<Event>) {
    let terminal = sources.iter().any(|source| !source.is_pipe);
    let kills_before = memory::kills();
    let relayed = async {
        join_all(
            sources
                .into_iter()
                .map(|source| source.relay(&child, &events)),
        )
        .await;
        let mut exit = child.exit().await;
        if exit.code != 0 && memory::kills() > kills_before {
            exit.out_of_memory = exit.code == 128 + libc::SIGKILL;
            let _ = events.send(complaint(terminal, memory::EXHAUSTED)).await;
        }
        let _ = events.send(Event::Exit(exit)).await;
    };
    tokio::select! {
        biased;
        () = events.closed() => child.signal_group(libc::SIGKILL),
        () = relayed => {}
    }
}

impl Source {
    pub fn pipe(endpoint: Endpoint, event: fn(Bytes) -> Event) -> Self {
        Self {
            endpoint,
            event,
            is_pipe: true,
        }
    }

    pub fn terminal(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            event: Event::Stdout,
            is_pipe: false,
        }
    }

    async fn relay(mut self, child: &Child, events: &mpsc::Sender<Event>) {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let read = tokio::select! {
                biased;
                _ = child.exit() => break,
                read = self.endpoint.read(&mut buffer) => read,
            };
            let Ok(length @ 1..) = read else { return };
            self.send(&buffer[..length], events).await;
        }

        // The end of the stream may never come: a background child can hold it open, and gVisor
        // reports none on a terminal. So take what is there, and stop.
        let deadline = Instant::now() + LINGER;
        let mut drained = 0;
        while drained < DRAIN_BYTES {
            let read = match self.endpoint.read_now(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && self.is_pipe => {
                    match timeout_at(deadline, self.endpoint.read(&mut buffer)).await {
                        Ok(read) => read,
                        Err(_elapsed) => break,
                    }
                }
                read => read,
            };
            let Ok(length @ 1..) = read else { return };
            self.send(&buffer[..length], events).await;
            drained += length;
        }
        if self.is_pipe {
            // A server left in the background would die of SIGPIPE at its next log line.
            tokio::spawn(
                async move { while let Ok(1..) = self.endpoint.read(&mut buffer).await {} },
            );
        }
    }

    async fn send(&self, bytes: &[u8], events: &mpsc::Sender<Event>) {
        let _ = events
            .send((self.event)(Bytes::copy_from_slice(bytes)))
            .await;
    }
}
