//! `bulkhead operator`. It edits the host's files: the gateway has no say in who is trusted.

mod add;
mod roster;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use bulkhead_grants::OperatorName;
use bulkhead_mesh::layout::remove_if_present;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use ssh_key::HashAlg;

use self::roster::Roster;
use super::{App, grant};
use crate::identity::{DEFAULT_FILE, Identity};
use crate::{exit, output, terminal};

/// A gateway that is down or hostile must not hold up the removal of a key.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(5);

/// Manage who may use this deployment and who may approve. Run it on the host
#[derive(clap::Subcommand)]
pub enum Command {
    Add(add::Add),
    /// List operators and approvers
    #[command(after_help = "Example:\n  bulkhead operator list")]
    List,
    /// Revoke an operator's token and keys, and delete their folder here
    #[command(after_help = "\
Example:
  bulkhead operator rm bob

Grants that fall below the quorum without their signature are suspended.")]
    Rm {
        /// The operator's name
        name: OperatorName,
        /// Do not ask before suspending grants
        #[arg(long, short)]
        yes: bool,
    },
    /// Print an operator's token, or replace it
    #[command(after_help = "\
Examples:
  bulkhead operator token
  bulkhead operator token bob --rotate")]
    Token {
        /// Whose token [default: yours]
        name: Option<OperatorName>,
        /// Make a new token. The old one stops working
        #[arg(long)]
        rotate: bool,
    },
    /// Show or set how many people must approve each change
    #[command(after_help = "\
Example:
  bulkhead operator quorum 2

Grants with fewer signatures than the new quorum are suspended.")]
    Quorum {
        /// The new quorum
        #[arg(value_name = "N", value_parser = parse_quorum)]
        quorum: Option<NonZeroUsize>,
        /// Do not ask before suspending grants
        #[arg(long, short)]
        yes: bool,
    },
}

fn parse_quorum(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse()
        .map_err(|_| "a quorum is a whole number from 1")
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Add(add) => add.run(app),
            Self::List => list(app),
            Self::Rm { name, yes } => remove(app, &name, yes).await,
            Self::Token { name, rotate } => token(app, name, rotate),
            Self::Quorum {
                quorum: Some(quorum),
                yes,
            } => set_quorum(app, quorum, yes).await,
            Self::Quorum { quorum: None, .. } => {
                let quorum = app.trust()?.deployment.quorum;
                app.report(quorum, json!({ "quorum": quorum }))
            }
        }
    }
}

fn list(app: &App) -> Result<()> {
    let roster = Roster::lock(&app.home)?;
    let (approvers, local) = (roster.approvers()?, Identity::local_names(&app.home)?);
    let mut names: BTreeSet<_> = roster.keys().map(|(name, _)| name).collect();
    names.extend(roster.operators.iter().map(|(name, _)| name.clone()));
    let fingerprints = |name: &OperatorName| -> Vec<String> {
        let keys = roster.keys().filter(|(owner, _)| owner == name);
        keys.map(|(_, key)| key.fingerprint(HashAlg::Sha256).to_string())
            .collect()
    };
    if app.json {
        let person = |name: &OperatorName| {
            json!({
                "id": name,
                "name": name,
                "role": roster.role(name),
                "approver": approvers.contains(name),
                "local": local.contains(name),
                "keys": fingerprints(name),
            })
        };
        return output::json(&names.iter().map(person).collect());
    }
    let word = |yes: bool| if yes { "yes" } else { "no" }.to_owned();
    let rows = names.iter().map(|name| {
        [
            name.to_string(),
            roster
                .role(name)
                .map(|role| role.to_string())
                .unwrap_or_default(),
            word(approvers.contains(name)),
            word(local.contains(name)),
            fingerprints(name).join(", "),
        ]
    });
    output::table(
        ["NAME", "ROLE", "APPROVER", "LOCAL", "KEYS"],
        rows,
        "No operators.",
    )
}

async fn remove(app: &App, name: &OperatorName, yes: bool) -> Result<()> {
    let mut roster = Roster::lock(&app.home)?;
    let before = roster.people_who_approve()?;
    let (had_token, had_keys) = (roster.operators.remove(name), roster.remove_keys(name));
    ensure!(
        had_token || had_keys,
        "there is no operator {name}; see `bulkhead operator list`"
    );
    let (left, quorum) = (roster.people_who_approve()?, roster.deployment.quorum.get());
    ensure!(
        left == before || left > 0,
        "{name} is the last approver; first add another with `bulkhead operator add`"
    );
    ensure!(
        left == before || left >= quorum,
        "the quorum is {quorum}, and only {left} could approve without {name}; \
         first add an approver, or lower it with `bulkhead operator quorum {left}`"
    );
    let suspended = if had_keys {
        confirm_suspensions(app, &roster, yes).await?
    } else {
        json!([])
    };

    roster.save_approvers()?;
    roster.save_operators()?;
    if Identity::default_name(&app.home).as_ref() == Some(name) {
        remove_if_present(&app.home.operators_dir().join(DEFAULT_FILE))?;
    }
    let dir = app.home.operator_dir(name);
    match fs::remove_dir_all(&dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        removed => removed.with_context(|| format!("cannot delete {}", dir.display()))?,
    }
    let json = json!({ "id": name, "name": name, "suspended": suspended });
    app.report(format!("Removed {name}."), json)
}

fn token(app: &App, name: Option<OperatorName>, rotate: bool) -> Result<()> {
    let identity = || Identity::find(&app.home, name.as_ref().or(app.by.as_ref()));
    let name = match &name {
        Some(name) => name.clone(),
        None => identity()?.name().clone(),
    };
    if rotate {
        let mut roster = Roster::lock(&app.home)?;
        let role = roster.role(&name);
        let role = role.with_context(|| {
            format!("there is no operator {name}; add one with `bulkhead operator add {name}`")
        })?;
        add::issue_token(&app.home, &mut roster, &name, role)?;
    }
    let token = identity()?.token()?;
    let token = token.expose_secret();
    app.report(token, json!({ "id": name, "name": name, "token": token }))
}

async fn set_quorum(app: &App, quorum: NonZeroUsize, yes: bool) -> Result<()> {
    let mut roster = Roster::lock(&app.home)?;
    let people = roster.people_who_approve()?;
    ensure!(
        quorum.get() <= people,
        "a quorum of {quorum} is more than the {people} who can approve; \
         first add approvers with `bulkhead operator add`"
    );
    let before = std::mem::replace(&mut roster.deployment.quorum, quorum);
    let suspended = if quorum > before {
        confirm_suspensions(app, &roster, yes).await?
    } else {
        json!([])
    };
    roster.save_deployment()?;
    let json = json!({ "quorum": quorum, "suspended": suspended });
    app.report(format!("The quorum is {quorum}."), json)
}

/// Says which grants an unsaved edit would suspend, and on a terminal asks whether to go on. It
/// returns their ids, or null if the gateway could not say.
async fn confirm_suspensions(app: &App, edited: &Roster, yes: bool) -> Result<Value> {
    let found = tokio::time::timeout(GATEWAY_TIMEOUT, below_quorum(app, edited)).await;
    let grants = match found.context("the gateway did not answer").flatten() {
        Ok(grants) => grants,
        Err(error) => {
            let why = exit::message(&error);
            output::warning(format!("cannot tell which grants this suspends: {why}"));
            return Ok(Value::Null);
        }
    };
    if !grants.is_empty() {
        output::warning(
            "these grants fall below the quorum and will be suspended; submit them again:",
        );
        for listed in &grants {
            let (id, group) = (listed.short_id(), &listed.grant.group);
            output::note(format!("  {id}  {group}  {}", listed.summary()));
        }
        let agreed = yes || !terminal::can_prompt() || terminal::confirm("Go on?").await?;
        ensure!(agreed, "nothing was changed");
    }
    Ok(grants.iter().map(|listed| json!(listed.id)).collect())
}

async fn below_quorum(app: &App, edited: &Roster) -> Result<Vec<grant::Listed>> {
    let client = app.connect_to_review().await?;
    let approvers = edited.approvers()?;
    let mut grants = grant::read(&client, Default::default()).await?;
    grants.retain(|listed| {
        let signed = |name: &&OperatorName| listed.approved_by.contains(&name.to_string());
        approvers.iter().filter(signed).count() < edited.deployment.quorum.get()
    });
    Ok(grants)
}
