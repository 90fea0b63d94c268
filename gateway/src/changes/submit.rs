//! Changes that operators propose.

use std::sync::Arc;

use bulkhead_grants::{
    Change, ChangeId, Grant, GroupName, Kind, Narrowing, OperatorName, Proposal, Requester,
    SessionId,
};
use bulkhead_policy::{InForce, Policy};
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::isolator::v1::ResolveImageRequest;
use jiff::{SignedDuration, Timestamp};

use super::{Changes, raise, rows};
use crate::error::{Error, Result, cut};
use crate::peers::call;
use crate::sessions;
use crate::store::{Write, now};

/// How old a document may be when it is submitted.
const MAX_DOCUMENT_AGE: SignedDuration = SignedDuration::from_hours(1);

pub enum Source {
    Document(Box<Change>),
    Policy {
        policy: Box<Policy>,
        session: Option<SessionId>,
        reason: String,
    },
}

impl Changes {
    /// Returns nothing for a policy that is already in force.
    pub async fn submit(
        self: Arc<Self>,
        by: OperatorName,
        source: Source,
    ) -> Result<Option<pb::Change>> {
        let change = match source {
            Source::Document(change) => *change,
            Source::Policy {
                policy,
                session,
                reason,
            } => {
                let Some(proposal) = self.plan(&by, &policy).await? else {
                    return Ok(None);
                };
                let proposal = Proposal {
                    session,
                    reason,
                    ..proposal
                };
                Change::new(self.trust().await?.deployment.id, proposal)?
            }
        };
        self.hold(&by, &change).await.map(Some)
    }

    pub async fn narrow(
        self: Arc<Self>,
        by: OperatorName,
        id: ChangeId,
        narrowing: Narrowing,
    ) -> Result<pb::Change> {
        let original = rows::get(self.store.readers(), &id).await?;
        self.hold(&by, &original.change.narrowed(&narrowing)?).await
    }

    async fn plan(&self, by: &OperatorName, policy: &Policy) -> Result<Option<Proposal>> {
        let mut image_id = None;
        if let Some(name) = policy.image_name() {
            let request = ResolveImageRequest {
                name: name.to_owned(),
            };
            image_id = Some(call!(self.peers, isolator.resolve_image(request)).await?.id);
        }
        let (requester, in_force) = (
            Requester::Operator(by.clone()),
            self.in_force(policy.group()),
        );
        Ok(policy.plan(requester, image_id.as_deref(), &in_force)?)
    }

    async fn hold(&self, by: &OperatorName, change: &Change) -> Result<pb::Change> {
        let trust = self.trust().await?;
        trust
            .check_origin(change.deployment(), change.created_at())
            .map_err(|why| Error::invalid(format!("this change cannot be held: {why}")))?;
        self.expire().await?;

        let mut write = self.store.durable().await?;
        // The same bytes again are a retry, and never reopen a decision.
        if rows::find(write.sql(), change.id()).await?.is_some() {
            drop(write);
            return self.get(change.id()).await;
        }
        let original = admit(&mut write, by, change).await?;
        let repeated = raise::repeat(&mut write, change).await?;
        if repeated.is_none() {
            rows::insert(
                &mut write,
                change,
                &original,
                &self.summary(change),
                Some(by),
            )
            .await?;
        }
        write.commit().await?;
        // A narrower copy is made by someone who is already deciding.
        let is_news = repeated.is_none() && change.proposal().narrows.is_none();
        self.publish(is_news.then_some(change));
        self.get(repeated.as_ref().unwrap_or(change.id())).await
    }
}

/// Checks what a submitted change claims, and returns the id of its original.
async fn admit(write: &mut Write, by: &OperatorName, change: &Change) -> Result<String> {
    let proposal = change.proposal();
    if Timestamp::now().duration_since(change.created_at()) > MAX_DOCUMENT_AGE {
        return Err(Error::invalid(
            "this change was made over an hour ago; make it again, and check that machine's clock",
        ));
    }
    if rows::expiry(change) <= now() {
        return Err(Error::invalid(
            "every grant in this change has expired; ask for longer",
        ));
    }
    if let Some(session) = &proposal.session {
        let group = sessions::group_of(write.sql(), session).await?;
        if group.as_ref() != Some(&proposal.group) {
            return Err(Error::invalid(format!(
                "the group {} has no session {session}; list them with `bulkhead session list`",
                proposal.group
            )));
        }
    }
    let Some(wider) = &proposal.narrows else {
        if proposal.requester != Requester::Operator(by.clone()) {
            return Err(Error::Denied(format!(
                "this token is {by}'s, so the change must name {by} as its requester"
            )));
        }
        return Ok(change.id().to_string());
    };
    let wider = rows::get(write.sql(), wider).await?;
    wider.require_pending()?;
    if !is_narrowing(proposal, wider.change.proposal()) {
        return Err(Error::invalid(
            "a narrower copy may differ from its original only in fewer uses, an earlier expiry \
             or a session; submit anything else as a new change",
        ));
    }
    Ok(wider.original)
}

fn is_narrowing(copy: &Proposal, wider: &Proposal) -> bool {
    fn within<T: Ord>(copy: Option<T>, limit: Option<T>) -> bool {
        limit.is_none_or(|limit| copy.is_some_and(|copy| copy <= limit))
    }
    let no_wider = |(copy, wider): (&Grant, &Grant)| {
        copy.rule == wider.rule
            && within(copy.uses, wider.uses)
            && within(copy.expires_at, wider.expires_at)
    };
    (&copy.requester, &copy.reason) == (&wider.requester, &wider.reason)
        && (&copy.group, &copy.removes) == (&wider.group, &wider.removes)
        && (wider.session.is_none() || copy.session == wider.session)
        && copy.grants.len() == wider.grants.len()
        && copy.grants.iter().zip(&wider.grants).all(no_wider)
}

/// Reads an agent's request as the command line would. An agent cannot ask for an image, as
/// pinning one would tell it what the host has.
pub fn plan_for_agent(
    session: &SessionId,
    group: &GroupName,
    request: &bulkhead_proto::guest::v1::outbound::ChangeRequest,
    in_force: &[InForce],
) -> Result<Proposal> {
    const MAX_VALUE_BYTES: usize = 20 * 1024;

    let kind: Kind = cut(&request.kind, 64).parse()?;
    if kind == Kind::Image {
        return Err(Error::invalid("only an operator can propose an image"));
    }
    if request.value.len() > MAX_VALUE_BYTES {
        return Err(Error::invalid(format!(
            "a value is at most {MAX_VALUE_BYTES} bytes"
        )));
    }
    let value = Some(request.value.as_str()).filter(|value| !value.is_empty());
    let policy = Policy::from_flags(group.clone(), kind, value)?;
    let proposal = policy.plan(Requester::Agent(session.clone()), None, in_force)?;
    Ok(Proposal {
        reason: cut(&request.reason, Proposal::MAX_REASON_BYTES).to_owned(),
        ..proposal.ok_or_else(|| Error::invalid("that is already in force"))?
    })
}
