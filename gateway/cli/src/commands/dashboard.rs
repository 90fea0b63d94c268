//! `bulkhead dashboard`

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use bulkhead_dashboard::{Gateway, LoginKey, Signer};
use bulkhead_grants::{Change, Namespace, Trust, random};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use tokio::net::TcpListener;

use super::App;
use crate::identity::Identity;
use crate::output;
use crate::signals::Signals;

/// Serve the dashboard as you, so that it can also approve, reject, revoke and stop
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead dashboard
  bulkhead dashboard --port 8790 --by bob

It prints a login link, which signs with your key until you end this command.")]
pub struct Dashboard {
    /// Listen on this port of 127.0.0.1 [default: a free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Sign with this SSH key, or with this public key's private half in ssh-agent
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Dashboard {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect().await?;
        let (gateway, identity) = (Gateway::clone(&client), client.identity().clone());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port.unwrap_or(0))).await;
        let listener =
            listener.map_err(|why| anyhow!("cannot listen: {why}; choose another --port"))?;
        let port = listener.local_addr()?.port();

        let login = SecretString::from(hex::encode(random::<32>()));
        let name = identity.name().clone();
        let operator = Operator {
            identity,
            key: self.key,
            trust_dir: app.home.trust_dir(),
        };
        let dashboard = bulkhead_dashboard::Dashboard {
            gateway,
            login: LoginKey::new(&login)?,
            port,
            signer: Some(Arc::new(operator)),
        };
        let mut signals = Signals::catch()?;
        let link = format!("http://127.0.0.1:{port}/#key={}", login.expose_secret());
        app.report(&link, json!({ "dashboard": link }))?;
        output::note(format!(
            "Whoever has this link can approve as {name}, until you press Ctrl-C."
        ));
        tokio::select! {
            () = bulkhead_dashboard::serve(listener, dashboard.router()) => {}
            _ = signals.next() => {}
        }
        Ok(())
    }
}

struct Operator {
    identity: Identity,
    key: Option<PathBuf>,
    trust_dir: PathBuf,
}

impl Signer for Operator {
    /// The host's files are read each time, since the approvers may have changed.
    fn sign(&self, change: &Change) -> Result<String> {
        let trust = Trust::load(&self.trust_dir)?;
        let sound = trust.check_origin(change.deployment(), change.created_at());
        sound.with_context(|| format!("cannot approve change {}", change.id()))?;
        let key = self.key.as_deref();
        self.identity
            .sign(&trust, key, Namespace::Change, change.bytes())
    }
}
