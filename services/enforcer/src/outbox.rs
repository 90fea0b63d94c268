//! Audit events, kept until the gateway has stored them.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_mesh::database::Transaction;
use bulkhead_mesh::{Database, telemetry};
use bulkhead_proto::enforcer::v1 as pb;
use jiff::Timestamp;
use prost::Message;
use sqlx::{QueryBuilder, SqliteExecutor};
use tokio::sync::Notify;

/// Past this many waiting events, whatever would be audited is refused instead.
const MAX_WAITING: u64 = 1_000_000;
const BATCH_EVENTS: u32 = 512;
const BATCH_BYTES: usize = 2 << 20;
/// A longer detail is cut. An event too large for one reply would hold up all those behind it.
const MAX_DETAIL_BYTES: usize = 32 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum OutboxError {
    #[error("the audit outbox is full; check that the gateway is running")]
    Full,
    #[error("the audit outbox cannot be written; check the free disk space")]
    Storage(#[from] sqlx::Error),
}

impl From<OutboxError> for tonic::Status {
    fn from(error: OutboxError) -> Self {
        tracing::error!(?error, "{error}");
        Self::unavailable(error.to_string())
    }
}

/// Something that happened just now, in the current trace. It must hold no prompt, body or secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct Event(pb::Event);

impl Event {
    /// `kind` is a subject, a dot and an event, such as `request.blocked`.
    pub fn new(kind: &str) -> Self {
        Self(pb::Event {
            time: Some(bulkhead_proto::time::to_proto(Timestamp::now())),
            kind: kind.to_owned(),
            trace_id: telemetry::trace_id(),
            ..Default::default()
        })
    }

    pub fn group(mut self, group: &GroupName) -> Self {
        self.0.group = group.to_string();
        self
    }

    pub fn session(mut self, session: &SessionId) -> Self {
        self.0.session_id = session.to_string();
        self
    }

    /// In place of the current trace.
    pub fn trace(mut self, id: String) -> Self {
        self.0.trace_id = id;
        self
    }

    pub fn detail(mut self, key: &str, value: impl Display) -> Self {
        let mut value = value.to_string();
        if value.len() > MAX_DETAIL_BYTES {
            value.truncate(value.floor_char_boundary(MAX_DETAIL_BYTES));
            value.push('…');
        }
        self.0.details.insert(key.to_owned(), value);
        self
    }

    /// As it is stored.
    pub fn encode(&self) -> Vec<u8> {
        self.0.encode_to_vec()
    }
}

impl From<Event> for pb::Event {
    fn from(event: Event) -> Self {
        event.0
    }
}

#[derive(Clone)]
pub struct Outbox(Arc<Shared>);

struct Shared {
    database: Database,
    waiting: AtomicU64,
    recorded: Notify,
}

impl Outbox {
    pub async fn open(database: &Database) -> anyhow::Result<Self> {
        database
            .migrate("outbox", sqlx::migrate!("migrations/outbox"))
            .await?;
        // Power loss can take back events that the gateway already has. Starting each run in a
        // new range of numbers keeps it from mistaking new events for those.
        sqlx::query(
            "UPDATE sqlite_sequence SET seq = ((seq >> 32) + 1) << 32 WHERE name = 'outbox'",
        )
        .execute(database.durable())
        .await?;
        let waiting = sqlx::query_scalar("SELECT count(*) FROM outbox")
            .fetch_one(database.readers())
            .await?;
        let (database, waiting) = (database.clone(), AtomicU64::new(waiting));
        Ok(Self(Arc::new(Shared {
            database,
            waiting,
            recorded: Notify::new(),
        })))
    }

    /// Stores an event so that it survives a killed process. If this fails, refuse what it tells of.
    pub async fn record(&self, event: Event) -> Result<(), OutboxError> {
        self.insert(self.0.database.quick(), event).await?;
        self.0.recorded.notify_waiters();
        Ok(())
    }

    /// Commits a transaction together with the event that tells of it.
    pub async fn commit(
        &self,
        mut transaction: Transaction,
        event: Event,
    ) -> Result<(), OutboxError> {
        self.insert(&mut *transaction, event).await?;
        transaction.commit().await?;
        self.0.recorded.notify_waiters();
        Ok(())
    }

    /// Commits a transaction together with [encoded](Event::encode) events. They tell of what has
    /// already happened, so even a full outbox takes them.
    pub async fn commit_encoded(
        &self,
        mut transaction: Transaction,
        events: &[&[u8]],
    ) -> sqlx::Result<()> {
        for batch in events.chunks(BATCH_EVENTS as usize) {
            let mut insert = QueryBuilder::new("INSERT INTO outbox (event) ");
            insert.push_values(batch, |mut row, event| {
                row.push_bind(*event);
            });
            let insert = insert.build().persistent(false);
            insert.execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        (self.0.waiting).fetch_add(events.len() as u64, Ordering::Relaxed);
        self.0.recorded.notify_waiters();
        Ok(())
    }

    pub fn check_room(&self) -> Result<(), OutboxError> {
        if self.0.waiting.load(Ordering::Relaxed) >= MAX_WAITING {
            return Err(OutboxError::Full);
        }
        Ok(())
    }

    async fn insert(
        &self,
        executor: impl SqliteExecutor<'_>,
        event: Event,
    ) -> Result<(), OutboxError> {
        self.check_room()?;
        let insert = sqlx::query("INSERT INTO outbox (event) VALUES (?)");
        insert.bind(event.encode()).execute(executor).await?;
        self.0.waiting.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Completes at the first event recorded after this call.
    pub(crate) fn recorded(&self) -> impl Future<Output = ()> + '_ {
        self.0.recorded.notified()
    }

    /// Drops the events up to and including `stored`.
    pub(crate) async fn forget(&self, stored: u64) -> Result<(), OutboxError> {
        let delete = sqlx::query("DELETE FROM outbox WHERE sequence <= ?").bind(clamp(stored));
        let deleted = delete
            .execute(self.0.database.quick())
            .await?
            .rows_affected();
        let fewer = |waiting: u64| Some(waiting.saturating_sub(deleted));
        let _ = self
            .0
            .waiting
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, fewer);
        Ok(())
    }

    /// The oldest events after `stored`, and whether there may be more.
    pub async fn after(&self, stored: u64) -> Result<(Vec<pb::Event>, bool), OutboxError> {
        let rows: Vec<(u64, Vec<u8>)> = sqlx::query_as(
            "SELECT sequence, event FROM outbox WHERE sequence > ? ORDER BY sequence LIMIT ?",
        )
        .bind(clamp(stored))
        .bind(BATCH_EVENTS)
        .fetch_all(self.0.database.readers())
        .await?;
        let (mut events, mut bytes) = (Vec::new(), 0);
        for (sequence, encoded) in &rows {
            let event = pb::Event::decode(&encoded[..])
                .map_err(|error| sqlx::Error::Decode(error.into()))?;
            events.push(pb::Event {
                sequence: *sequence,
                ..event
            });
            bytes += encoded.len();
            if bytes > BATCH_BYTES {
                return Ok((events, true));
            }
        }
        Ok((events, rows.len() == BATCH_EVENTS as usize))
    }
}

fn clamp(sequence: u64) -> i64 {
    i64::try_from(sequence).unwrap_or(i64::MAX)
}
