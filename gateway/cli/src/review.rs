//! Reads changes from their own bytes. The gateway is believed about how far a change has come,
//! and never about what it holds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use bulkhead_grants::{Change, ChangeId, DeploymentId, GrantId, GroupName, Requester};
use bulkhead_policy::InForce;
use bulkhead_policy::describe::{self, Line, Sign};
use bulkhead_proto::gateway::v1 as pb;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::client::Client;
use crate::commands::{required, when};
use crate::json::{self, Word};
use crate::lookup;
use crate::output::{BOLD, GREEN, PLAIN, RED, Text, YELLOW};

const CONCURRENT_FETCHES: usize = 16;

/// A change whose bytes have the expected id and are for this deployment.
pub struct Checked {
    pub change: Change,
    pub progress: Progress,
}

/// What only the gateway can know.
#[derive(Default)]
pub struct Progress {
    pub state: pb::ChangeState,
    pub approved_by: Vec<String>,
    pub quorum: u32,
    pub request_count: u64,
    pub expire_time: Option<prost_types::Timestamp>,
    pub decided_by: String,
    pub decide_time: Option<prost_types::Timestamp>,
}

/// A change, put into words.
pub struct Review {
    pub change: Change,
    pub progress: Progress,
    pub lines: Vec<Line>,
}

pub struct Reader<'a> {
    pub client: &'a Client,
    pub deployment: &'a DeploymentId,
}

impl Reader<'_> {
    pub async fn fetch(&self, id: &ChangeId) -> Result<Checked> {
        let request = pb::GetChangeRequest { id: id.to_string() };
        let reply = self.client.changes().get_change(request).await?;
        self.check(id, required(reply.into_inner().change)?)
    }

    /// The one way in. The gateway's own reading of the document is dropped here.
    pub fn check(&self, id: &ChangeId, record: pb::Change) -> Result<Checked> {
        ensure!(
            ChangeId::of(&record.document) == *id,
            "the gateway sent another document in place of change {id}, so it may be \
             compromised; approve nothing, and stop it with `bulkhead down`"
        );
        let state = record.state();
        let change = Change::parse(record.document).with_context(|| format!("change {id}"))?;
        ensure!(
            change.deployment() == self.deployment,
            "change {id} was made for another deployment; check BULKHEAD_HOME"
        );
        let progress = Progress {
            state,
            approved_by: record.approved_by,
            quorum: record.quorum,
            request_count: record.request_count,
            expire_time: record.expire_time,
            decided_by: record.decided_by,
            decide_time: record.decide_time,
        };
        Ok(Checked { change, progress })
    }

    /// Describes a change. One that is pending is also compared with what is in force.
    pub async fn review(&self, checked: Checked) -> Result<Review> {
        let proposal = checked.change.proposal();
        let replaces = proposal
            .grants
            .iter()
            .any(|grant| grant.rule.kind().is_setting());
        let mut known = Vec::new();
        if replaces && checked.progress.state == pb::ChangeState::Pending {
            known = self.in_force(&proposal.group).await?;
        }
        known.extend(
            self.grants(&proposal.group, proposal.removes.clone())
                .await?,
        );
        Ok(checked.against(&known))
    }

    pub async fn in_force(&self, group: &GroupName) -> Result<Vec<InForce>> {
        let filter = pb::ListGrantsRequest {
            group: group.to_string(),
            ..Default::default()
        };
        let listed = match lookup::grants(self.client, filter).await {
            // The group is new.
            Err(error) if is_not_found(&error) => Vec::new(),
            listed => listed?,
        };
        let ids: Result<_, _> = listed.iter().map(|grant| grant.id.parse()).collect();
        self.grants(group, ids?).await
    }

    /// The changes that hold these grants, less any that the gateway does not have.
    pub async fn changes_of(&self, grants: &[GrantId]) -> Result<BTreeMap<ChangeId, Checked>> {
        let ids: BTreeSet<_> = grants.iter().map(|grant| &grant.change).collect();
        let fetches = stream::iter(ids).map(async |id| match self.fetch(id).await {
            Err(error) if is_not_found(&error) => Ok(None),
            fetched => fetched.map(|checked| Some((id.clone(), checked))),
        });
        let fetched: Vec<_> = fetches.buffered(CONCURRENT_FETCHES).try_collect().await?;
        Ok(fetched.into_iter().flatten().collect())
    }

    async fn grants(&self, group: &GroupName, ids: Vec<GrantId>) -> Result<Vec<InForce>> {
        let changes = self.changes_of(&ids).await?;
        let read = |id: GrantId| {
            let proposal = changes.get(&id.change)?.change.proposal();
            let grant = proposal.grants.get(id.index)?.clone();
            let session = proposal.session.clone();
            (proposal.group == *group).then_some(InForce { id, session, grant })
        };
        Ok(ids.into_iter().filter_map(read).collect())
    }
}

fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(Status::code) == Some(Code::NotFound)
}

impl Checked {
    pub fn against(self, in_force: &[InForce]) -> Review {
        Review {
            lines: describe::change(&self.change, in_force),
            change: self.change,
            progress: self.progress,
        }
    }
}

impl Review {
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
