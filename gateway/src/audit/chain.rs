//! How a record is stored, and joins the chain.

use bulkhead_audit::{Record, digest, link};
use sqlx::{QueryBuilder, SqliteConnection, SqliteExecutor};

use crate::error::{Error, Result};
use crate::store::signed;

/// Selects a [`Row`].
pub(super) const SELECT_ROWS: &str = "SELECT sequence, CAST(record AS BLOB) AS record, hash, time, \
    kind, group_name, session_id FROM audit_records";
const INSERT_ROWS: &str =
    "INSERT INTO audit_records (sequence, record, hash, time, kind, group_name, session_id) ";
const MAX_INSERTED_ROWS: usize = 512;

/// A record as it is stored, which may have been tampered with.
#[derive(sqlx::FromRow)]
pub(super) struct Row {
    pub sequence: u64,
    pub record: Vec<u8>,
    pub hash: Vec<u8>,
    pub time: i64,
    pub kind: String,
    pub group_name: String,
    pub session_id: String,
}

impl Row {
    pub fn parse(&self) -> Option<Record> {
        serde_json::from_slice(&self.record).ok()
    }

    pub fn digest(&self) -> [u8; 32] {
        digest(&self.record)
    }
}

/// The chain up to and including one record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub sequence: u64,
    pub hash: [u8; 32],
}

impl Head {
    pub fn new(sequence: u64, hash: &[u8]) -> Result<Self> {
        let hash = hash
            .try_into()
            .map_err(|_| Error::Damaged("the audit chain's head"))?;
        Ok(Self { sequence, hash })
    }

    pub async fn load(sql: impl SqliteExecutor<'_>) -> Result<Self> {
        let head = sqlx::query_as("SELECT sequence, hash FROM audit_head");
        let (sequence, hash): (u64, Vec<u8>) = head.fetch_one(sql).await?;
        Self::new(sequence, &hash)
    }

    pub async fn save(&self, sql: &mut SqliteConnection) -> Result<()> {
        sqlx::query("UPDATE audit_head SET sequence = ?, hash = ?")
            .bind(signed(self.sequence))
            .bind(&self.hash[..])
            .execute(sql)
            .await?;
        Ok(())
    }

    /// Stores the next records, and returns the head that they make.
    pub async fn append(&self, sql: &mut SqliteConnection, records: Vec<Record>) -> Result<Self> {
        let (mut head, mut records) = (*self, records.into_iter());
        while records.len() > 0 {
            // A statement is kept for one record, and not for every other count.
            let is_kept = records.len() == 1;
            let mut insert = QueryBuilder::new(INSERT_ROWS);
            let batch = records.by_ref().take(MAX_INSERTED_ROWS);
            insert.push_values(batch, |mut row, mut record| {
                record.sequence = head.sequence + 1;
                let text = record.encode();
                head = head.then(&digest(&text));
                row.push_bind(signed(head.sequence))
                    .push_bind(text)
                    .push_bind(&head.hash[..])
                    .push_bind(record.time.as_microsecond())
                    .push_bind(record.kind)
                    .push_bind(record.group)
                    .push_bind(record.session_id);
            });
            let insert = insert.build().persistent(is_kept);
            insert.execute(&mut *sql).await?;
        }
        Ok(head)
    }

    /// The head after a record with this digest.
    pub fn then(&self, digest: &[u8; 32]) -> Self {
        Self {
            sequence: self.sequence + 1,
            hash: link(&self.hash, digest),
        }
    }
}
