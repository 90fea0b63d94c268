//! `bulkhead secret`

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use bulkhead_grants::secret::{MAX_VALUE_BYTES, SealedSecret};
use bulkhead_grants::{Namespace, Origin, SecretName};
use bulkhead_proto::gateway::v1 as pb;
use secrecy::SecretString;
use serde_json::json;

use super::{App, required, when};
use crate::client::Client;
use crate::{json, output, terminal};

/// The longest value, with room for the white space around it.
const MAX_INPUT_BYTES: usize = 2 * MAX_VALUE_BYTES;

/// Store keys that the proxy adds to requests, and that no sandbox sees
#[derive(clap::Subcommand)]
pub enum Command {
    Set(Set),
    /// List secrets, and where each may be sent. Nothing shows a value
    #[command(after_help = "Example:\n  bulkhead secret list")]
    List,
    /// Destroy a secret
    #[command(after_help = "Example:\n  bulkhead secret rm github")]
    Rm {
        /// The secret's name
        name: SecretName,
    },
}

/// Store or replace a secret, read from stdin or a hidden prompt
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead secret set anthropic --host api.anthropic.com
  bulkhead secret set github --host github.com --host api.github.com < token.txt

The value is sealed here, so the gateway cannot read it. Running sessions use it at once.")]
pub struct Set {
    /// The name by which grants refer to it
    name: SecretName,
    /// Where it may be sent: a host, which means HTTPS, or an origin such as http://10.0.0.5:8000
    #[arg(long = "host", value_name = "HOST|ORIGIN", required = true)]
    origins: Vec<Origin>,
    /// Sign with this SSH key, or with this public key's private half in ssh-agent
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect().await?;
        match self {
            Self::Set(set) => set.run(app, &client).await,
            Self::List => list(app, &client).await,
            Self::Rm { name } => {
                let request = pb::DeleteSecretRequest {
                    name: name.to_string(),
                };
                output::with_progress("Destroying", client.secrets().delete_secret(request))
                    .await?;
                let json = json!({ "id": name, "name": name });
                app.report(format!("Destroyed the secret {name}."), json)
            }
        }
    }
}

impl Set {
    async fn run(mut self, app: &App, client: &Client) -> Result<()> {
        let trust = app.trust()?;
        self.origins.sort();
        self.origins.dedup();
        let value = read_value(&self.name).await?;
        let sealed = SealedSecret::seal(&app.home.trust_dir(), self.name, self.origins, &value)?;
        let (document, key) = (sealed.to_bytes(), self.key.as_deref());
        let signature = client
            .identity()
            .sign(&trust, key, Namespace::Secret, &document)?;
        let request = pb::SetSecretRequest {
            document,
            signature,
        };
        let reply = output::with_progress("Storing", client.secrets().set_secret(request)).await?;
        let stored = required(reply.into_inner().secret)?;
        let origins: Vec<_> = sealed.origins().iter().map(Origin::to_string).collect();
        let sentence = format!(
            "Set the secret {}. It may be sent only to {}.",
            sealed.name(),
            origins.join(", ")
        );
        app.report(sentence, json::secret(&stored))
    }
}

async fn read_value(name: &SecretName) -> Result<SecretString> {
    let bytes = if stdin().is_terminal() {
        terminal::ask_hidden(&format!("Value of {name} (hidden): ")).await?
    } else {
        terminal::read_stdin_up_to(MAX_INPUT_BYTES).await?
    };
    ensure!(
        bytes.len() <= MAX_INPUT_BYTES,
        "a secret has at most {MAX_VALUE_BYTES} bytes; check what was piped in"
    );
    let text = str::from_utf8(&bytes)
        .map_err(|_| anyhow!("the value is not UTF-8 text; check its file's encoding"))?;
    let value = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !value.is_empty(),
        "the value is empty; type it at the prompt, or pipe it in"
    );
    Ok(value.into())
}

async fn list(app: &App, client: &Client) -> Result<()> {
    let reply = client
        .secrets()
        .list_secrets(pb::ListSecretsRequest {})
        .await?;
    let secrets = reply.into_inner().secrets;
    if app.json {
        return output::json(&secrets.iter().map(json::secret).collect());
    }
    let rows = secrets.into_iter().map(|secret| {
        let set = when::roughly(secret.set_time);
        [secret.name, secret.set_by, set, secret.origins.join(", ")]
    });
    let if_empty = "No secrets. Add one with `bulkhead secret set`.";
    output::table(["NAME", "SET BY", "SET", "MAY BE SENT TO"], rows, if_empty)
}
