//! Reads changes from their own bytes. The gateway is believed about how far a change has come,
//! and never about what it holds.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_grants::{Change, ChangeId, GrantId, GroupName};
use bulkhead_policy::InForce;
use bulkhead_policy::describe::{self, Line, Sign};
use bulkhead_proto::gateway::v1 as pb;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tonic::Code;

use crate::Gateway;
use crate::reply::{Error, Result, time, words};

const CONCURRENT_FETCHES: usize = 16;
const GRANTS_PER_PAGE: u32 = 1000;
const MAX_GRANT_PAGES: usize = 10;

/// A change whose bytes have the expected id, and what only the gateway can know of it.
pub struct Checked {
    pub change: Change,
    pub state: pb::ChangeState,
    pub decided: Option<prost_types::Timestamp>,
    pub progress: Value,
}

impl Checked {
    /// The one way in. The gateway's own reading of the document is dropped here.
    pub fn new(id: &ChangeId, record: Option<pb::Change>) -> Result<Self> {
        let record = record.ok_or(Error::Incomplete)?;
        if ChangeId::of(&record.document) != *id {
            return Err(Error::Swapped(id.clone()));
        }
        let progress = json!({
            "state": words(record.state()),
            "approvedBy": record.approved_by,
            "quorum": record.quorum,
            "requestCount": record.request_count,
            "expires": time(record.expire_time),
            "decidedBy": record.decided_by,
            "decided": time(record.decide_time),
        });
        Ok(Self {
            state: record.state(),
            decided: record.decide_time,
            change: Change::parse(record.document)?,
            progress,
        })
    }
}

impl Gateway {
    pub(crate) async fn change(&self, id: &ChangeId) -> Result<Checked> {
        let request = pb::GetChangeRequest { id: id.to_string() };
        let reply = self.changes().get_change(request).await?;
        Checked::new(id, reply.into_inner().change)
    }

    /// What a change adds and removes. One that is pending is also compared with what is in force.
    pub(crate) async fn diff(&self, change: &Change, is_pending: bool) -> Result<Value> {
        let proposal = change.proposal();
        let mut kinds = proposal.grants.iter().map(|grant| grant.rule.kind());
        let mut ids = proposal.removes.clone();
        if is_pending && kinds.any(|kind| kind.is_setting()) {
            let filter = pb::ListGrantsRequest {
                group: proposal.group.to_string(),
                ..Default::default()
            };
            // A group that this change would create has no grants to list.
            for grant in found(self.list_grants(filter).await)?.unwrap_or_default() {
                ids.push(grant.id.parse()?);
            }
        }
        let known = self.read_grants(ids).await?.into_iter();
        let known = known.filter_map(|(group, held)| (group == proposal.group).then_some(held));
        Ok(json!({
            "id": change.id(),
            "group": proposal.group,
            "lines": lines(change, &known.collect::<Vec<_>>()),
            "warnings": describe::warnings(change),
        }))
    }

    pub(crate) async fn list_grants(
        &self,
        mut filter: pb::ListGrantsRequest,
    ) -> Result<Vec<pb::Grant>> {
        let mut grants = Vec::new();
        filter.page_size = GRANTS_PER_PAGE;
        for _ in 0..MAX_GRANT_PAGES {
            let page = self.changes().list_grants(filter.clone()).await?;
            let page = page.into_inner();
            grants.extend(page.grants);
            if page.next_page_token.is_empty() {
                return Ok(grants);
            }
            filter.page_token = page.next_page_token;
        }
        let message = "there are too many grants to show here; use `bulkhead grant list`";
        Err(Error::Conflict(message.into()))
    }

    /// Each grant as its change has it, less those of changes that the gateway does not have.
    pub(crate) async fn read_grants(&self, ids: Vec<GrantId>) -> Result<Vec<(GroupName, InForce)>> {
        let wanted: BTreeSet<_> = ids.iter().map(|id| id.change.clone()).collect();
        let fetches = stream::iter(wanted).map(|id| async move {
            let checked = found(self.change(&id).await)?;
            Result::Ok(checked.map(|checked| (id, checked.change)))
        });
        let fetched: Vec<_> = fetches.buffered(CONCURRENT_FETCHES).try_collect().await?;
        let changes: BTreeMap<_, _> = fetched.into_iter().flatten().collect();
        let read = |id: GrantId| {
            let proposal = changes.get(&id.change)?.proposal();
            let grant = proposal.grants.get(id.index)?.clone();
            let session = proposal.session.clone();
            Some((proposal.group.clone(), InForce { id, session, grant }))
        };
        Ok(ids.into_iter().filter_map(read).collect())
    }
}

pub fn lines(change: &Change, in_force: &[InForce]) -> Vec<Value> {
    let line = |Line { sign, text }| json!({ "adds": sign == Sign::Adds, "text": text });
    let lines = describe::change(change, in_force);
    lines.into_iter().map(line).collect()
}

fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Gateway(status)) if status.code() == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}
