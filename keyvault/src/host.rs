//! Commands that the host runs in the keyvault's container. No RPC does any of this.
//!
//! Each takes its passphrase on stdin and prints one JSON object, or fails with one line on stderr.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use bulkhead_mesh::Layout;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use crate::key_file::KeyFile;
use crate::unseal::{self, Status};
use crate::vault::{self, StateLock, Vault};

const MIN_PASSPHRASE_CHARS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum Command {
    RotateMasterKey,
    Recipient,
    Seal,
    RemovePassphrase,
    Unseal,
    Status,
    AuditHead,
}

impl Command {
    /// `None` unless the process's only argument is one of these.
    pub fn from_arguments() -> Option<Self> {
        let arguments: Vec<_> = std::env::args_os().skip(1).collect();
        let [argument] = arguments.as_slice() else {
            return None;
        };
        Some(match argument.to_str()? {
            "rotate-master-key" => Self::RotateMasterKey,
            "recipient" => Self::Recipient,
            "seal" => Self::Seal,
            "remove-passphrase" => Self::RemovePassphrase,
            "unseal" => Self::Unseal,
            "status" => Self::Status,
            "audit-head" => Self::AuditHead,
            _ => return None,
        })
    }

    pub fn run(self) -> ExitCode {
        let run = || {
            let output = tokio::runtime::Runtime::new()?.block_on(self.execute())?;
            anyhow::Ok(writeln!(std::io::stdout(), "{output}")?)
        };
        match run() {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            }
        }
    }

    async fn execute(self) -> Result<Value> {
        let layout = &Layout::from_env();
        Ok(match self {
            Self::RotateMasterKey => json!({ "recipient": rotate(layout).await? }),
            Self::Recipient => json!({ "recipient": recipient(layout).await? }),
            Self::Seal => json!(seal(layout).await?),
            Self::RemovePassphrase => json!(remove_passphrase(layout).await?),
            Self::Unseal => json!(unseal(layout).await?),
            Self::Status => json!(status(layout).await?),
            Self::AuditHead => audit_head(layout).await?,
        })
    }
}

async fn rotate(layout: &Layout) -> Result<String> {
    let lock = StateLock::take(layout)?;
    let passphrase = present_passphrase(layout).await?;
    let vault = Vault::open(layout, &lock).await?;
    Ok(vault.rotate(passphrase.as_ref()).await?.recipient())
}

/// The store knows it without the passphrase, and in the middle of a rotation.
async fn recipient(layout: &Layout) -> Result<String> {
    match vault::recipient(&vault::open_database(layout).await?).await? {
        Some(recipient) => Ok(recipient),
        None => Ok(KeyFile::current(layout).read(None).await?.recipient()),
    }
}

/// It needs neither the master key nor the state's lock.
async fn audit_head(layout: &Layout) -> Result<Value> {
    let head = crate::audit_head::get(vault::open_database(layout).await?.readers()).await?;
    Ok(json!({ "sequence": head.sequence, "hash": hex::encode(head.hash) }))
}

async fn seal(layout: &Layout) -> Result<Status> {
    let lock = StateLock::take(layout)?;
    let file = KeyFile::current(layout);
    ensure!(
        !file.has_passphrase()?,
        "the master key has a passphrase; to change it, first run `bulkhead master-key remove-passphrase`"
    );
    let passphrase = passphrase().await?;
    ensure!(
        passphrase.expose_secret().chars().count() >= MIN_PASSPHRASE_CHARS,
        "a passphrase has at least {MIN_PASSPHRASE_CHARS} characters"
    );
    let vault = Vault::open(layout, &lock).await?;
    file.write(vault.unlock(None).await?, Some(&passphrase))?;
    status_at_rest(layout)
}

async fn remove_passphrase(layout: &Layout) -> Result<Status> {
    let lock = StateLock::take(layout)?;
    if let Some(passphrase) = present_passphrase(layout).await? {
        let vault = Vault::open(layout, &lock).await?;
        KeyFile::current(layout).write(vault.unlock(Some(&passphrase)).await?, None)?;
    }
    status_at_rest(layout)
}

async fn unseal(layout: &Layout) -> Result<Status> {
    let passphrase = present_passphrase(layout).await?;
    let status = unseal::ask(layout, passphrase.as_ref()).await?;
    status.context("the keyvault is not running; run `bulkhead up`, then `bulkhead unseal`")
}

async fn status(layout: &Layout) -> Result<Status> {
    match unseal::ask(layout, None).await? {
        Some(status) => Ok(status),
        None => status_at_rest(layout),
    }
}

fn status_at_rest(layout: &Layout) -> Result<Status> {
    let has_passphrase = KeyFile::current(layout).has_passphrase()?;
    Ok(Status {
        sealed: has_passphrase,
        has_passphrase,
    })
}

/// Reads stdin only if the master key has a passphrase.
async fn present_passphrase(layout: &Layout) -> Result<Option<SecretString>> {
    if !KeyFile::current(layout).has_passphrase()? {
        return Ok(None);
    }
    passphrase().await.map(Some)
}

async fn passphrase() -> Result<SecretString> {
    let passphrase = unseal::read_passphrase(tokio::io::stdin()).await?;
    passphrase.context("no passphrase was given; pass it on standard input")
}
