//! The master key's host commands. They run in the keyvault's container; the gateway has no part.

use std::process;

use anyhow::{Context, Result, anyhow};
use bulkhead_grants::{Deployment, Trust};
use bulkhead_mesh::layout::write_atomically;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::stack::Stack;
use super::{Done, docker, passphrase, up};
use crate::home::Home;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Reseal everything under a new master key
    #[command(after_help = "Example:\n  bulkhead master-key rotate")]
    Rotate,
    /// Put the master key under a passphrase, which `unseal` asks for after each start
    #[command(after_help = "Example:\n  bulkhead master-key seal")]
    Seal,
    /// Store the master key with no passphrase again
    #[command(after_help = "Example:\n  bulkhead master-key remove-passphrase")]
    RemovePassphrase,
}

impl Command {
    pub(super) async fn run(self, home: &Home) -> Result<Done> {
        let stack = Stack::existing(home)?;
        // The version must rise before this build writes anything.
        if Deployment::load(&home.trust_dir())?.version < Deployment::VERSION {
            up::start(&stack).await?;
        }
        let has_passphrase =
            ask_keyvault(&stack.project, "status", None)?["has_passphrase"] == true;
        let (command, passphrase, text) = match self {
            Self::Rotate => (
                "rotate-master-key",
                has_passphrase.then(passphrase::ask),
                "The master key is new.",
            ),
            Self::Seal => (
                "seal",
                Some(passphrase::ask_new()),
                "The master key is under a passphrase.",
            ),
            Self::RemovePassphrase => (
                "remove-passphrase",
                Some(passphrase::ask()),
                "The master key has no passphrase.",
            ),
        };
        let passphrase = passphrase.transpose()?;

        let busy = output::spinner("Changing the master key");
        docker::run(&["stop", &keyvault(&stack.project)?])?;
        let changed = docker::capture(
            &mut stack.one_off("keyvault", command)?,
            input(passphrase.as_ref()),
        );
        drop(busy);
        // Whatever happened, the keyvault must run again.
        let started = up::start(&stack).await;
        changed.and(started)?;
        if is_sealed(&stack)? {
            ask_keyvault(&stack.project, "unseal", passphrase.as_ref())?;
        }
        Ok(Done {
            text: text.to_owned(),
            json: ask_keyvault(&stack.project, "status", None)?,
        })
    }
}

pub(super) fn unseal(home: &Home) -> Result<Done> {
    let project = home
        .address()
        .and(home.project().context("run `bulkhead up` first"))?;
    if ask_keyvault(&project, "status", None)?["sealed"] == true {
        ask_keyvault(&project, "unseal", Some(&passphrase::ask()?))?;
    }
    Ok(Done {
        text: "The keyvault is unsealed.".to_owned(),
        json: json!({ "sealed": false }),
    })
}

pub(super) fn is_sealed(stack: &Stack) -> Result<bool> {
    Ok(ask_keyvault(&stack.project, "status", None)?["sealed"] == true)
}

/// Copies the keyvault's recipient to the host, where `secret set` reads it. Every start does
/// this, so a rotation that was cut short is finished here too.
pub(super) fn publish_recipient(stack: &Stack) -> Result<()> {
    let reply = ask_keyvault(&stack.project, "recipient", None)?;
    let recipient: age::pq::Recipient =
        (reply["recipient"].as_str().unwrap_or_default().parse())
            .map_err(|why| anyhow!("the keyvault's recipient is malformed: {why}"))?;
    let path = stack.home.trust_dir().join(Trust::RECIPIENT_FILE);
    write_atomically(&path, format!("{recipient}\n").as_bytes(), 0o644, None)
        .with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn ask_keyvault(
    project: &str,
    command: &str,
    passphrase: Option<&SecretString>,
) -> Result<Value> {
    let mut exec = process::Command::new("docker");
    exec.args([
        "exec",
        "--interactive",
        &keyvault(project)?,
        "/bin/bulkhead-keyvault",
        command,
    ]);
    Ok(serde_json::from_str(&docker::capture(
        &mut exec,
        input(passphrase),
    )?)?)
}

fn keyvault(project: &str) -> Result<String> {
    docker::service_container(project, "keyvault")?
        .context("the keyvault is not running; run `bulkhead up`")
}

fn input(passphrase: Option<&SecretString>) -> &[u8] {
    passphrase.map_or(b"", |passphrase| passphrase.expose_secret().as_bytes())
}
