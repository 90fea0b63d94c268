//! Changes that come from sandboxes, and what keeps them from burying the approver.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::{Change, ChangeId, Grant, SessionId};
use bulkhead_proto::egress::v1::AnnounceChangeRequest;
use bulkhead_proto::gateway::v1::ChangeState;
use jiff::{SignedDuration, Timestamp};

use super::Changes;
use super::rows::{self, Filter, Stored};
use crate::error::Result;
use crate::peers::call;
use crate::store::{Write, now};

const MAX_PENDING_PER_SESSION: u32 = 20;
const MAX_PENDING_PER_GROUP: u32 = 100;
/// A change that expires unseen counts against the caps for this long, or asking for a
/// one-second grant would get round them.
const EXPIRED_COUNT_FOR: SignedDuration = SignedDuration::from_hours(1);
/// Expiries this close are the same request.
const EXPIRY_JITTER: SignedDuration = SignedDuration::from_secs(2);
/// The longest that the clock can jump without the expiry task noticing.
const EXPIRY_CHECK: Duration = Duration::from_secs(60);

/// What became of a sandbox's proposal.
pub enum Raised {
    New(Box<Change>),
    /// This pending change already asks for it.
    Repeated(ChangeId),
    /// This change has already granted it.
    InForce(ChangeId),
    /// This session asked before, and was refused.
    Rejected(ChangeId),
    TooMany,
}

impl Raised {
    pub const TOO_MANY: &str = "too many changes from this session or its group are waiting; \
        decide some with `bulkhead change pending`";

    pub fn into_new(self) -> Option<Change> {
        match self {
            Self::New(change) => Some(*change),
            _ => None,
        }
    }
}

impl Changes {
    /// The work of [`Self::raise`].
    pub(super) async fn hold_for(
        &self,
        write: &mut Write,
        session: &SessionId,
        change: Change,
    ) -> Result<Raised> {
        if let Some(id) = self.granted(session, &change) {
            return Ok(Raised::InForce(id));
        }
        let rejected = Filter {
            session: Some(session.clone()),
            ..Filter::in_state(ChangeState::Rejected)
        };
        if let Some(rejected) = alike(write, &rejected, &change).await?.pop() {
            return Ok(Raised::Rejected(rejected.id().clone()));
        }
        if let Some(id) = repeat(write, &change).await? {
            note_asker(write, session, &id).await?;
            return Ok(Raised::Repeated(id));
        }
        if is_at_cap(write, session, &change).await? {
            return Ok(Raised::TooMany);
        }
        rows::insert(
            write,
            &change,
            change.id().as_str(),
            &self.summary(&change),
            None,
        )
        .await?;
        note_asker(write, session, change.id()).await?;
        Ok(Raised::New(change.into()))
    }

    /// Wakes the watchers, and has the proxy announce the changes that are new.
    pub fn publish<'a>(&self, new: impl IntoIterator<Item = &'a Change>) {
        self.changed.send_replace(());
        for change in new {
            let request = AnnounceChangeRequest {
                change_id: change.id().to_string(),
                group: change.proposal().group.to_string(),
                kinds: rows::kinds(change),
            };
            let peers = self.peers.clone();
            self.tasks.background(async move {
                if let Err(error) = call!(peers, proxy.announce_change(request)).await {
                    tracing::warn!("cannot announce a change: {error}");
                }
            });
        }
    }

    /// Expires the pending changes that are stale, or older than the last restore.
    pub(super) async fn expire(&self) -> Result<()> {
        let restored = self
            .trust()
            .await
            .ok()
            .and_then(|trust| trust.deployment.restored_at);
        let stale = || {
            let mut query = Filter::in_state(ChangeState::Pending).query();
            query.push(" AND (expires <= ").push_bind(now());
            query
                .push(" OR created < ")
                .push_bind(restored.map(Timestamp::as_microsecond));
            query.push(")");
            query
        };
        if stale()
            .build()
            .fetch_optional(self.store.readers())
            .await?
            .is_none()
        {
            return Ok(());
        }
        let mut write = self.store.durable().await?;
        for stored in stale()
            .build_query_as::<Stored>()
            .fetch_all(write.sql())
            .await?
        {
            rows::settle(&mut write, &stored.change, ChangeState::Expired, None).await?;
        }
        write.commit().await?;
        self.publish(None);
        Ok(())
    }

    pub(super) async fn keep_expiring(self: Arc<Self>) {
        let mut changed = self.subscribe();
        loop {
            let wait = self.expire_and_look_ahead().await.unwrap_or_else(|error| {
                tracing::warn!(?error, "cannot expire stale changes");
                EXPIRY_CHECK
            });
            let _ = tokio::time::timeout(wait.min(EXPIRY_CHECK), changed.changed()).await;
        }
    }

    async fn expire_and_look_ahead(&self) -> Result<Duration> {
        self.expire().await?;
        let next: Option<i64> =
            sqlx::query_scalar("SELECT min(expires) FROM changes WHERE state = ?")
                .bind(ChangeState::Pending as i32)
                .fetch_one(self.store.readers())
                .await?;
        let until = |next: i64| Duration::from_micros((next - now()).try_into().unwrap_or(0));
        Ok(next.map_or(EXPIRY_CHECK, until))
    }

    /// A request can be refused just before its approval, and be heard of just after.
    fn granted(&self, session: &SessionId, change: &Change) -> Option<ChangeId> {
        let proposal = change.proposal();
        let [wanted] = proposal.grants.as_slice() else {
            return None;
        };
        let grants = self.grants();
        let mut active = grants.active(&proposal.group, Some(session));
        let held = active.find(|held| *held.rule() == wanted.rule)?;
        Some(held.id().change.clone())
    }
}

/// Counts a change against a pending one that asks for the same, if there is one.
pub(super) async fn repeat(write: &mut Write, change: &Change) -> Result<Option<ChangeId>> {
    let pending = alike(write, &Filter::in_state(ChangeState::Pending), change).await?;
    let repeats = |held: &&Stored| held.expires > now() && lasts_as_long(&held.change, change);
    let Some(held) = pending.iter().find(repeats) else {
        return Ok(None);
    };
    sqlx::query("UPDATE changes SET request_count = request_count + 1 WHERE id = ?")
        .bind(held.id().as_str())
        .execute(write.sql())
        .await?;
    Ok(Some(held.id().clone()))
}

/// Whether each grant ends at the same time, or asks for the same length of time while the one
/// that is held has at least half of it left.
fn lasts_as_long(held: &Change, new: &Change) -> bool {
    let same = |(held_grant, new_grant): (&Grant, &Grant)| {
        let (Some(held_end), Some(new_end)) = (held_grant.expires_at, new_grant.expires_at) else {
            return held_grant.expires_at == new_grant.expires_at;
        };
        let length = held_end.duration_since(held.created_at());
        let same_length =
            (new_end.duration_since(new.created_at()) - length).abs() <= EXPIRY_JITTER;
        let shortfall = new_end.duration_since(held_end).abs();
        shortfall <= EXPIRY_JITTER || (same_length && shortfall <= length / 2)
    };
    held.proposal()
        .grants
        .iter()
        .zip(&new.proposal().grants)
        .all(same)
}

async fn alike(write: &mut Write, filter: &Filter, change: &Change) -> Result<Vec<Stored>> {
    let mut query = filter.query();
    query
        .push(" AND fingerprint = ")
        .push_bind(rows::fingerprint(change));
    Ok(query.build_query_as().fetch_all(write.sql()).await?)
}

async fn is_at_cap(write: &mut Write, session: &SessionId, change: &Change) -> Result<bool> {
    let (of_session, of_group): (u32, u32) = sqlx::query_as(
        "SELECT count(*) FILTER (WHERE raised_by = ?), count(raised_by) FROM changes
         WHERE group_name = ? AND (state = ? OR (state = ? AND created > ?))",
    )
    .bind(session.as_str())
    .bind(change.proposal().group.as_str())
    .bind(ChangeState::Pending as i32)
    .bind(ChangeState::Expired as i32)
    .bind((Timestamp::now() - EXPIRED_COUNT_FOR).as_microsecond())
    .fetch_one(write.sql())
    .await?;
    Ok(of_session >= MAX_PENDING_PER_SESSION || of_group >= MAX_PENDING_PER_GROUP)
}

async fn note_asker(write: &mut Write, session: &SessionId, id: &ChangeId) -> Result<()> {
    let insert = sqlx::query("INSERT OR IGNORE INTO change_askers VALUES (?, ?)");
    let insert = insert.bind(session.as_str()).bind(id.as_str());
    if insert.execute(write.sql()).await?.rows_affected() > 0 {
        rows::touch(write, id).await?;
    }
    Ok(())
}
