//! A service's SQLite database.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Sqlite, SqlitePool};

use crate::layout::remove_if_present;

pub const FILE: &str = "state.db";

/// The init job leaves this in a new deployment's state directories. Without it, a missing or
/// empty database is lost state, and is never replaced.
pub const FIRST_RUN_MARKER: &str = "first-run";

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
const READERS: u32 = 2;

pub type Transaction = sqlx::Transaction<'static, Sqlite>;

/// SQLite has one writer at a time, so a task that holds a [`Transaction`] must write through it.
#[derive(Clone, Debug)]
pub struct Database {
    durable: SqlitePool,
    quick: SqlitePool,
    readers: SqlitePool,
}

impl Database {
    pub async fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        Self::open_checked(state_dir, &path).await.with_context(|| {
            format!(
                "cannot use the database {}; restore a backup with `bulkhead restore`",
                path.display()
            )
        })
    }

    async fn open_checked(state_dir: &Path, path: &Path) -> Result<Self> {
        let marker = state_dir.join(FIRST_RUN_MARKER);
        let first_run = marker.exists();
        if !first_run && !path.metadata().is_ok_and(|file| file.len() > 0) {
            bail!("it is missing or empty");
        }
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(first_run)
            .journal_mode(SqliteJournalMode::Wal)
            .busy_timeout(BUSY_TIMEOUT)
            .pragma("secure_delete", "ON")
            .pragma("temp_store", "MEMORY");
        let pool = |size| {
            let pool = SqlitePoolOptions::new()
                .max_connections(size)
                .test_before_acquire(false);
            pool.idle_timeout(None).max_lifetime(None)
        };

        let durable = pool(1)
            .connect_with(options.clone().synchronous(SqliteSynchronous::Full))
            .await?;
        let verdict: String = sqlx::query_scalar("PRAGMA quick_check(1)")
            .fetch_one(&durable)
            .await?;
        if verdict != "ok" {
            bail!("it is corrupt: {verdict}");
        }
        remove_if_present(&marker)?;
        Ok(Self {
            durable,
            quick: pool(1)
                .connect_lazy_with(options.clone().synchronous(SqliteSynchronous::Normal)),
            readers: pool(READERS).connect_lazy_with(options.pragma("query_only", "ON")),
        })
    }

    /// Brings one component's tables up to date, and refuses state from a newer build. Each
    /// component keeps its own history, in `<component>_migrations`.
    pub async fn migrate(&self, component: &str, mut migrator: Migrator) -> Result<()> {
        migrator.dangerous_set_table_name(format!("{component}_migrations"));
        match migrator.run(&self.durable).await {
            Err(MigrateError::VersionMissing(_)) => {
                bail!("the {component} state was written by a newer Bulkhead; upgrade to open it")
            }
            result => result.with_context(|| format!("cannot migrate the {component} state")),
        }
    }

    /// For writes that must survive power loss.
    pub fn durable(&self) -> &SqlitePool {
        &self.durable
    }

    /// For writes that need only survive a killed process.
    pub fn quick(&self) -> &SqlitePool {
        &self.quick
    }

    /// For reads, which never wait for a writer.
    pub fn readers(&self) -> &SqlitePool {
        &self.readers
    }

    pub async fn begin_durable(&self) -> sqlx::Result<Transaction> {
        self.durable.begin_with("BEGIN IMMEDIATE").await
    }

    pub async fn begin_quick(&self) -> sqlx::Result<Transaction> {
        self.quick.begin_with("BEGIN IMMEDIATE").await
    }

    /// Empties the write-ahead log, so that deleted rows are in no file.
    pub async fn scrub(&self) -> sqlx::Result<()> {
        let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
        let busy: bool = checkpoint.fetch_one(&self.durable).await?;
        if busy {
            Err(sqlx::Error::PoolTimedOut)
        } else {
            Ok(())
        }
    }
}
