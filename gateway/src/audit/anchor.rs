//! Both ends of the chain: the keyvault follows its head, and retention trims its start.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_audit::{PRUNED, fewest_kept};
use bulkhead_proto::keyvault::v1 as pb;
use sqlx::QueryBuilder;

use super::chain::{Row, SELECT_ROWS};
use super::{Audit, Head, Record};
use crate::error::{Error, Result};
use crate::peers::call;
use crate::store::signed;

/// How long new records gather before they are anchored together.
const ANCHOR_DELAY: Duration = Duration::from_millis(200);
const ANCHOR_RETRY: Duration = Duration::from_secs(2);
const BATCH_RECORDS: u32 = 1000;
/// Pruning holds up other writers, so it takes no more than this at once.
const MAX_PRUNED_RECORDS: u64 = 10_000;

impl Audit {
    pub(super) async fn keep_anchored(self: Arc<Self>) {
        let mut audited = self.store.audited();
        let mut failing = false;
        loop {
            tokio::time::sleep(ANCHOR_DELAY).await;
            audited.mark_unchanged();
            let upkeep = async {
                let _upkeep = self.upkeep.lock().await;
                self.prune(self.anchor().await?).await
            };
            let Err(error) = upkeep.await else {
                failing = false;
                let _ = audited.changed().await;
                continue;
            };
            if !std::mem::replace(&mut failing, true) {
                tracing::warn!(?error, "cannot anchor the audit log: {error}");
            }
            tokio::time::sleep(ANCHOR_RETRY).await;
        }
    }

    /// Brings the keyvault's head up to ours, and returns it. It never anchors a broken chain.
    pub(super) async fn anchor(&self) -> Result<Head> {
        let mut anchored = self.anchored().await?;
        // An anchored record that power loss took back would look like a cut tail for ever.
        let mut write = self.store.durable().await?;
        let sync = sqlx::query_scalar("UPDATE audit_head SET synced = sequence RETURNING synced");
        let synced: u64 = sync.fetch_one(write.sql()).await?;
        write.commit().await?;

        while anchored.sequence < synced {
            let rows = self.rows(anchored.sequence, synced).await?;
            let digests: Vec<_> = rows.iter().map(Row::digest).collect();
            let next = digests
                .iter()
                .fold(anchored, |head, digest| head.then(digest));
            if rows.last().is_none_or(|last| last.hash != next.hash) {
                return Err(Error::Damaged("the audit log"));
            }
            let request = pb::AdvanceAuditHeadRequest {
                from: Some(pb::AuditHead {
                    sequence: anchored.sequence,
                    hash: anchored.hash.to_vec(),
                }),
                record_digests: digests.iter().map(Vec::from).collect(),
            };
            call!(self.peers, keyvault.advance_audit_head(request)).await?;
            anchored = next;
        }
        Ok(anchored)
    }

    /// The head that the keyvault keeps.
    pub(super) async fn anchored(&self) -> Result<Head> {
        let reply = call!(
            self.peers,
            keyvault.get_audit_head(pb::GetAuditHeadRequest {})
        )
        .await?;
        let head = reply.head.unwrap_or_default();
        Head::new(head.sequence, &head.hash)
    }

    /// Deletes the oldest records once there are too many, and says so in the chain. It takes a
    /// tenth more than it must, so that it is seldom needed, and only what has been anchored.
    async fn prune(&self, anchored: Head) -> Result<()> {
        let (start, max) = (self.checkpoint().await?, u64::from(self.max_records));
        if anchored.sequence.saturating_sub(start.sequence) <= max {
            return Ok(());
        }
        let through =
            (anchored.sequence - fewest_kept(max)).min(start.sequence + MAX_PRUNED_RECORDS);
        let mut write = self.store.durable().await?;
        let hash: Vec<u8> = sqlx::query_scalar("SELECT hash FROM audit_records WHERE sequence = ?")
            .bind(signed(through))
            .fetch_optional(write.sql())
            .await?
            .ok_or(Error::Damaged("the audit log"))?;
        let delete = sqlx::query("DELETE FROM audit_records WHERE sequence <= ?");
        delete.bind(signed(through)).execute(write.sql()).await?;
        write.audit(Record::pruned(through, &hash)).await?;
        write.commit().await
    }

    /// The head just before the oldest record that should be here, as the last pruning left it.
    pub(super) async fn checkpoint(&self) -> Result<Head> {
        let mut query = QueryBuilder::new(SELECT_ROWS);
        query.push(" WHERE kind = ").push_bind(PRUNED);
        query.push(" ORDER BY sequence DESC LIMIT 1");
        let row = query
            .build_query_as()
            .fetch_optional(self.store.readers())
            .await?;
        let read = |row: Row| {
            let (sequence, hash) = row.parse()?.pruned_through()?;
            Some(Head { sequence, hash })
        };
        Ok(row.and_then(read).unwrap_or_default())
    }

    /// One batch of the records in `after + 1..=through`.
    pub(super) async fn rows(&self, after: u64, through: u64) -> Result<Vec<Row>> {
        let mut query = QueryBuilder::new(SELECT_ROWS);
        query.push(" WHERE sequence > ").push_bind(signed(after));
        query.push(" AND sequence <= ").push_bind(signed(through));
        query
            .push(" ORDER BY sequence LIMIT ")
            .push_bind(BATCH_RECORDS);
        Ok(query
            .build_query_as()
            .fetch_all(self.store.readers())
            .await?)
    }
}
