//! `bulkhead change watch`

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bulkhead_grants::{ChangeId, Narrowing};
use bulkhead_proto::gateway::v1 as pb;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::{Filter, approve, reject};
use crate::client::Client;
use crate::commands::{App, required};
use crate::output::{self, DIM, Text};
use crate::review::Review;
use crate::terminal::{self, Mode};
use crate::{exit, lookup};

/// A change is on screen for this long before a key counts, so that a second tap meant for the
/// last change cannot decide it.
const SETTLE_TIME: Duration = Duration::from_millis(500);
const MAX_QUEUED: usize = 1024;

/// Decide changes as they arrive, with one key each
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  bulkhead change watch --group dev-agent

Keys: a approves, o approves for one request, r rejects, s skips, q quits.")]
pub struct Watch {
    #[command(flatten)]
    filter: Filter,
    /// Sign with this SSH key, or with this public key's private half in ssh-agent
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Approve,
    Once,
    Reject,
    Skip,
    Quit,
}

impl Watch {
    /// One change at a time. Arrivals wait in a queue until a key has dealt with the one on
    /// screen, even if someone else has decided that one meanwhile.
    pub async fn run(self, app: &App, client: &Client) -> Result<()> {
        ensure!(
            terminal::can_prompt(),
            "watch is a prompt for a terminal; in a script use `bulkhead change pending --json`"
        );
        let request = pb::WatchChangesRequest {
            group: lookup::filter(self.filter.group.as_ref()),
            session_id: lookup::session_filter(client, self.filter.session.as_ref()).await?,
        };
        let frames = client.changes().watch_changes(request).await?;
        let (arrivals, mut queue) = mpsc::channel(MAX_QUEUED);
        let listener = tokio::spawn(listen(frames.into_inner(), arrivals));

        let mut shown = BTreeSet::new();
        let mut waiting = Text::default();
        waiting
            .line(DIM, "Waiting for changes. Ctrl-C quits.")
            .note();
        while let Some(id) = queue.recv().await {
            if !shown.insert(id.clone()) {
                continue;
            }
            let asked = client.change(&id).await?;
            if asked.progress.state != pb::ChangeState::Pending {
                continue;
            }
            let review = Review::of(client, asked).await?;
            let choice = choose(&review).await?;
            if choice == Choice::Quit {
                return Ok(());
            }
            match self.act(app, client, review, choice, &mut shown).await {
                Ok(outcome) => output::line(outcome)?,
                Err(error) => output::error(exit::message(&error)),
            }
            if queue.is_empty() {
                waiting.note();
            }
        }
        listener.await??;
        bail!("the gateway ended the watch; check it with `bulkhead status`")
    }

    async fn act(
        &self,
        app: &App,
        client: &Client,
        review: Review,
        choice: Choice,
        shown: &mut BTreeSet<ChangeId>,
    ) -> Result<String> {
        let (id, key) = (review.change.id(), self.key.as_deref());
        let signed = match choice {
            Choice::Skip | Choice::Quit => return Ok(format!("Skipped change {id}.")),
            Choice::Reject => {
                reject(client, id).await?;
                return Ok(format!("Rejected change {id}."));
            }
            Choice::Approve => approve::sign(app, client, review, false, key).await?,
            Choice::Once => {
                let once = Narrowing {
                    uses: Some(1),
                    ..Default::default()
                };
                let copy = Review::against(&[], approve::narrow(&review.change, &once)?);
                shown.insert(copy.change.id().clone());
                approve::sign(app, client, copy, true, key).await?
            }
        };
        Ok(approve::outcome(&signed))
    }
}

async fn listen(
    mut frames: Streaming<pb::WatchChangesResponse>,
    arrivals: mpsc::Sender<ChangeId>,
) -> Result<()> {
    while let Some(frame) = frames.message().await? {
        let change = required(frame.change)?;
        if change.state() == pb::ChangeState::Pending {
            arrivals.send(change.id.parse()?).await?;
        }
    }
    Ok(())
}

async fn choose(review: &Review) -> Result<Choice> {
    let grants = &review.change.proposal().grants;
    let countable = !grants.is_empty() && grants.iter().all(|grant| grant.rule.kind().is_way_out());
    let once = if countable { "[o]nce, " } else { "" };
    let question = format!("[a]pprove, {once}[r]eject, [s]kip, [q]uit? ");

    let _keys = Mode::keys()?;
    output::note("");
    review.text().note();
    tokio::time::sleep(SETTLE_TIME).await;
    loop {
        // Only a lone letter counts: an arrow key or a paste may hold one among its bytes.
        let typed = terminal::ask(&question).await?;
        output::note("");
        return Ok(match typed.trim_ascii() {
            b"a" => Choice::Approve,
            b"o" if countable => Choice::Once,
            b"r" => Choice::Reject,
            b"s" => Choice::Skip,
            b"q" | b"\x04" => Choice::Quit,
            _ if typed.is_empty() => Choice::Quit,
            _ => continue,
        });
    }
}
