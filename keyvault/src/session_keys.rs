//! One key for each session. Destroying it erases what was sealed under it.

use bulkhead_enforcer::Event;
use bulkhead_grants::{SessionId, random};
use bulkhead_mesh::database::Transaction;
use zeroize::Zeroizing;

use crate::error::{Error, Result};
use crate::master_key::MasterKey;
use crate::vault::Vault;

const KEY_BYTES: usize = 32;
/// How many keys a rotation holds in memory.
const RESEAL_BATCH: u32 = 64;

/// Asking again gives the same key, so a caller may retry.
pub(crate) async fn create(vault: &Vault, session: SessionId) -> Result<Zeroizing<Vec<u8>>> {
    let key = Zeroizing::new(random::<KEY_BYTES>());
    sqlx::query("INSERT OR IGNORE INTO session_keys (session_id, sealed) VALUES (?, ?)")
        .bind(session.as_str())
        .bind(vault.key()?.seal(&binding(session.as_str()), &*key))
        .execute(vault.database.durable())
        .await?;
    get(vault, session).await
}

pub(crate) async fn get(vault: &Vault, session: SessionId) -> Result<Zeroizing<Vec<u8>>> {
    let master_key = vault.key()?;
    let row: Option<Option<Vec<u8>>> =
        sqlx::query_scalar("SELECT sealed FROM session_keys WHERE session_id = ?")
            .bind(session.as_str())
            .fetch_optional(vault.database.readers())
            .await?;
    match row {
        Some(Some(sealed)) => open(master_key, session.as_str(), &sealed),
        Some(None) => Err(Error::DestroyedSessionKey(session)),
        None => Err(Error::NoSessionKey(session)),
    }
}

/// Leaves a tombstone even if there was no key, so that a late request cannot make one.
pub(crate) async fn destroy(vault: &Vault, session: SessionId) -> Result<()> {
    let mut transaction = vault.database.begin_durable().await?;
    sqlx::query("INSERT OR IGNORE INTO session_keys (session_id) VALUES (?)")
        .bind(session.as_str())
        .execute(&mut *transaction)
        .await?;
    let destroyed = sqlx::query(
        "UPDATE session_keys SET sealed = NULL WHERE session_id = ? AND sealed NOTNULL",
    )
    .bind(session.as_str())
    .execute(&mut *transaction)
    .await?;
    if destroyed.rows_affected() == 0 {
        transaction.commit().await?;
    } else {
        let event = Event::new("key.destroyed").session(&session);
        vault.outbox.commit(transaction, event).await?;
    }
    Ok(vault.database.scrub().await?)
}

pub(crate) async fn reseal(
    transaction: &mut Transaction,
    old: &MasterKey,
    new: &MasterKey,
) -> Result<()> {
    let mut last = String::new();
    loop {
        let batch: Vec<(String, Vec<u8>)> = sqlx::query_as(
            "SELECT session_id, sealed FROM session_keys \
             WHERE session_id > ? AND sealed NOTNULL ORDER BY session_id LIMIT ?",
        )
        .bind(&last)
        .bind(RESEAL_BATCH)
        .fetch_all(&mut **transaction)
        .await?;
        if batch.is_empty() {
            return Ok(());
        }
        for (session, sealed) in batch {
            sqlx::query("UPDATE session_keys SET sealed = ? WHERE session_id = ?")
                .bind(new.seal(&binding(&session), &open(old, &session, &sealed)?))
                .bind(&session)
                .execute(&mut **transaction)
                .await?;
            last = session;
        }
    }
}

fn open(master_key: &MasterKey, session: &str, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
    let key = master_key.open(&binding(session), sealed);
    key.ok_or_else(|| Error::DamagedSessionKey(session.to_owned()))
}

fn binding(session: &str) -> String {
    format!("session-key {session}")
}
