//! A session's sealed queues. Nothing here is stored in the clear.

use bulkhead_grants::SessionId;
use bulkhead_proto::keyvault::v1::GetSessionKeyRequest;
use bulkhead_seal::{Queue, SessionKey};
use sqlx::SqliteExecutor;
use zeroize::Zeroizing;

use super::Sessions;
use super::live::Live;
use crate::error::{Error, Result};
use crate::peers::call;
use crate::store::{Write, signed};

pub const MAX_QUEUED_BYTES: u64 = 64 << 20;
/// What an item costs beyond its bytes, so that empty ones are not free.
const ITEM_OVERHEAD_BYTES: usize = 256;
const BATCH_ITEMS: u32 = 16;

/// The last item of each of a session's queues.
#[derive(sqlx::FromRow)]
pub struct Standing {
    pub inbound: u64,
    pub outbound: u64,
    pub transcript: u64,
    queued_bytes: u64,
}

impl Standing {
    pub async fn of(sql: impl SqliteExecutor<'_>, id: &SessionId) -> Result<Self> {
        let query = sqlx::query_as(
            "SELECT inbound, outbound, transcript, queued_bytes FROM sessions WHERE id = ?",
        );
        let standing = query.bind(id.as_str()).fetch_optional(sql).await?;
        standing.ok_or_else(|| super::unknown(id))
    }

    pub fn is_full(&self) -> bool {
        self.queued_bytes >= MAX_QUEUED_BYTES
    }
}

/// A session's queues, within one transaction.
pub struct Queues<'a> {
    pub write: &'a mut Write,
    pub id: &'a SessionId,
    pub standing: Standing,
    key: &'a SessionKey,
}

impl<'a> Queues<'a> {
    pub async fn open(
        write: &'a mut Write,
        id: &'a SessionId,
        key: &'a SessionKey,
    ) -> Result<Self> {
        let standing = Standing::of(write.sql(), id).await?;
        Ok(Self {
            write,
            id,
            standing,
            key,
        })
    }

    /// Seals the next item of a queue.
    pub async fn push(&mut self, queue: Queue, item: &impl prost::Message) -> Result<()> {
        let last = match queue {
            Queue::Inbound => &mut self.standing.inbound,
            Queue::Outbound => &mut self.standing.outbound,
            Queue::Transcript => &mut self.standing.transcript,
        };
        *last += 1;
        let sequence = *last;
        let sealed = self.key.seal(queue, sequence, &item.encode_to_vec());
        self.standing.queued_bytes += (sealed.len() + ITEM_OVERHEAD_BYTES) as u64;
        sqlx::query("INSERT INTO queue_items VALUES (?, ?, ?, ?)")
            .bind(self.id.as_str())
            .bind(queue as u8)
            .bind(signed(sequence))
            .bind(sealed)
            .execute(self.write.sql())
            .await?;
        Ok(())
    }

    /// Stores where the queues now stand. The caller commits.
    pub async fn close(self) -> Result<()> {
        sqlx::query(
            "UPDATE sessions SET inbound = ?, outbound = ?, transcript = ?, queued_bytes = ? WHERE id = ?",
        )
        .bind(signed(self.standing.inbound))
        .bind(signed(self.standing.outbound))
        .bind(signed(self.standing.transcript))
        .bind(signed(self.standing.queued_bytes))
        .bind(self.id.as_str())
        .execute(self.write.sql())
        .await?;
        Ok(())
    }
}

impl Sessions {
    /// The next few sealed items of a queue, with their numbers.
    pub(super) async fn items_after(
        &self,
        id: &SessionId,
        queue: Queue,
        after: u64,
    ) -> Result<Vec<(u64, Vec<u8>)>> {
        let query = sqlx::query_as(
            "SELECT sequence, sealed FROM queue_items WHERE session_id = ? AND queue = ? AND sequence > ?
             ORDER BY sequence LIMIT ?",
        );
        let query = query
            .bind(id.as_str())
            .bind(queue as u8)
            .bind(signed(after));
        Ok(query
            .bind(BATCH_ITEMS)
            .fetch_all(self.store.readers())
            .await?)
    }

    pub(super) async fn key<'a>(&self, live: &'a Live) -> Result<&'a SessionKey> {
        live.key.get_or_try_init(|| self.fetch_key(&live.id)).await
    }

    pub(super) async fn fetch_key(&self, id: &SessionId) -> Result<SessionKey> {
        let session_id = id.to_string();
        let request = GetSessionKeyRequest { session_id };
        parse_key(
            call!(self.peers, keyvault.get_session_key(request))
                .await?
                .key,
        )
    }
}

pub fn parse_key(bytes: Vec<u8>) -> Result<SessionKey> {
    SessionKey::from_bytes(&Zeroizing::new(bytes)).map_err(|_| Error::Damaged("a session's key"))
}
