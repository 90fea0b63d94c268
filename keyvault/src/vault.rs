//! The sealed store, and its tie to one master key.

use std::fs::{File, TryLockError};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use bulkhead_enforcer::{Event, Outbox};
use bulkhead_mesh::{Database, Layout, Service};
use secrecy::SecretString;

use crate::error::Error;
use crate::key_file::KeyFile;
use crate::master_key::MasterKey;
use crate::{secrets, session_keys};

/// Held by the service, or by one host command that changes the master key.
pub(crate) struct StateLock(File);

impl StateLock {
    pub(crate) fn take(layout: &Layout) -> Result<Self> {
        let path = layout.state(Service::Keyvault);
        let cannot = || format!("cannot lock {}", path.display());
        let directory = File::open(&path).with_context(cannot)?;
        match directory.try_lock() {
            Ok(()) => Ok(Self(directory)),
            Err(TryLockError::WouldBlock) => bail!(
                "the keyvault is running, or a master-key command is; \
                 wait for the command, or run `bulkhead down`"
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot),
        }
    }
}

impl Drop for StateLock {
    /// Closing is not enough while a forked child still shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

pub(crate) struct Vault {
    pub(crate) layout: Layout,
    pub(crate) database: Database,
    pub(crate) outbox: Outbox,
    key: OnceLock<MasterKey>,
}

impl Vault {
    /// Opens the store, still sealed, and clears away what a killed process left.
    pub(crate) async fn open(layout: &Layout, _: &StateLock) -> Result<Self> {
        let database = open_database(layout).await?;
        let outbox = Outbox::open(&database).await?;
        database.scrub().await?;
        KeyFile::current(layout).remove_unfinished()?;
        KeyFile::next(layout).remove_unfinished()?;
        Ok(Self {
            layout: layout.clone(),
            database,
            outbox,
            key: OnceLock::new(),
        })
    }

    pub(crate) fn key(&self) -> Result<&MasterKey, Error> {
        self.key.get().ok_or(Error::Sealed)
    }

    /// Reads the key that the store is sealed under, and settles a rotation that was cut short.
    pub(crate) async fn unlock(&self, passphrase: Option<&SecretString>) -> Result<&MasterKey> {
        let (current, next) = (KeyFile::current(&self.layout), KeyFile::next(&self.layout));
        let mut key = current.read(passphrase).await?;
        // A new store belongs to the first key that opens it.
        sqlx::query("INSERT OR IGNORE INTO master_key (id, recipient) VALUES (1, ?)")
            .bind(key.recipient())
            .execute(self.database.durable())
            .await?;
        let sealed_to = recipient(&self.database).await?;

        let unsettled = next.exists();
        let committed = unsettled && sealed_to != Some(key.recipient());
        if committed {
            key = next.read(passphrase).await?;
        }
        if sealed_to != Some(key.recipient()) {
            return Err(current.unusable("it is not the key that the store was sealed under"));
        }
        if committed {
            next.rename_to(&current)?;
        } else if unsettled {
            next.remove()?;
        }
        Ok(self.key.get_or_init(|| key))
    }

    /// Seals everything under a new key, which keeps the passphrase. One transaction decides: a
    /// kill before it leaves the old key in force, and after it [`Self::unlock`] does the rest.
    pub(crate) async fn rotate(self, passphrase: Option<&SecretString>) -> Result<MasterKey> {
        let old = self.unlock(passphrase).await?;
        let new = MasterKey::new(age::pq::Identity::generate());
        let next = KeyFile::next(&self.layout);
        next.write(&new, passphrase)?;

        let mut transaction = self.database.begin_durable().await?;
        secrets::reseal(&mut transaction, old, &new).await?;
        session_keys::reseal(&mut transaction, old, &new).await?;
        sqlx::query("UPDATE master_key SET recipient = ?")
            .bind(new.recipient())
            .execute(&mut *transaction)
            .await?;
        let event = Event::new("master_key.rotated")
            .detail("from", old.id())
            .detail("to", new.id());
        self.outbox.commit(transaction, event).await?;

        self.database.scrub().await?;
        next.rename_to(&KeyFile::current(&self.layout))?;
        Ok(new)
    }
}

pub(crate) async fn open_database(layout: &Layout) -> Result<Database> {
    let database = Database::open(&layout.state(Service::Keyvault)).await?;
    database
        .migrate("keyvault", sqlx::migrate!("./migrations"))
        .await?;
    Ok(database)
}

/// The recipient that the store is sealed to, unless no key has opened it yet.
pub(crate) async fn recipient(database: &Database) -> sqlx::Result<Option<String>> {
    sqlx::query_scalar("SELECT recipient FROM master_key")
        .fetch_optional(database.readers())
        .await
}
