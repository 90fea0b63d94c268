//! Getting decisions to the enforcers.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use bulkhead_enforcer::{GrantState, HeldGrant, LedgerError};
use bulkhead_grants::{ChangeId, GrantId, Trust, text};
use bulkhead_proto::enforcer::v1::ApplyRequest;
use bulkhead_proto::gateway::v1::ChangeState;
use futures::future::{join, join_all};
use prost::Message;
use tokio::sync::MutexGuard;

use super::Changes;
use super::rows::{self, Filter, Stored};
use crate::error::{Error, Result};
use crate::peers::Peer;

const APPLY_TIMEOUT: Duration = Duration::from_secs(30);
const PAGE_REVOCATIONS: u32 = 10_000;
const PAGE_CHANGES: u32 = 200;
const PAGE_BYTES: usize = 2 << 20;
const TRUST_CHECK: Duration = Duration::from_secs(1);

/// Why a ledger left out each change that it did, by id.
type Refused = BTreeMap<String, String>;

/// While this lives, no agent is told that its change is approved: it would try again too soon.
pub(super) struct Transit<'a>(&'a Changes, ChangeId);

impl Changes {
    /// Hands a recorded decision to every enforcer, and says which have yet to act on it.
    pub(super) async fn enforce(
        &self,
        deciding: MutexGuard<'_, ()>,
        request: ApplyRequest,
    ) -> Result<()> {
        let (own, replies) = self.apply_everywhere(deciding, request).await;
        let mut problems = Vec::new();
        for (peer, reply) in self.peers.all().into_iter().zip(replies) {
            let service = peer.service;
            let problem = match reply.map(|mut refused| refused.pop_first()) {
                Ok(None) => continue,
                Ok(Some((_, why))) => {
                    format!("the {service} refused it: {}", text::excerpt(&why, 300))
                }
                Err(Error::Down(_)) => format!(
                    "the {service} is down, so it takes effect before that service serves again"
                ),
                Err(error) => format!("the {service} has yet to act on it: {error}"),
            };
            peer.stale.notify_one();
            problems.push(problem);
        }
        problems.extend(own.err().map(|error| error.to_string()));
        if problems.is_empty() {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "the decision is recorded, but {}; run `bulkhead doctor`. Retrying is safe",
            problems.join(", and ")
        )))
    }

    /// Taking authority away must not wait for disk space. Returns what to tell the operator.
    pub(super) async fn revoke_unrecorded(
        &self,
        deciding: MutexGuard<'_, ()>,
        revocations: Vec<String>,
        cause: sqlx::Error,
    ) -> Error {
        tracing::error!(?cause, ?revocations, "cannot record a revocation");
        let request = ApplyRequest {
            revocations,
            ..Default::default()
        };
        // The gateway's own ledger is in the database that has just failed.
        let (_own, replies) = self.apply_everywhere(deciding, request).await;
        let missed: Vec<_> = (self.peers.all().into_iter().zip(replies))
            .filter(|(_, reply)| reply.is_err())
            .map(|(peer, _)| peer.service.name())
            .collect();
        let reach = if missed.is_empty() {
            "holds at every enforcer, but".to_owned()
        } else {
            format!("was not confirmed by the {}, and", missed.join(" or the "))
        };
        Error::Unavailable(format!(
            "the decision {reach} is not recorded, as the gateway cannot use its database; free \
             some disk space, then run this again"
        ))
    }

    /// Writes to the gateway's own ledger and the enforcers' at once. Ledgers take decisions in any
    /// order, so the next one waits only for the first of these.
    async fn apply_everywhere(
        &self,
        deciding: MutexGuard<'_, ()>,
        request: ApplyRequest,
    ) -> (Result<Refused>, Vec<Result<Refused>>) {
        let own = async {
            let applied = self.apply(None, request.clone()).await;
            if applied.is_err() {
                self.ledger_is_behind.store(true, Ordering::Relaxed);
            }
            drop(deciding);
            applied
        };
        let peers = self.peers.all();
        let others = peers.map(|peer| self.apply(Some(peer), request.clone()));
        join(own, join_all(others)).await
    }

    /// Tells an enforcer, or with `None` the gateway's own ledger, of every decision. Revocations
    /// go first, so that nothing revoked is in force even for a moment.
    pub async fn resend(&self, peer: Option<&Peer>) -> Result<()> {
        let _deciding = self.deciding.lock().await;
        let mut after = String::new();
        loop {
            let revocations: Vec<String> =
                sqlx::query_scalar("SELECT id FROM revocations WHERE id > ? ORDER BY id LIMIT ?")
                    .bind(&after)
                    .bind(PAGE_REVOCATIONS)
                    .fetch_all(self.store.readers())
                    .await?;
            let Some(last) = revocations.last() else {
                break;
            };
            after.clone_from(last);
            self.apply(
                peer,
                ApplyRequest {
                    revocations,
                    ..Default::default()
                },
            )
            .await?;
        }

        for page in self
            .ended_by_other_changes()
            .chunks(PAGE_REVOCATIONS as usize)
        {
            let revocations = page.to_vec();
            self.apply(
                peer,
                ApplyRequest {
                    revocations,
                    ..Default::default()
                },
            )
            .await?;
        }

        // Newest first, so that a change arrives no later than those that it removes or replaces.
        let mut before = i64::MAX;
        loop {
            let mut query = Filter::in_state(ChangeState::Approved).query();
            query.push(" AND position < ").push_bind(before);
            query
                .push(" ORDER BY position DESC LIMIT ")
                .push_bind(PAGE_CHANGES);
            let page: Vec<Stored> = query
                .build_query_as()
                .fetch_all(self.store.readers())
                .await?;
            let (mut request, mut bytes) = (ApplyRequest::default(), 0);
            for stored in &page {
                let signed = stored.signed();
                bytes += signed.encoded_len();
                before = stored.position;
                request.changes.push(signed);
                if bytes > PAGE_BYTES {
                    break;
                }
            }
            let complete =
                request.changes.len() == page.len() && page.len() < PAGE_CHANGES as usize;
            let refused = self
                .apply(
                    peer,
                    ApplyRequest {
                        complete,
                        ..request
                    },
                )
                .await?;
            if let Some((_, why)) = refused.first_key_value() {
                let service = peer.map_or("gateway", |peer| peer.service.name());
                let (count, why) = (refused.len(), text::excerpt(why, 300));
                tracing::warn!(service, count, why, "approved changes no longer verify");
            }
            if complete {
                return Ok(());
            }
        }
    }

    /// An enforcer that was down may refuse the change that removed or replaced a grant, if its
    /// signer has gone meanwhile. So it is told of those grants outright.
    fn ended_by_other_changes(&self) -> Vec<String> {
        let grants = self.grants();
        let setting = |held: &HeldGrant| {
            (
                held.group().clone(),
                held.session().cloned(),
                held.rule().kind(),
            )
        };
        let suspended = grants
            .all()
            .filter(|held| held.state() == GrantState::Suspended);
        let in_doubt: HashSet<_> = suspended.map(setting).collect();
        let ended = grants.all().filter(|held| match held.state() {
            GrantState::Revoked => true,
            GrantState::Superseded => in_doubt.contains(&setting(held)),
            _ => false,
        });
        ended.map(|held| held.id().to_string()).collect()
    }

    /// Notes how many uses of a grant the proxy has taken.
    pub async fn note_uses(&self, id: &GrantId, uses: u64) -> Result<()> {
        let is_unknown = || self.grants().get(id).is_none();
        if is_unknown() {
            // The proxy may have taken its approval sooner than the gateway's own ledger.
            drop(self.deciding.lock().await);
        }
        if is_unknown() {
            return Ok(());
        }
        self.ledger
            .note_uses(id, uses)
            .await
            .map_err(own_ledger_failed)
    }

    /// What to tell an agent that waits on a change, or nothing yet. When a narrower copy was
    /// approved in its place, that is the answer.
    pub async fn outcome(&self, id: &ChangeId) -> Result<Option<(ChangeId, ChangeState)>> {
        let mut stored = rows::get(self.store.readers(), id).await?;
        if stored.state == ChangeState::Superseded {
            let mut query = Filter::in_state(ChangeState::Approved).query();
            query.push(" AND original = ").push_bind(&stored.original);
            let copy = query
                .build_query_as()
                .fetch_optional(self.store.readers())
                .await?;
            stored = copy.unwrap_or(stored);
        }
        let in_transit = self
            .in_transit
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let settled = stored.state != ChangeState::Pending && !in_transit.contains(stored.id());
        Ok(settled.then(|| (stored.id().clone(), stored.state)))
    }

    pub(super) fn begin_transit(&self, id: &ChangeId) -> Transit<'_> {
        let mut in_transit = self
            .in_transit
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        in_transit.push(id.clone());
        Transit(self, id.clone())
    }

    /// A change that an enforcer refused may verify once the approvers file has changed. This also
    /// makes good a decision that the gateway's own ledger had no room for.
    pub(super) async fn follow_trust(self: Arc<Self>, mut known: Trust) {
        let mut readable = true;
        loop {
            tokio::time::sleep(TRUST_CHECK).await;
            let Ok(trust) = self.trust().await else {
                readable = false;
                continue;
            };
            let has_changed = !readable || trust != known;
            (known, readable) = (trust, true);
            for peer in self.peers.all().into_iter().filter(|_| has_changed) {
                peer.stale.notify_one();
            }
            let is_behind = self.ledger_is_behind.swap(false, Ordering::Relaxed);
            if (has_changed || is_behind)
                && let Err(error) = self.resend(None).await
            {
                self.ledger_is_behind.store(true, Ordering::Relaxed);
                tracing::warn!(?error, "cannot bring the gateway's own ledger up to date");
            }
        }
    }

    async fn apply(&self, peer: Option<&Peer>, request: ApplyRequest) -> Result<Refused> {
        let Some(peer) = peer else {
            return self.ledger.apply(request).await.map_err(own_ledger_failed);
        };
        Ok(peer
            .reply(APPLY_TIMEOUT, peer.enforcer().apply(request))
            .await?
            .refused)
    }
}

impl Drop for Transit<'_> {
    fn drop(&mut self) {
        let Self(changes, id) = self;
        let mut in_transit = changes
            .in_transit
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = in_transit.iter().position(|each| each == id) {
            in_transit.swap_remove(index);
        }
        changes.publish(None);
    }
}

fn own_ledger_failed(error: LedgerError) -> Error {
    match error {
        LedgerError::Storage(cause) => Error::Storage(cause),
        other => Error::Unavailable(other.to_string()),
    }
}
