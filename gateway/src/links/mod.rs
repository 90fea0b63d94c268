//! One task for each enforcer, which keeps it in step with the record and stores its events.

mod events;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bulkhead_mesh::Service;
use bulkhead_proto::enforcer::v1::{DrainOutboxRequest, DrainOutboxResponse};
use futures::future::join_all;
use sqlx::SqliteExecutor;

use crate::changes::Changes;
use crate::error::{Error, Result};
use crate::peers::{Peer, Peers};
use crate::sessions::Sessions;
use crate::store::Store;
use crate::tasks::Tasks;

/// An enforcer answers a long poll within a minute.
const POLL_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a read waits for events that the enforcers still hold.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Lets a busy enforcer's events gather, so that they are stored many to a transaction.
const POLL_PAUSE: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

pub struct Links {
    store: Store,
    peers: Arc<Peers>,
    tasks: Tasks,
    changes: Arc<Changes>,
    sessions: Arc<Sessions>,
    /// Whether each of [`Peers::all`] has every decision.
    in_step: [AtomicBool; 3],
}

impl Links {
    pub fn start(
        store: &Store,
        peers: &Arc<Peers>,
        tasks: &Tasks,
        changes: &Arc<Changes>,
        sessions: &Arc<Sessions>,
    ) -> Arc<Self> {
        let links = Arc::new(Self {
            store: store.clone(),
            peers: peers.clone(),
            tasks: tasks.clone(),
            changes: changes.clone(),
            sessions: sessions.clone(),
            in_step: Default::default(),
        });
        for index in 0..links.in_step.len() {
            tasks.background(links.clone().keep(index));
        }
        links
    }

    /// Stores what the enforcers have recorded so far, as far as it can in a moment.
    pub async fn flush(self: &Arc<Self>) {
        let flush = |index: usize| {
            let links = self.clone();
            self.tasks.finish(async move {
                let (peer, began) = (links.peers.all()[index], tokio::time::Instant::now());
                loop {
                    let reply = links.fetch(peer, false).await?;
                    links.store_events(peer.service, reply.events).await?;
                    if !reply.more || began.elapsed() > FLUSH_TIMEOUT {
                        return Ok(());
                    }
                }
            })
        };
        let flushes = join_all((0..self.in_step.len()).map(flush));
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flushes).await;
    }

    /// Whether each enforcer answers, and has every decision.
    pub async fn health(&self) -> Vec<(Service, Result<()>)> {
        let check = async |(peer, in_step): (&Peer, &AtomicBool)| {
            let service = peer.service;
            let health = self.fetch(peer, false).await.and_then(|reply| {
                if reply.caught_up && in_step.load(Ordering::Relaxed) {
                    return Ok(());
                }
                Err(Error::Unavailable(format!(
                    "the {service} is catching up with the gateway; if this lasts, see both their logs"
                )))
            });
            (service, health)
        };
        let checks: Vec<_> = self
            .peers
            .all()
            .into_iter()
            .zip(&self.in_step)
            .map(check)
            .collect();
        join_all(checks).await
    }

    async fn keep(self: Arc<Self>, index: usize) {
        let (peer, in_step) = (self.peers.all()[index], &self.in_step[index]);
        let mut retry = FIRST_RETRY;
        loop {
            let Err(error) = self.step(peer, in_step).await else {
                retry = FIRST_RETRY;
                continue;
            };
            in_step.store(false, Ordering::Relaxed);
            if retry == FIRST_RETRY {
                tracing::warn!(service = peer.service.name(), ?error, "lost touch: {error}");
            }
            tokio::time::sleep(retry).await;
            retry = (retry * 2).min(LONGEST_RETRY);
        }
    }

    async fn step(&self, peer: &Peer, in_step: &AtomicBool) -> Result<()> {
        let was_in_step = in_step.load(Ordering::Relaxed);
        let reply = tokio::select! {
            reply = self.fetch(peer, was_in_step) => reply?,
            () = peer.stale.notified() => {
                in_step.store(false, Ordering::Relaxed);
                return Ok(());
            }
        };
        // Before the events, so that a gateway with a full disk still delivers its revocations.
        if !was_in_step || !reply.caught_up {
            self.changes.resend(Some(peer)).await?;
            in_step.store(true, Ordering::Relaxed);
            self.sessions.reconcile_soon();
            tracing::info!(service = peer.service.name(), "in step");
        }
        self.store_events(peer.service, reply.events).await?;
        if !reply.more {
            tokio::time::sleep(POLL_PAUSE).await;
        }
        Ok(())
    }

    async fn fetch(&self, peer: &Peer, wait: bool) -> Result<DrainOutboxResponse> {
        let stored_sequence = cursor(self.store.readers(), peer.service).await?;
        let request = DrainOutboxRequest {
            stored_sequence,
            wait,
        };
        let timeout = if wait { POLL_TIMEOUT } else { FLUSH_TIMEOUT };
        peer.reply(timeout, peer.enforcer().drain_outbox(request))
            .await
    }
}

/// The last event stored from a service.
async fn cursor(sql: impl SqliteExecutor<'_>, service: Service) -> Result<u64> {
    let cursor = sqlx::query_scalar("SELECT sequence FROM outbox_cursors WHERE service = ?");
    Ok(cursor
        .bind(service.name())
        .fetch_optional(sql)
        .await?
        .unwrap_or(0))
}
