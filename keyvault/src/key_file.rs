//! The master key on disk: an age identity file, or that file encrypted under a passphrase.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use age::{DecryptError, scrypt};
use anyhow::{Context, Result, anyhow, bail, ensure};
use bulkhead_mesh::Layout;
use bulkhead_mesh::layout::{remove_if_present, write_atomically};
use secrecy::{ExposeSecret, SecretString};
use zeroize::Zeroizing;

use crate::master_key::MasterKey;

/// How an age file begins, and an identity file never does.
const AGE_MAGIC: &[u8] = b"age-encryption.org/v1\n";
const MAX_FILE_BYTES: usize = 16 * 1024;
/// scrypt's cost, as a power of two: 256 MiB. It is fixed, so that a busy machine cannot lower it.
const WORK_FACTOR: u8 = 18;
/// The most that a file sealed by another tool may ask for: 1 GiB.
const MAX_WORK_FACTOR: u8 = 20;

pub(crate) struct KeyFile(PathBuf);

impl KeyFile {
    pub(crate) fn current(layout: &Layout) -> Self {
        Self(layout.master_key_file())
    }

    /// Where a rotation keeps the new key until the store is sealed under it.
    pub(crate) fn next(layout: &Layout) -> Self {
        Self(layout.master_key_file().with_added_extension("next"))
    }

    pub(crate) fn exists(&self) -> bool {
        self.0.exists()
    }

    pub(crate) fn has_passphrase(&self) -> Result<bool> {
        Ok(self.contents()?.starts_with(AGE_MAGIC))
    }

    /// Takes about a second if there is a passphrase.
    pub(crate) async fn read(&self, passphrase: Option<&SecretString>) -> Result<MasterKey> {
        let mut contents = self.contents()?;
        if contents.starts_with(AGE_MAGIC) {
            let passphrase = passphrase.ok_or(crate::error::Error::Sealed)?.clone();
            let decrypt = move || {
                let mut identity = scrypt::Identity::new(passphrase);
                identity.set_max_work_factor(MAX_WORK_FACTOR);
                age::decrypt(&identity, &contents).map(Zeroizing::new)
            };
            contents = match tokio::task::spawn_blocking(decrypt).await? {
                Ok(plain) => plain,
                Err(DecryptError::DecryptionFailed) => bail!("wrong passphrase; try again"),
                Err(error) => return Err(self.unusable(error)),
            };
        }
        parse(&contents).map_err(|why| self.unusable(why))
    }

    pub(crate) fn write(&self, key: &MasterKey, passphrase: Option<&SecretString>) -> Result<()> {
        let identity = key.identity().to_string();
        let mut contents = Zeroizing::new([identity.expose_secret().as_bytes(), b"\n"].concat());
        if let Some(passphrase) = passphrase {
            let mut recipient = scrypt::Recipient::new(passphrase.clone());
            recipient.set_work_factor(WORK_FACTOR);
            contents = Zeroizing::new(age::encrypt(&recipient, &contents)?);
        }
        write_atomically(&self.0, &contents, 0o600, None)
            .with_context(|| format!("cannot write {}", self.0.display()))
    }

    /// One step, which survives power loss.
    pub(crate) fn rename_to(&self, other: &Self) -> Result<()> {
        fs::rename(&self.0, &other.0)
            .and_then(|()| File::open(other.0.with_file_name("."))?.sync_all())
            .with_context(|| format!("cannot replace {}", other.0.display()))
    }

    pub(crate) fn remove(&self) -> Result<()> {
        Ok(remove_if_present(&self.0)?)
    }

    /// Removes what a killed [`Self::write`] left, which may be a key without its passphrase.
    pub(crate) fn remove_unfinished(&self) -> Result<()> {
        let unfinished = Self(self.0.with_added_extension("new"));
        if unfinished.exists() {
            unfinished.remove()?;
        }
        Ok(())
    }

    pub(crate) fn unusable(&self, why: impl std::fmt::Display) -> anyhow::Error {
        anyhow!(
            "cannot use the master key {}: {why}; put the right file back, or run `bulkhead restore`",
            self.0.display()
        )
    }

    fn contents(&self) -> Result<Zeroizing<Vec<u8>>> {
        // With room for all of it, so that growing leaves no copy behind.
        let mut contents = Zeroizing::new(Vec::with_capacity(MAX_FILE_BYTES + 1));
        File::open(&self.0)
            .and_then(|file| {
                file.take(MAX_FILE_BYTES as u64 + 1)
                    .read_to_end(&mut contents)
            })
            .map_err(|error| self.unusable(error))?;
        if contents.len() > MAX_FILE_BYTES {
            return Err(self.unusable("it is too large to be a key"));
        }
        Ok(contents)
    }
}

fn parse(contents: &[u8]) -> Result<MasterKey> {
    let text = str::from_utf8(contents).context("it is not an age identity file")?;
    let mut lines = text
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    let identity = lines.next().and_then(|line| line.parse().ok());
    let identity = identity.context("it holds no post-quantum age identity")?;
    ensure!(lines.next().is_none(), "it holds more than one identity");
    Ok(MasterKey::new(identity))
}
