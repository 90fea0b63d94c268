//! Commands that act on the deployment itself, through Docker and never through the gateway's word.

mod anchor;
mod backup;
mod binaries;
pub mod docker;
mod doctor;
mod down;
pub mod image;
mod master_key;
mod passphrase;
pub mod redteam;
mod reinstate;
mod sandbox_engine;
mod stack;
mod up;

use anyhow::{Context, Result};
use bulkhead_grants::{Deployment, Trust};
use serde_json::Value;

pub(crate) use self::anchor::audit_anchor;
pub use self::binaries::Binaries;
pub use self::sandbox_engine::SandboxEngine;
pub use self::stack::Stack;
use crate::home::Home;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the services, or bring them up to this build
    #[command(
        after_help = "Examples:\n  bulkhead up --demo\n  BULKHEAD_HOME=~/work bulkhead up --port 8790"
    )]
    Up(up::Up),
    /// Stop the services and every sandbox
    #[command(after_help = "Examples:\n  bulkhead down\n  bulkhead down --purge")]
    Down(down::Down),
    /// Check the host, the home, each service and a real sandbox, and say how to mend what is wrong
    #[command(
        after_help = "Examples:\n  bulkhead doctor\n  bulkhead doctor --json\n\nIt exits with 1 if a check failed."
    )]
    Doctor(doctor::Doctor),
    /// Save keys, grants, sessions' records and the audit log to one encrypted file
    #[command(
        after_help = "Examples:\n  bulkhead backup bulkhead.age\n  bulkhead backup bulkhead.age --recipient age1…"
    )]
    Backup(backup::Backup),
    /// Start from a backup; its grants wait for a fresh approval
    #[command(
        after_help = "Examples:\n  bulkhead restore bulkhead.age\n  bulkhead restore bulkhead.age --identity key.txt --force"
    )]
    Restore(backup::Restore),
    /// Give a sealed keyvault its passphrase
    #[command(after_help = "Example:\n  bulkhead unseal")]
    Unseal,
    /// Rotate the master key, or put it under a passphrase
    #[command(subcommand)]
    MasterKey(master_key::Command),
}

/// What a command did, for people and for `--json`.
struct Done {
    text: String,
    json: Value,
}

impl Command {
    pub async fn run(self, home: &Home, json: bool) -> Result<()> {
        if !matches!(self, Self::Doctor(_)) {
            refuse_newer_state(home)?;
        }
        let done = match self {
            Self::Up(up) => up.run(home).await,
            Self::Down(down) => down.run(home),
            Self::Doctor(doctor) => return doctor.run(home, json).await,
            Self::Backup(backup) => backup.run(home).await,
            Self::Restore(restore) => restore.run(home).await,
            Self::Unseal => master_key::unseal(home),
            Self::MasterKey(command) => command.run(home).await,
        }?;
        if json {
            output::json(&done.json)
        } else {
            output::prose(&done.text)
        }
    }
}

/// This build cannot know what a newer one's state needs, even to remove it all.
fn refuse_newer_state(home: &Home) -> Result<()> {
    let file = home.trust_dir().join(Trust::DEPLOYMENT_FILE);
    let text = std::fs::read_to_string(file).unwrap_or_default();
    Deployment::refuse_newer(&text).with_context(|| {
        let root = home.root().display();
        format!("the deployment in {root} was left as it is")
    })
}
