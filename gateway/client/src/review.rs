//! Reads changes from their own bytes. The gateway is believed about how far a change has come,
//! and never about what it holds.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_grants::{Change, ChangeId, GrantId, GroupName, Invalid};
use bulkhead_policy::InForce;
use bulkhead_policy::describe::{self, Line};
use bulkhead_proto::gateway::v1 as pb;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Code, Status};

use crate::{Gateway, PAGE_SIZE, pages, required};

const CONCURRENT_FETCHES: usize = 16;

type Result<T> = std::result::Result<T, Status>;

/// A change whose bytes have the expected id.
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

impl Gateway {
    pub async fn change(&self, id: &ChangeId) -> Result<Checked> {
        let request = pb::GetChangeRequest { id: id.to_string() };
        let reply = self.changes().get_change(request).await?;
        self.check(id, required(reply.into_inner().change)?)
    }

    /// The one way in. The gateway's own reading of the document is dropped here.
    pub fn check(&self, id: &ChangeId, record: pb::Change) -> Result<Checked> {
        if ChangeId::of(&record.document) != *id {
            return Err(Status::data_loss(format!(
                "the gateway sent another document in place of change {id}, so it may be \
                 compromised; approve nothing, and stop it with `bulkhead down`"
            )));
        }
        let state = record.state();
        let change = Change::parse(record.document)
            .map_err(|why| Status::data_loss(format!("change {id}: {why}")))?;
        if self
            .deployment
            .iter()
            .any(|ours| ours != change.deployment())
        {
            return Err(Status::failed_precondition(format!(
                "change {id} was made for another deployment; check BULKHEAD_HOME"
            )));
        }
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

    /// What a change adds and removes. One that is pending is also compared with what is in force.
    pub async fn describe(&self, change: &Change, state: pb::ChangeState) -> Result<Vec<Line>> {
        let proposal = change.proposal();
        let mut kinds = proposal.grants.iter().map(|grant| grant.rule.kind());
        let mut known = Vec::new();
        if state == pb::ChangeState::Pending && kinds.any(|kind| kind.is_setting()) {
            known = self.in_force(&proposal.group).await?;
        }
        let removed = self.grants_of(&proposal.group, proposal.removes.clone());
        known.extend(removed.await?);
        Ok(describe::change(change, &known))
    }

    /// A group that does not exist yet has nothing in force.
    pub async fn in_force(&self, group: &GroupName) -> Result<Vec<InForce>> {
        let filter = pb::ListGrantsRequest {
            group: group.to_string(),
            ..Default::default()
        };
        let listed = found(self.list_grants(filter).await)?.unwrap_or_default();
        let malformed = |why: Invalid| Status::data_loss(why.to_string());
        let ids = listed
            .iter()
            .map(|grant| grant.id.parse().map_err(malformed));
        let ids = ids.collect::<Result<_>>()?;
        self.grants_of(group, ids).await
    }

    /// Grants as the gateway has them. [`Self::read_grants`] says what they really allow.
    pub async fn list_grants(&self, filter: pb::ListGrantsRequest) -> Result<Vec<pb::Grant>> {
        let fetch = |page_token| {
            let request = pb::ListGrantsRequest {
                page_size: PAGE_SIZE,
                page_token,
                ..filter.clone()
            };
            async move {
                let page = self.changes().list_grants(request).await?.into_inner();
                Ok((page.grants, page.next_page_token))
            }
        };
        pages(usize::MAX, fetch).await
    }

    /// Each grant as its change has it, less those of changes that the gateway does not have.
    pub async fn read_grants(&self, ids: Vec<GrantId>) -> Result<Vec<(GroupName, InForce)>> {
        let changes = self.changes_of(&ids).await?;
        let read = |id: GrantId| {
            let proposal = changes.get(&id.change)?.change.proposal();
            let grant = proposal.grants.get(id.index)?.clone();
            let session = proposal.session.clone();
            Some((proposal.group.clone(), InForce { id, session, grant }))
        };
        Ok(ids.into_iter().filter_map(read).collect())
    }

    /// The changes that hold these grants, less any that the gateway does not have.
    pub async fn changes_of(&self, grants: &[GrantId]) -> Result<BTreeMap<ChangeId, Checked>> {
        let ids: BTreeSet<_> = grants.iter().map(|grant| grant.change.clone()).collect();
        let fetches = stream::iter(ids).map(|id| async move {
            let checked = found(self.change(&id).await)?;
            Result::Ok(checked.map(|checked| (id, checked)))
        });
        let fetched: Vec<_> = fetches.buffered(CONCURRENT_FETCHES).try_collect().await?;
        Ok(fetched.into_iter().flatten().collect())
    }

    async fn grants_of(&self, group: &GroupName, ids: Vec<GrantId>) -> Result<Vec<InForce>> {
        let grants = self.read_grants(ids).await?.into_iter();
        Ok(grants
            .filter_map(|(owner, grant)| (owner == *group).then_some(grant))
            .collect())
    }
}

fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}
