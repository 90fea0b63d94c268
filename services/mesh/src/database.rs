//! A service's SQLite database.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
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
/// SQLite takes some shorter files for empty ones.
const SMALLEST_PAGE_BYTES: u64 = 512;
const LOG_HEADER_BYTES: usize = 32;
const LOG_MAGIC: [u8; 3] = [0x37, 0x7f, 0x06];

pub type Transaction = sqlx::Transaction<'static, Sqlite>;

/// SQLite has one writer at a time, so a task that holds a [`Transaction`] must write through it.
#[derive(Clone, Debug)]
pub struct Database {
    durable: SqlitePool,
    quick: SqlitePool,
    readers: SqlitePool,
    marker: PathBuf,
}

impl Database {
    pub async fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        Self::open_checked(state_dir, &path).await.map_err(|error| {
            let remedy = match error.downcast_ref().is_some_and(is_disk_failure) {
                true => "check the free disk space",
                false => "restore a backup with `bulkhead restore`",
            };
            let path = path.display();
            error.context(format!("cannot use the database {path}; {remedy}"))
        })
    }

    async fn open_checked(state_dir: &Path, path: &Path) -> Result<Self> {
        let marker = state_dir.join(FIRST_RUN_MARKER);
        let first_run = marker.exists();
        let size = path.metadata().map_or(0, |file| file.len());
        ensure!(
            first_run || size >= SMALLEST_PAGE_BYTES,
            "it is missing or empty"
        );
        check_log(&state_dir.join(format!("{FILE}-wal")))?;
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
        // As when a young database has lost the log that held all of it.
        let tables = sqlx::query_scalar("SELECT count(*) > 0 FROM sqlite_schema");
        let has_tables: bool = tables.fetch_one(&durable).await?;
        ensure!(first_run || has_tables, "it is empty");
        Ok(Self {
            marker,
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
            result => result.with_context(|| format!("cannot migrate the {component} state"))?,
        }
        Ok(remove_if_present(&self.marker)?)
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

/// SQLite would skip a write-ahead log that it does not recognise, with every commit in it. No
/// crash leaves one, as the header is synced before anything follows it.
fn check_log(path: &Path) -> Result<()> {
    let mut start = [0; LOG_HEADER_BYTES + 1];
    let read = File::open(path).and_then(|mut log| log.read_exact(&mut start));
    ensure!(
        read.is_err() || start.starts_with(&LOG_MAGIC),
        "its write-ahead log is corrupt"
    );
    Ok(())
}

/// Whether the disk is at fault, and not what is stored on it.
fn is_disk_failure(error: &sqlx::Error) -> bool {
    const SQLITE_IOERR: u32 = 10;
    const SQLITE_FULL: u32 = 13;
    let code = error.as_database_error().and_then(|error| error.code());
    let code = code.and_then(|code| code.parse::<u32>().ok());
    code.is_some_and(|code| matches!(code & 0xff, SQLITE_IOERR | SQLITE_FULL))
}
