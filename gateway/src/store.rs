//! The database, and the one way to write to it.

use std::sync::Arc;

use bulkhead_mesh::database::Transaction;
use bulkhead_mesh::{Database, Mesh};
use jiff::Timestamp;
use sqlx::{SqliteConnection, SqlitePool};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use crate::audit::{Head, Record};
use crate::error::Result;

#[derive(Clone)]
pub struct Store {
    database: Database,
    /// Writers queue here in turn, where SQLite would have them sleep and retry.
    writer: Arc<Mutex<()>>,
    audited: watch::Sender<()>,
}

/// A transaction, with the audit records that tell of it. Dropping it undoes both.
pub struct Write {
    transaction: Transaction,
    /// The chain's head, once this transaction has moved it.
    head: Option<Head>,
    audited: watch::Sender<()>,
    _turn: OwnedMutexGuard<()>,
}

impl Store {
    pub async fn open(mesh: &Mesh) -> anyhow::Result<Self> {
        let database = Database::open(&mesh.layout.state(mesh.service)).await?;
        database.migrate("gateway", sqlx::migrate!()).await?;
        Ok(Self {
            database,
            writer: Arc::default(),
            audited: watch::Sender::new(()),
        })
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn readers(&self) -> &SqlitePool {
        self.database.readers()
    }

    /// Changes after each commit that adds audit records.
    pub fn audited(&self) -> watch::Receiver<()> {
        self.audited.subscribe()
    }

    /// Begins a write that survives power loss.
    pub async fn durable(&self) -> Result<Write> {
        self.begin(self.database.begin_durable()).await
    }

    /// Begins a write that survives a killed process, and power loss from the next durable one.
    pub async fn quick(&self) -> Result<Write> {
        self.begin(self.database.begin_quick()).await
    }

    async fn begin(&self, begin: impl Future<Output = sqlx::Result<Transaction>>) -> Result<Write> {
        let turn = self.writer.clone().lock_owned().await;
        Ok(Write {
            transaction: begin.await?,
            head: None,
            audited: self.audited.clone(),
            _turn: turn,
        })
    }
}

impl Write {
    pub fn sql(&mut self) -> &mut SqliteConnection {
        &mut self.transaction
    }

    pub async fn audit(&mut self, record: Record) -> Result<()> {
        self.audit_all(vec![record]).await
    }

    pub async fn audit_all(&mut self, records: Vec<Record>) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let head = match self.head {
            Some(head) => head,
            None => Head::load(self.sql()).await?,
        };
        self.head = Some(head.append(self.sql(), records).await?);
        Ok(())
    }

    pub async fn commit(mut self) -> Result<()> {
        if let Some(head) = self.head {
            head.save(self.sql()).await?;
        }
        self.transaction.commit().await?;
        if self.head.is_some() {
            self.audited.send_replace(());
        }
        Ok(())
    }
}

/// SQLite's integers are signed.
pub fn signed(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}

pub fn now() -> i64 {
    Timestamp::now().as_microsecond()
}

pub fn time_to_proto(microseconds: i64) -> Option<prost_types::Timestamp> {
    let time = Timestamp::from_microsecond(microseconds).ok()?;
    Some(bulkhead_proto::time::to_proto(time))
}
