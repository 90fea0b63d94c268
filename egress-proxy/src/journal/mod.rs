//! Where a request is recorded: its audit event, and what it adds to the usage record.
//!
//! A write to SQLite would cost more than all the rest of a request. So an entry is appended to a
//! file, in one call to the kernel, and from then on survives a killed process. Moments later many
//! are *folded* into the database at once. Entries are numbered, and the transaction that takes
//! them also stores the last one's number, so each counts exactly once.
//!
//! Two files take turns: one is appended to while the other is folded and emptied.

mod segment;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use bulkhead_enforcer::{Event, Outbox, OutboxError};
use bulkhead_mesh::Database;
use sqlx::SqliteExecutor;
use tokio::sync::Notify;

use self::segment::{Entry, Segment};
use crate::{lock, usage};

/// The names give the format's version.
const FILES: [&str; 2] = ["journal-v1-a", "journal-v1-b"];
/// How long an entry waits for others to share its transaction.
const LINGER: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);
/// Past this many bytes that are not yet folded, requests wait.
const MAX_BACKLOG_BYTES: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("the egress proxy's journal cannot be written ({0}); check the free disk space")]
    File(#[from] io::Error),
    #[error("the egress proxy's database cannot be written; check the free disk space")]
    Database(#[from] sqlx::Error),
    #[error(transparent)]
    Outbox(#[from] OutboxError),
}

type Result<T> = std::result::Result<T, JournalError>;

#[derive(Clone)]
pub struct Journal(Arc<Shared>);

struct Shared {
    database: Database,
    outbox: Outbox,
    open: Mutex<Open>,
    /// Held throughout a fold. Empty between folds, unless the last one failed.
    sealed: tokio::sync::Mutex<Segment>,
    is_stuck: AtomicBool,
    /// Told of each segment's first entry.
    begun: Notify,
}

struct Open {
    segment: Segment,
    last_number: u64,
}

impl Journal {
    /// Folds whatever the last run left.
    pub async fn open(dir: &Path, database: &Database, outbox: &Outbox) -> anyhow::Result<Self> {
        let open = async {
            let mut segments = [
                Segment::open(&dir.join(FILES[0]))?,
                Segment::open(&dir.join(FILES[1]))?,
            ];
            let left = unfolded(&segments, last_folded(database.readers()).await?);
            store(database, outbox, &left).await?;
            segments.iter_mut().try_for_each(Segment::reset)?;
            Result::Ok((segments, last_folded(database.readers()).await?))
        };
        let ([segment, sealed], last_number) = open.await.context("cannot replay the journal")?;
        Ok(Self(Arc::new(Shared {
            database: database.clone(),
            outbox: outbox.clone(),
            open: Mutex::new(Open {
                segment,
                last_number,
            }),
            sealed: sealed.into(),
            is_stuck: AtomicBool::new(false),
            begun: Notify::new(),
        })))
    }

    /// Fails unless entries are getting through to the outbox. No request may be allowed then.
    pub async fn ready(&self) -> Result<()> {
        let is_behind = lock(&self.0.open).segment.bytes() > MAX_BACKLOG_BYTES;
        if is_behind || self.0.is_stuck.load(Ordering::Relaxed) {
            self.fold().await?;
        }
        Ok(self.0.outbox.check_room()?)
    }

    /// Records both or neither. If this fails, refuse what they tell of.
    pub fn append(&self, event: Option<Event>, usage: Option<usage::Change>) -> Result<()> {
        let event = event.map(|event| event.encode());
        let mut open = lock(&self.0.open);
        let number = open.last_number + 1;
        let is_first = open.segment.bytes() == 0;
        open.segment.append(&Entry {
            number,
            event,
            usage,
        })?;
        open.last_number = number;
        if is_first {
            self.0.begun.notify_one();
        }
        Ok(())
    }

    pub fn record(&self, event: Event) -> Result<()> {
        self.append(Some(event), None)
    }

    /// Puts every entry so far in the database. It goes on even if the future is dropped.
    pub fn fold(&self) -> impl Future<Output = Result<()>> + use<> {
        let shared = self.0.clone();
        let folding = tokio::spawn(async move { shared.fold().await });
        async { folding.await.map_err(io::Error::from)? }
    }

    /// Never returns, and sleeps while there are no entries.
    pub async fn keep_folding(&self) {
        loop {
            self.0.begun.notified().await;
            tokio::time::sleep(LINGER).await;
            while self.fold().await.is_err() {
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

impl Shared {
    async fn fold(&self) -> Result<()> {
        let mut sealed = self.sealed.lock().await;
        let folding = async {
            self.empty(&mut sealed).await?;
            std::mem::swap(&mut *sealed, &mut lock(&self.open).segment);
            self.empty(&mut sealed).await
        };
        let folded = folding.await;
        let was_stuck = self.is_stuck.swap(folded.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&folded, was_stuck) {
            tracing::error!(?error, "every request is refused, as {error}");
        }
        folded
    }

    async fn empty(&self, segment: &mut Segment) -> Result<()> {
        if segment.bytes() == 0 {
            return Ok(());
        }
        store(&self.database, &self.outbox, &segment.entries()).await?;
        Ok(segment.clear()?)
    }
}

/// The entries that follow on from `last`. Power loss can leave a gap, and what lies beyond one may
/// settle a reservation that was lost in it.
fn unfolded(segments: &[Segment], last: u64) -> Vec<Entry> {
    let entries = segments.iter().flat_map(Segment::entries);
    let mut entries: Vec<_> = entries.filter(|entry| entry.number > last).collect();
    entries.sort_by_key(|entry| entry.number);
    let mut numbered = entries.iter().zip(last + 1..);
    if let Some(gap) = numbered.position(|(entry, number)| entry.number != number) {
        let dropped = entries.len() - gap;
        tracing::warn!(dropped, "the journal has a gap, and ends there");
        entries.truncate(gap);
    }
    entries
}

/// Durably, or power loss could have an entry folded again after the gateway had taken its event.
async fn store(database: &Database, outbox: &Outbox, entries: &[Entry]) -> Result<()> {
    let Some(newest) = entries.last() else {
        return Ok(());
    };
    let mut transaction = database.begin_durable().await?;
    let last = last_folded(&mut *transaction).await?;
    let new = &entries[entries.partition_point(|entry| entry.number <= last)..];
    let changes: Vec<_> = new.iter().flat_map(|entry| &entry.usage).collect();
    let events: Vec<_> = new
        .iter()
        .flat_map(|entry| entry.event.as_deref())
        .collect();
    usage::apply(&mut transaction, &changes).await?;
    sqlx::query("UPDATE journal SET last_folded = ?")
        .bind(newest.number.cast_signed())
        .execute(&mut *transaction)
        .await?;
    Ok(outbox.commit_encoded(transaction, &events).await?)
}

async fn last_folded(sql: impl SqliteExecutor<'_>) -> sqlx::Result<u64> {
    let query = sqlx::query_scalar("SELECT last_folded FROM journal");
    query.fetch_one(sql).await
}
