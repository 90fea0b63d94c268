//! `bulkhead change approve`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulkhead_client::{Checked, Progress};
use bulkhead_grants::{ChangeId, Namespace, Narrowing};
use bulkhead_policy::units::parse_duration;
use bulkhead_proto::gateway::v1 as pb;

use super::submit::hold;
use crate::client::Client;
use crate::commands::{App, required};
use crate::json::Word;
use crate::lookup::Prefix;
use crate::review::Review;
use crate::{output, terminal};

/// Sign a change, or a narrower copy of it
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead change approve 3fa9
  bulkhead change approve 3fa9 --once
  bulkhead change approve 3fa9 --for 1h --session

On a terminal it shows the change and asks. With no terminal, or with --yes, it does not ask, and
takes only a whole id.")]
pub struct Approve {
    /// A change's id, or its start
    id: Prefix,
    /// Make each grant good for one request
    #[arg(long)]
    once: bool,
    /// Make each grant good for this many requests
    #[arg(long, value_name = "N", conflicts_with = "once")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    uses: Option<u64>,
    /// End the grants this long from now, such as 1h
    #[arg(long = "for", visible_alias = "expires", value_name = "DURATION")]
    #[arg(value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Grant it to one session alone [default: the one that asked]
    #[arg(long, value_name = "ID")]
    session: Option<Option<Prefix>>,
    /// Sign with this SSH key, or with this public key's private half in ssh-agent
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Approve without asking
    #[arg(long, short)]
    yes: bool,
}

impl Approve {
    pub async fn run(self, app: &App, client: &Client) -> Result<()> {
        // A gateway can grind out a document for a short prefix, so someone must read that one.
        let prompts = !self.yes && terminal::can_prompt();
        ensure!(
            prompts || self.id.whole::<ChangeId>().is_some(),
            "without a prompt, approve takes a whole id; `bulkhead change pending` prints them"
        );
        let id = self.id.change(client).await?;
        let asked = client.change(&id).await?;
        ensure!(
            asked.progress.state == pb::ChangeState::Pending,
            "change {id} is {}, not pending; see `bulkhead change pending`",
            asked.progress.state.text()
        );

        let narrowing = self.narrowing(client, &asked).await?;
        let is_copy = narrowing != Narrowing::default();
        let chosen = if is_copy {
            narrow(&asked.change, &narrowing)?
        } else {
            asked
        };
        let review = Review::of(client, chosen).await?;
        if prompts || !app.json {
            review.text().note();
        }
        if prompts {
            let agreed = terminal::confirm("Approve this change?").await?;
            ensure!(
                agreed,
                "nothing was signed, and change {id} is still pending"
            );
        }
        let review = sign(app, client, review, is_copy, self.key.as_deref()).await?;
        app.report(outcome(&review), review.json())
    }

    async fn narrowing(&self, client: &Client, asked: &Checked) -> Result<Narrowing> {
        let session = match &self.session {
            None => None,
            Some(Some(prefix)) => Some(prefix.session(client).await?),
            Some(None) => {
                let session = asked.change.proposal().requester.session().cloned();
                Some(session.context("no session asked for this change; name one: --session ID")?)
            }
        };
        Ok(Narrowing {
            uses: self.once.then_some(1).or(self.uses),
            duration: self.duration,
            session,
        })
    }
}

/// A narrower copy, which the gateway has not seen yet.
pub fn narrow(change: &bulkhead_grants::Change, narrowing: &Narrowing) -> Result<Checked> {
    Ok(Checked {
        change: change.narrowed(narrowing)?,
        progress: Progress {
            state: pb::ChangeState::Pending,
            ..Default::default()
        },
    })
}

/// Signs the very bytes that were reviewed. A copy is submitted only once it has been signed, so
/// a key that fails leaves nothing behind.
pub async fn sign(
    app: &App,
    client: &Client,
    review: Review,
    is_copy: bool,
    key: Option<&Path>,
) -> Result<Review> {
    let (change, trust) = (&review.change, app.trust()?);
    let id = change.id();
    let sound = trust.check_origin(change.deployment(), change.created_at());
    sound.with_context(|| format!("cannot approve change {id}"))?;
    let identity = client.identity();
    let signature = identity.sign(&trust, key, Namespace::Change, change.bytes())?;
    if is_copy {
        let held = hold(client, change).await?.change;
        ensure!(
            held.id() == id,
            "a copy this narrow is already pending; approve that: bulkhead change approve {}",
            held.id()
        );
    }
    let request = pb::ApproveChangeRequest {
        id: id.to_string(),
        signature,
    };
    let mut changes = client.changes();
    let reply = output::with_progress("Approving", changes.approve_change(request)).await?;
    let progress = client
        .check(id, required(reply.into_inner().change)?)?
        .progress;
    Ok(Review { progress, ..review })
}

pub fn outcome(review: &Review) -> String {
    let id = review.change.id();
    match review.progress.state {
        pb::ChangeState::Approved => format!("Approved change {id}."),
        pb::ChangeState::Pending => format!(
            "Signed. It is {}; the next approver runs: bulkhead change approve {id}",
            review.state()
        ),
        _ => format!("Signed change {id}, but it is {}.", review.state()),
    }
}
