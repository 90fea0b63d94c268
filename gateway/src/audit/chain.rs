//! A record, and how it joins the chain.

use std::collections::BTreeMap;
use std::fmt::Display;

use bulkhead_grants::OperatorName;
use bulkhead_mesh::{Service, telemetry};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sqlx::{SqliteConnection, SqliteExecutor};

use crate::error::{Error, Result};
use crate::store::signed;

/// Selects a [`Row`].
pub(super) const SELECT_ROWS: &str = "SELECT sequence, CAST(record AS BLOB) AS record, hash, time, \
    kind, group_name, session_id FROM audit_records";

/// One thing that happened. It must hold no prompt, body or secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Record {
    /// Set when it is appended.
    pub sequence: u64,
    pub time: Timestamp,
    pub kind: String,
    pub service: String,
    pub operator: String,
    pub group: String,
    pub session_id: String,
    pub details: BTreeMap<String, String>,
    pub trace_id: String,
}

impl Record {
    /// Something that the gateway did just now, in the current trace.
    pub fn new(kind: &str) -> Self {
        Self {
            sequence: 0,
            time: Timestamp::now(),
            kind: kind.to_owned(),
            service: Service::Gateway.to_string(),
            operator: String::new(),
            group: String::new(),
            session_id: String::new(),
            details: BTreeMap::new(),
            trace_id: telemetry::trace_id(),
        }
    }

    pub fn by<'a>(mut self, operator: impl Into<Option<&'a OperatorName>>) -> Self {
        self.operator = operator.into().map(ToString::to_string).unwrap_or_default();
        self
    }

    pub fn group(mut self, group: impl Display) -> Self {
        self.group = group.to_string();
        self
    }

    pub fn session(mut self, session: impl Display) -> Self {
        self.session_id = session.to_string();
        self
    }

    pub fn detail(mut self, key: &str, value: impl Display) -> Self {
        self.details.insert(key.to_owned(), value.to_string());
        self
    }
}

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
        Sha256::digest(&self.record).into()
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

    /// Stores the next record, and returns the head that it makes.
    pub async fn append(&self, sql: &mut SqliteConnection, mut record: Record) -> Result<Self> {
        record.sequence = self.sequence + 1;
        let text = serde_json::to_string(&record).expect("a record has only string keys");
        let head = self.then(&Sha256::digest(&text).into());
        sqlx::query(
            "INSERT INTO audit_records (sequence, record, hash, time, kind, group_name, session_id)
             VALUES (?, ?, ?, ?, ?, ?, ?)",
        )
        .bind(signed(head.sequence))
        .bind(text)
        .bind(&head.hash[..])
        .bind(record.time.as_microsecond())
        .bind(record.kind)
        .bind(record.group)
        .bind(record.session_id)
        .execute(sql)
        .await?;
        Ok(head)
    }

    /// The head after a record with this digest.
    pub fn then(&self, digest: &[u8; 32]) -> Self {
        let hash = Sha256::new().chain_update(self.hash).chain_update(digest);
        Self {
            sequence: self.sequence + 1,
            hash: hash.finalize().into(),
        }
    }
}
