//! The end of the gateway's audit chain, which moves only forward.

use bulkhead_grants::Invalid;
use bulkhead_mesh::Database;
use bulkhead_proto::keyvault::v1::AuditHead;
use sha2::{Digest, Sha256};
use sqlx::SqliteExecutor;

use crate::error::{Error, Result};

const DIGEST_BYTES: usize = 32;

pub(crate) async fn get(executor: impl SqliteExecutor<'_>) -> Result<AuditHead> {
    let query = sqlx::query_as("SELECT sequence, hash FROM audit_head");
    let (sequence, hash) = query.fetch_one(executor).await?;
    Ok(AuditHead { sequence, hash })
}

pub(crate) async fn advance(
    database: &Database,
    from: Option<AuditHead>,
    digests: &[Vec<u8>],
) -> Result<AuditHead> {
    if digests.iter().any(|digest| digest.len() != DIGEST_BYTES) {
        return Err(Invalid::new("an audit record's digest is a SHA-256, of 32 bytes").into());
    }
    let mut transaction = database.begin_durable().await?;
    let mut head = get(&mut *transaction).await?;
    if from.as_ref() != Some(&head) {
        return Err(Error::OtherAuditHead);
    }
    for digest in digests {
        let hash = Sha256::new().chain_update(&head.hash).chain_update(digest);
        head.hash = hash.finalize().to_vec();
        head.sequence += 1;
    }
    sqlx::query("UPDATE audit_head SET sequence = ?, hash = ?")
        .bind(head.sequence.cast_signed())
        .bind(&head.hash)
        .execute(&mut *transaction)
        .await?;
    transaction.commit().await?;
    Ok(head)
}
