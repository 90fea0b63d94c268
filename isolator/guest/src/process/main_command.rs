//! The session's main command, which outlives its clients.
//!
//! The client that has been attached longest sets the pace and misses nothing. Any other skips
//! what has left the recent output before it could be sent. With no client, nothing waits.

use std::collections::{BTreeMap, VecDeque};

use bulkhead_proto::gateway::v1::ExitStatus;
use bulkhead_proto::gateway::v1::process_output::{Event, Started};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::{Mutex, watch};
use tokio::task::yield_now;

use super::{Client, Input};
use crate::error::Error;

const RECENT_BYTES: usize = 256 << 10;
/// What a kept chunk costs beyond its bytes.
const CHUNK_OVERHEAD_BYTES: usize = 64;

#[derive(Default)]
pub struct MainCommand {
    log: watch::Sender<Log>,
    starting: Mutex<()>,
}

#[derive(Default)]
struct Log {
    started: Option<(Started, Input)>,
    recent: VecDeque<Event>,
    recent_bytes: usize,
    /// How many chunks have left `recent`.
    forgotten: usize,
    exit: Option<ExitStatus>,
    /// The next chunk for each client, by order of arrival.
    cursors: BTreeMap<u64, usize>,
}

/// A client's place in the log, given up when its call ends.
struct Cursor {
    log: watch::Sender<Log>,
    id: u64,
}

impl MainCommand {
    /// Awaits `launch` only if there has been no main command.
    pub async fn start(
        &self,
        launch: impl Future<Output = Result<Client, Error>>,
    ) -> Result<Client, Error> {
        let _alone = self.starting.lock().await;
        if self.log.borrow().started.is_some() {
            return Err(Error::MainExists);
        }
        let Client { input, mut output } = launch.await?;
        let Some(Event::Started(started)) = output.next().await else {
            unreachable!("a command's output begins with `Started`");
        };
        self.log
            .send_modify(|log| log.started = Some((started, input)));
        let first = self.join(None);
        tokio::spawn(record(output, self.log.clone()));
        first
    }

    /// An empty chunk of stdout marks where the recent output ends and the new begins.
    pub fn attach(&self) -> Result<Client, Error> {
        let end = self.log.borrow().end();
        self.join(Some(end))
    }

    fn join(&self, mut mark: Option<usize>) -> Result<Client, Error> {
        let (started, input) = self.log.borrow().started.clone().ok_or(Error::NoMain)?;
        let cursor = Cursor::new(self.log.clone());
        let output = async_stream::stream! {
            yield Event::Started(started);
            loop {
                if mark.take_if(|mark| cursor.position() >= *mark).is_some() {
                    yield Event::Stdout(Default::default());
                }
                let event = cursor.next().await;
                if !matches!(event, Event::Exit(_)) {
                    yield event;
                    continue;
                }
                // The sandbox is stopped once the cursor is gone. Pausing flushes the encoder,
                // which is polled again only when flow control has let those bytes through.
                yield_now().await;
                yield event;
                yield_now().await;
                break;
            }
        };
        Ok(Client {
            input,
            output: output.boxed(),
        })
    }

    /// Returns when the command has ended and every client has been sent its exit status.
    pub async fn wait(&self) -> Option<ExitStatus> {
        until(&self.log, |log| {
            log.exit.is_some() && log.cursors.is_empty()
        })
        .await;
        self.log.borrow().exit
    }
}

async fn record(mut output: BoxStream<'static, Event>, log: watch::Sender<Log>) {
    while let Some(event) = output.next().await {
        until(&log, |log| {
            log.cursors
                .values()
                .next()
                .is_none_or(|&next| next == log.end())
        })
        .await;
        log.send_modify(|log| log.push(event));
    }
}

async fn until(log: &watch::Sender<Log>, condition: impl FnMut(&Log) -> bool) {
    let _ = log.subscribe().wait_for(condition).await;
}

impl Log {
    fn end(&self) -> usize {
        self.forgotten + self.recent.len()
    }

    fn push(&mut self, event: Event) {
        if let Event::Exit(status) = event {
            self.exit = Some(status);
            return;
        }
        self.recent_bytes += cost(&event);
        self.recent.push_back(event);
        while self.recent_bytes > RECENT_BYTES
            && let Some(oldest) = self.recent.pop_front()
        {
            self.recent_bytes -= cost(&oldest);
            self.forgotten += 1;
        }
    }
}

fn cost(event: &Event) -> usize {
    match event {
        Event::Stdout(bytes) | Event::Stderr(bytes) => bytes.len() + CHUNK_OVERHEAD_BYTES,
        Event::Started(_) | Event::Exit(_) => CHUNK_OVERHEAD_BYTES,
    }
}

impl Cursor {
    fn new(log: watch::Sender<Log>) -> Self {
        let id = log.borrow().cursors.keys().last().map_or(0, |id| id + 1);
        log.send_modify(|log| {
            log.cursors.insert(id, log.forgotten);
        });
        Self { log, id }
    }

    fn position(&self) -> usize {
        self.log.borrow().cursors[&self.id]
    }

    async fn next(&self) -> Event {
        until(&self.log, |log| {
            log.cursors[&self.id] < log.end() || log.exit.is_some()
        })
        .await;
        let log = self.log.borrow();
        let position = log.cursors[&self.id].max(log.forgotten);
        let Some(event) = log.recent.get(position - log.forgotten).cloned() else {
            return Event::Exit(log.exit.expect("the wait ends on a chunk or the exit"));
        };
        drop(log);
        self.log.send_modify(|log| {
            log.cursors.insert(self.id, position + 1);
        });
        event
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.log.send_modify(|log| {
            log.cursors.remove(&self.id);
        });
    }
}
