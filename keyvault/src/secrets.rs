//! Secrets: stored as an approver signed them, and lent only under a grant.

use bulkhead_enforcer::{Event, Ledger};
use bulkhead_grants::{GrantId, Origin, SecretName};
use bulkhead_mesh::database::Transaction;
use bulkhead_proto::gateway::v1 as pb;
use jiff::Timestamp;
use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};
use sqlx::{FromRow, SqliteExecutor};
use zeroize::Zeroizing;

use crate::error::{Error, Result};
use crate::master_key::MasterKey;
use crate::vault::Vault;

#[derive(FromRow)]
struct Row {
    name: String,
    revision: i64,
    document: Vec<u8>,
    origins: String,
    set_by: String,
    sealed: Option<Vec<u8>>,
}

/// What [`set`] left in the store.
pub(crate) struct Stored {
    pub(crate) secret: pb::Secret,
    /// False if this very document was already in force.
    pub(crate) changed: bool,
}

pub(crate) async fn set(
    vault: &Vault,
    ledger: &Ledger,
    document: &[u8],
    signature: &str,
) -> Result<Stored> {
    let trust = ledger.trust().await.map_err(Error::Untrusted)?;
    let (secret, signer) = trust.verify_secret(document, signature)?;
    let origins: Vec<_> = secret.origins().iter().map(Origin::to_string).collect();
    let mut row = Row {
        name: secret.name().to_string(),
        revision: secret.created_at().as_microsecond(),
        document: Sha256::digest(document).to_vec(),
        origins: origins.join(" "),
        set_by: signer.to_string(),
        sealed: None,
    };

    let mut transaction = vault.database.begin_durable().await?;
    if let Some(held) = Row::find(&mut *transaction, &row.name).await? {
        if held.sealed.is_some() && held.document == row.document {
            return Ok(Stored {
                secret: held.describe(),
                changed: false,
            });
        }
        if row.revision <= held.revision {
            return Err(Error::Stale(secret.name().clone()));
        }
    }
    let key = vault.key()?;
    let value = secret.open(key.identity())?;
    row.seal(key, value.expose_secret().as_bytes());
    row.store(&mut transaction).await?;
    let event = Event::new("secret.set")
        .detail("secret", &row.name)
        .detail("revision", row.revision)
        .detail("origins", &row.origins)
        .detail("by", signer);
    vault.outbox.commit(transaction, event).await?;
    Ok(Stored {
        secret: row.describe(),
        changed: true,
    })
}

pub(crate) async fn list(vault: &Vault) -> Result<Vec<pb::Secret>> {
    let rows = Row::all(vault.database.readers()).await?;
    Ok(rows.iter().map(Row::describe).collect())
}

pub(crate) async fn delete(vault: &Vault, name: SecretName) -> Result<()> {
    let mut transaction = vault.database.begin_durable().await?;
    let held = Row::find(&mut *transaction, name.as_str()).await?;
    let Some(mut row) = held.filter(|row| row.sealed.is_some()) else {
        return Err(Error::NoSuchSecret(name));
    };
    row.sealed = None;
    // This also refuses a document that was signed before now, and held back.
    row.revision = row.revision.max(Timestamp::now().as_microsecond());
    row.store(&mut transaction).await?;
    let event = Event::new("secret.deleted").detail("secret", name);
    Ok(vault.outbox.commit(transaction, event).await?)
}

/// The grant and the secret were signed apart, and each must allow the origin.
pub(crate) async fn lease(
    vault: &Vault,
    ledger: &Ledger,
    grant: GrantId,
    origin: Origin,
) -> Result<Zeroizing<Vec<u8>>> {
    let key = vault.key()?;
    // Reading the approvers again suspends at once what a removed one signed.
    ledger.trust().await.map_err(Error::Untrusted)?;
    let grants = ledger.grants().await?;
    let Some(held) = grants.get(&grant).filter(|held| held.is_active()) else {
        return Err(Error::InactiveGrant(grant));
    };
    let Some(name) = held.rule().secret_for(&origin) else {
        return Err(Error::NotGranted(grant, origin));
    };
    let row = Row::find(vault.database.readers(), name.as_str()).await?;
    let Some(row) = row.filter(|row| row.sealed.is_some()) else {
        return Err(Error::NotSet(name.clone(), origin));
    };
    let wanted = origin.to_string();
    if !row.origins().any(|listed| listed == wanted) {
        return Err(Error::OtherOrigin(name.clone(), origin));
    }
    let value = row.open(key)?;

    let mut event = Event::new("secret.leased")
        .group(held.group())
        .detail("secret", name)
        .detail("revision", row.revision)
        .detail("grant", grant)
        .detail("origin", origin);
    if let Some(session) = held.session() {
        event = event.session(session);
    }
    vault.outbox.record(event).await?;
    Ok(value)
}

pub(crate) async fn reseal(
    transaction: &mut Transaction,
    old: &MasterKey,
    new: &MasterKey,
) -> Result<()> {
    for mut row in Row::all(&mut **transaction).await? {
        let value = row.open(old)?;
        row.seal(new, &value);
        row.store(transaction).await?;
    }
    Ok(())
}

impl Row {
    /// A deleted secret's row too.
    async fn find(executor: impl SqliteExecutor<'_>, name: &str) -> sqlx::Result<Option<Self>> {
        let query = sqlx::query_as("SELECT * FROM secrets WHERE name = ?");
        query.bind(name).fetch_optional(executor).await
    }

    async fn all(executor: impl SqliteExecutor<'_>) -> sqlx::Result<Vec<Self>> {
        let query = sqlx::query_as("SELECT * FROM secrets WHERE sealed IS NOT NULL ORDER BY name");
        query.fetch_all(executor).await
    }

    async fn store(&self, transaction: &mut Transaction) -> sqlx::Result<()> {
        sqlx::query(
            "INSERT OR REPLACE INTO secrets (name, revision, document, origins, set_by, sealed) \
             VALUES (?, ?, ?, ?, ?, ?)",
        )
        .bind(&self.name)
        .bind(self.revision)
        .bind(&self.document)
        .bind(&self.origins)
        .bind(&self.set_by)
        .bind(&self.sealed)
        .execute(&mut **transaction)
        .await?;
        Ok(())
    }

    fn seal(&mut self, key: &MasterKey, value: &[u8]) {
        self.sealed = Some(key.seal(&self.binding(), value));
    }

    fn open(&self, key: &MasterKey) -> Result<Zeroizing<Vec<u8>>> {
        let sealed = self.sealed.as_deref();
        let value = sealed.and_then(|sealed| key.open(&self.binding(), sealed));
        value.ok_or_else(|| Error::DamagedSecret(self.name.clone()))
    }

    /// With the origins, so that whoever can edit the row cannot redirect its value.
    fn binding(&self) -> String {
        format!("secret {} {} {}", self.name, self.revision, self.origins)
    }

    fn origins(&self) -> impl Iterator<Item = &str> {
        self.origins.split(' ')
    }

    fn describe(&self) -> pb::Secret {
        let set_time = Timestamp::from_microsecond(self.revision).ok();
        pb::Secret {
            name: self.name.clone(),
            origins: self.origins().map(str::to_owned).collect(),
            revision: self.revision.try_into().unwrap_or(0),
            set_by: self.set_by.clone(),
            set_time: set_time.map(bulkhead_proto::time::to_proto),
        }
    }
}
