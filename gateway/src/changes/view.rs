//! Changes as the API shows them.

use std::sync::Arc;

use async_stream::try_stream;
use bulkhead_grants::{ChangeId, Requester};
use bulkhead_policy::describe;
use bulkhead_proto::gateway::v1::{self as pb, ChangeState, RequesterKind};
use bulkhead_proto::time::to_proto;
use futures::Stream;

use super::Changes;
use super::rows::{self, Filter, Stored};
use crate::error::Result;
use crate::page::Page;
use crate::store::time_to_proto;

const WATCH_BATCH: u32 = 100;

impl Changes {
    pub async fn get(&self, id: &ChangeId) -> Result<pb::Change> {
        let stored = rows::get(self.store.readers(), id).await?;
        Ok(self.view(stored, self.quorum().await))
    }

    /// Newest first.
    pub async fn list(
        &self,
        filter: &Filter,
        page: &Page<i64>,
    ) -> Result<(Vec<pb::Change>, String)> {
        let mut query = filter.query();
        query
            .push(" AND position < ")
            .push_bind(page.after.unwrap_or(i64::MAX));
        query
            .push(" ORDER BY position DESC LIMIT ")
            .push_bind(page.limit());
        let found: Vec<Stored> = query
            .build_query_as()
            .fetch_all(self.store.readers())
            .await?;
        let quorum = self.quorum().await;
        Ok(page.fill(
            found
                .into_iter()
                .map(|stored| (stored.position, self.view(stored, quorum))),
        ))
    }

    /// The pending changes, oldest first, then each that arrives, is signed or is decided. A slow
    /// reader may skip a state, but always sees the last.
    pub async fn watch(
        self: Arc<Self>,
        filter: Filter,
    ) -> Result<impl Stream<Item = Result<pb::Change>>> {
        let mut changed = self.subscribe();
        let latest = sqlx::query_scalar("SELECT coalesce(max(revision), 0) FROM changes");
        let mut seen: i64 = latest.fetch_one(self.store.readers()).await?;
        let mut query = Filter {
            state: Some(ChangeState::Pending),
            ..filter.clone()
        }
        .query();
        query
            .push(" AND revision <= ")
            .push_bind(seen)
            .push(" ORDER BY position");
        let mut batch: Vec<Stored> = query
            .build_query_as()
            .fetch_all(self.store.readers())
            .await?;
        Ok(try_stream! {
            loop {
                let quorum = self.quorum().await;
                for stored in batch {
                    seen = seen.max(stored.revision);
                    yield self.view(stored, quorum);
                }
                batch = self.revised_since(&filter, seen).await?;
                if batch.is_empty() && changed.changed().await.is_err() {
                    break;
                }
            }
        })
    }

    async fn revised_since(&self, filter: &Filter, seen: i64) -> Result<Vec<Stored>> {
        let mut query = filter.query();
        query.push(" AND revision > ").push_bind(seen);
        query
            .push(" ORDER BY revision LIMIT ")
            .push_bind(WATCH_BATCH);
        Ok(query
            .build_query_as()
            .fetch_all(self.store.readers())
            .await?)
    }

    /// Zero while the trust files cannot be read, which must not stop a list or a rejection.
    async fn quorum(&self) -> u32 {
        let quorum = self
            .trust()
            .await
            .map_or(0, |trust| trust.deployment.quorum.get());
        quorum.try_into().unwrap_or(u32::MAX)
    }

    fn view(&self, stored: Stored, quorum: u32) -> pb::Change {
        let change = &stored.change;
        let proposal = change.proposal();
        let (requester_kind, requester) = match &proposal.requester {
            Requester::Operator(name) => (RequesterKind::Operator, name.to_string()),
            Requester::Agent(session) => (RequesterKind::Agent, session.to_string()),
            Requester::Refusal(session) => (RequesterKind::Refusal, session.to_string()),
        };
        pb::Change {
            id: change.id().to_string(),
            document: change.bytes().to_vec(),
            state: stored.state.into(),
            group: proposal.group.to_string(),
            kinds: rows::kinds(change),
            summary: match stored.state {
                ChangeState::Pending => self.summary(change),
                _ => stored.summary,
            },
            warnings: describe::warnings(change),
            requester_kind: requester_kind.into(),
            requester,
            reason: proposal.reason.clone(),
            create_time: Some(to_proto(change.created_at())),
            expire_time: time_to_proto(stored.expires),
            request_count: stored.request_count,
            approved_by: stored.signatures.into_keys().collect(),
            quorum,
            decided_by: stored.decided_by,
            decide_time: stored.decided.and_then(time_to_proto),
        }
    }
}
