//! A change, put into words from its own bytes.

use std::collections::BTreeSet;

use anyhow::Result;
use bulkhead_client::{Checked, Progress};
use bulkhead_grants::{Change, Requester};
use bulkhead_policy::InForce;
use bulkhead_policy::describe::{self, Line, Sign};
use bulkhead_proto::gateway::v1 as pb;
use serde_json::{Value, json};

use crate::client::Client;
use crate::commands::when;
use crate::json::{self, Word};
use crate::lookup;
use crate::output::{BOLD, GREEN, PLAIN, RED, Text, YELLOW};

pub struct Review {
    pub change: Change,
    pub progress: Progress,
    pub lines: Vec<Line>,
}

impl Review {
    /// Asks the gateway for the grants that the change would replace or remove.
    pub async fn of(client: &Client, Checked { change, progress }: Checked) -> Result<Self> {
        Ok(Self {
            lines: client.describe(&change, progress.state).await?,
            change,
            progress,
        })
    }

    pub fn against(in_force: &[InForce], Checked { change, progress }: Checked) -> Self {
        Self {
            lines: describe::change(&change, in_force),
            change,
            progress,
        }
    }

    /// The requester's words come first and the effect last, so the effect is what stands above a
    /// prompt.
    pub fn text(&self) -> Text {
        let (proposal, progress) = (self.change.proposal(), &self.progress);
        let mut text = Text::default();
        text.line(BOLD, format!("Change {}", self.change.id()))
            .field("Group", &proposal.group)
            .field("Asked by", self.requester())
            .field("Made", format!("{:.0}", self.change.created_at()))
            .field("Narrows", lookup::filter(proposal.narrows.as_ref()))
            .field("State", self.state());
        if progress.state == pb::ChangeState::Pending {
            text.field("Lapses", when::roughly(progress.expire_time));
        }
        if progress.request_count > 1 {
            text.field("Asked", format!("{} times", progress.request_count));
        }
        if !proposal.reason.is_empty() {
            text.field("Reason", "in the requester's own words:")
                .wrapped(PLAIN, ["  > ", "  > "], &proposal.reason);
        }
        text.line(PLAIN, "");
        for line in &self.lines {
            match line.sign {
                Sign::Adds => text.wrapped(GREEN, ["+ ", "    "], &line.text),
                Sign::Removes => text.wrapped(RED, ["- ", "    "], &line.text),
            };
        }
        for warning in describe::warnings(&self.change) {
            text.wrapped(YELLOW, ["warning: ", "    "], &warning);
        }
        text
    }

    pub fn json(&self) -> Value {
        let (proposal, progress) = (self.change.proposal(), &self.progress);
        let (requester_kind, requester) = match &proposal.requester {
            Requester::Operator(name) => (pb::RequesterKind::Operator, name.as_str()),
            Requester::Agent(session) => (pb::RequesterKind::Agent, session.as_str()),
            Requester::Refusal(session) => (pb::RequesterKind::Refusal, session.as_str()),
        };
        let kinds: BTreeSet<_> = proposal
            .grants
            .iter()
            .map(|grant| grant.rule.kind())
            .collect();
        json!({
            "id": self.change.id(),
            "state": progress.state.word(),
            "group": proposal.group,
            "session_id": lookup::filter(proposal.session.as_ref()),
            "kinds": kinds,
            "summary": self.lines.iter().map(Line::to_string).collect::<Value>(),
            "warnings": describe::warnings(&self.change),
            "requester_kind": requester_kind.word(),
            "requester": requester,
            "reason": proposal.reason,
            "create_time": self.change.created_at(),
            "expire_time": json::time(progress.expire_time),
            "request_count": progress.request_count,
            "approved_by": progress.approved_by,
            "quorum": progress.quorum,
            "decided_by": progress.decided_by,
            "decide_time": json::time(progress.decide_time),
            "document": String::from_utf8_lossy(self.change.bytes()),
        })
    }

    pub fn requester(&self) -> String {
        match &self.change.proposal().requester {
            Requester::Operator(name) => name.to_string(),
            Requester::Agent(session) => format!("the agent in session {session}"),
            Requester::Refusal(session) => format!("a blocked request of session {session}"),
        }
    }

    pub fn state(&self) -> String {
        let progress = &self.progress;
        let (state, approvers) = (progress.state.text(), progress.approved_by.join(", "));
        match progress.state {
            pb::ChangeState::Pending if !approvers.is_empty() => {
                let (have, need) = (progress.approved_by.len(), progress.quorum);
                format!("pending, with {have} of {need} approvals ({approvers})")
            }
            pb::ChangeState::Approved if !approvers.is_empty() => {
                format!("approved by {approvers}")
            }
            _ if !progress.decided_by.is_empty() => format!("{state} by {}", progress.decided_by),
            _ => state,
        }
    }
}
