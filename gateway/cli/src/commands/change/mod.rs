//! `bulkhead change`

pub(super) mod approve;
pub(super) mod submit;
mod watch;

use anyhow::Result;
use bulkhead_grants::text::excerpt;
use bulkhead_grants::{ChangeId, GroupName};
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::time::to_proto;

use super::{App, required, when};
use crate::client::Client;
use crate::lookup::{self, Prefix};
use crate::output::{self, BOLD, DIM, PLAIN, Text};
use crate::review::Review;

/// How much of each change a listing shows.
const LISTED_LINES: usize = 4;
const LISTED_CHARS: usize = 110;

/// Propose grants, and decide what was proposed
#[derive(clap::Subcommand)]
pub enum Command {
    Submit(submit::Submit),
    /// List the changes that wait for a decision, newest first
    #[command(after_help = "Example:\n  bulkhead change pending --group dev-agent")]
    Pending(Filter),
    /// Show what a change adds and removes, and its risks
    #[command(after_help = "\
Examples:
  bulkhead change show 3fa9
  bulkhead change show 3fa9 --document > change.json")]
    Show {
        /// A change's id, or its start
        id: Prefix,
        /// Print the document that an approval signs
        #[arg(long)]
        document: bool,
    },
    Approve(approve::Approve),
    /// Refuse a pending change for good
    #[command(after_help = "Example:\n  bulkhead change reject 3fa9")]
    Reject {
        /// A change's id, or its start
        id: Prefix,
    },
    /// List changes in every state, newest first
    #[command(after_help = "Example:\n  bulkhead change history --group dev-agent --last 10")]
    History {
        #[command(flatten)]
        filter: Filter,
        /// List only the newest N
        #[arg(long, value_name = "N", default_value_t = 100)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        last: u32,
    },
    Watch(watch::Watch),
}

#[derive(clap::Args)]
pub struct Filter {
    /// Only this group's
    #[arg(long, short)]
    group: Option<GroupName>,
    /// Only those that this session asked for, or that its blocked requests raised
    #[arg(long, value_name = "ID")]
    session: Option<Prefix>,
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect_to_review().await?;
        match self {
            Self::Submit(submit) => submit.run(app, &client).await,
            Self::Approve(approve) => approve.run(app, &client).await,
            Self::Watch(watch) => watch.run(app, &client).await,
            Self::Pending(filter) => {
                let pending = list(&client, filter, pb::ChangeState::Pending, usize::MAX).await?;
                print_list(app, &pending, "No changes are pending.")
            }
            Self::History { filter, last } => {
                let all =
                    list(&client, filter, pb::ChangeState::Unspecified, last as usize).await?;
                print_list(app, &all, "No changes.")
            }
            Self::Show { id, document } => {
                let checked = client.change(&id.change(&client).await?).await?;
                if document {
                    return output::json_text(str::from_utf8(checked.change.bytes())?);
                }
                let review = Review::of(&client, checked).await?;
                if app.json {
                    return output::json(&review.json());
                }
                review.text().print()
            }
            Self::Reject { id } => {
                let id = id.change(&client).await?;
                let rejected = client.check(&id, reject(&client, &id).await?)?;
                app.report(
                    format!("Rejected change {id}."),
                    Review::against(&[], rejected).json(),
                )
            }
        }
    }
}

async fn reject(client: &Client, id: &ChangeId) -> Result<pb::Change> {
    let request = pb::RejectChangeRequest { id: id.to_string() };
    let reply = client.changes().reject_change(request).await?;
    required(reply.into_inner().change)
}

async fn list(
    client: &Client,
    filter: Filter,
    state: pb::ChangeState,
    limit: usize,
) -> Result<Vec<Review>> {
    let request = pb::ListChangesRequest {
        state: state.into(),
        group: lookup::filter(filter.group.as_ref()),
        session_id: lookup::session_filter(client, filter.session.as_ref()).await?,
        ..Default::default()
    };
    let mut reviews = Vec::new();
    for record in lookup::changes(client, request, limit).await? {
        let checked = client.check(&record.id.parse()?, record)?;
        reviews.push(Review::of(client, checked).await?);
    }
    Ok(reviews)
}

/// Ids are whole, since that is what `approve` takes when it cannot prompt.
fn print_list(app: &App, reviews: &[Review], if_empty: &str) -> Result<()> {
    if app.json {
        return output::json(&reviews.iter().map(Review::json).collect());
    }
    if reviews.is_empty() {
        output::note(if_empty);
    }
    let mut text = Text::default();
    for (index, review) in reviews.iter().enumerate() {
        if index > 0 {
            text.line(PLAIN, "");
        }
        let (group, state) = (&review.change.proposal().group, review.state());
        let age = when::roughly(Some(to_proto(review.change.created_at())));
        text.line(BOLD, review.change.id()).line(
            DIM,
            format!("  {group}: {state}; asked {age} by {}", review.requester()),
        );
        for line in review.lines.iter().take(LISTED_LINES) {
            text.line(
                PLAIN,
                format!("  {}", excerpt(&line.to_string(), LISTED_CHARS)),
            );
        }
        if review.lines.len() > LISTED_LINES {
            text.line(
                PLAIN,
                format!("  and {} more", review.lines.len() - LISTED_LINES),
            );
        }
        for warning in bulkhead_policy::describe::warnings(&review.change) {
            text.line(output::YELLOW, format!("  warning: {warning}"));
        }
    }
    text.print()
}
