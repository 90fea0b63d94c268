//! Signed changes and secrets that the host leaves in `trust/seed`, each imported once.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bulkhead_grants::{ChangeId, Trust};
use bulkhead_proto::keyvault::v1::SetSecretRequest;
use sha2::{Digest, Sha256};
use tonic::Code;

use super::{Changes, decide, rows};
use crate::error::Result;
use crate::peers::call;

const RETRY: Duration = Duration::from_millis(200);

struct Seed {
    path: PathBuf,
    document: Vec<u8>,
    signature: String,
}

impl Changes {
    pub fn is_seeded(&self) -> bool {
        self.seeded.load(Ordering::Relaxed)
    }

    /// Runs before any enforcer is told anything, so each hears of these with the rest.
    pub(super) async fn seed_changes(&self, trust: &Trust) -> Result<()> {
        for seed in self.seeds("change") {
            let id = ChangeId::of(&seed.document);
            if rows::find(self.store.readers(), &id).await?.is_some() {
                continue;
            }
            let change = match trust.verify_change(&seed.document, &[&seed.signature]) {
                Ok(verified) => verified.into_parts().0,
                Err(why) => {
                    tracing::warn!(path = ?seed.path, "left out a seed: {why}");
                    continue;
                }
            };
            let signer = decide::signer(trust, &change, &seed.signature);
            let signer = signer.expect("a change that verifies has a signer");

            let mut write = self.store.durable().await?;
            rows::insert(&mut write, &change, id.as_str(), &[], Some(&signer)).await?;
            rows::sign(&mut write, &change, &signer, &seed.signature).await?;
            let stored = rows::get(write.sql(), &id).await?;
            self.record_approval(&mut write, &stored, &signer).await?;
            write.commit().await?;
        }
        Ok(())
    }

    pub(super) async fn seed_secrets(self: Arc<Self>) {
        for seed in self.seeds("secret") {
            while let Err(error) = self.seed_secret(&seed).await {
                if error.code() != Code::Unavailable {
                    tracing::warn!(path = ?seed.path, "left out a seed: {error}");
                    break;
                }
                tokio::time::sleep(RETRY).await;
            }
        }
        self.seeded.store(true, Ordering::Relaxed);
    }

    /// The keyvault verifies it.
    async fn seed_secret(&self, seed: &Seed) -> Result<()> {
        let digest = hex::encode(Sha256::digest(&seed.document));
        let known = sqlx::query("SELECT 1 FROM seeded_secrets WHERE digest = ?").bind(&digest);
        if known.fetch_optional(self.store.readers()).await?.is_some() {
            return Ok(());
        }
        let request = SetSecretRequest {
            document: seed.document.clone(),
            signature: seed.signature.clone(),
        };
        call!(self.peers, keyvault.set_secret(request)).await?;
        let mut write = self.store.durable().await?;
        let insert = sqlx::query("INSERT INTO seeded_secrets VALUES (?)").bind(&digest);
        insert.execute(write.sql()).await?;
        write.commit().await
    }

    /// Each `NAME.EXTENSION` that has a `NAME.EXTENSION.sig`, by name.
    fn seeds(&self, extension: &str) -> Vec<Seed> {
        let entries = fs::read_dir(self.layout.trust().join("seed"))
            .into_iter()
            .flatten();
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|found| found == extension));
        paths.sort();
        let read = |path: PathBuf| {
            let signature = fs::read_to_string(path.with_added_extension("sig"));
            match fs::read(&path).and_then(|document| Ok((document, signature?))) {
                Ok((document, signature)) => Some(Seed {
                    path,
                    document,
                    signature,
                }),
                Err(error) => {
                    tracing::warn!(?path, "cannot read a seed or its signature: {error}");
                    None
                }
            }
        };
        paths.into_iter().filter_map(read).collect()
    }
}
