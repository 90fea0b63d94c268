//! What the isolator does unasked: it ends sandboxes whose grants or time have run out, notices
//! those that die, and tidies up after its own last run.

use std::collections::{BTreeSet, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::SessionId;
use futures::TryStreamExt;
use futures::future::join_all;
use jiff::Timestamp;
use tokio::time::sleep;

use super::Sandboxes;
use crate::error::Result;
use crate::store::{Reason, Session, State};

pub(super) const RETRY: Duration = Duration::from_secs(1);
/// Lifetimes go by the wall clock, which a suspended host moves on while timers stand still.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

impl Sandboxes {
    /// Adopts the sandboxes that still run, and removes what belongs to no session, such as the
    /// last run's pool.
    pub(super) async fn recover(self: &Arc<Self>) -> Result<()> {
        let containers = self.engine.containers(None).await?;
        let mut sessions = self.sessions_to_settle(containers.into_iter().map(|c| c.session));
        let pooled = self
            .store
            .all()
            .await?
            .into_iter()
            .filter(Session::is_pooled);
        sessions.extend(pooled.map(|session| session.id));
        join_all(sessions.into_iter().map(async |id| {
            if self.settle(id.clone()).await.is_err() {
                self.settle_later(id);
            }
        }))
        .await;

        for id in self.engine.volumes().await? {
            if self.store.is_buried(&id).await? {
                if let Err(error) = self.engine.remove_volume(&id).await {
                    tracing::warn!(session = %id, %error, "cannot remove a volume");
                }
            } else if self.store.find(&id).await?.is_none() {
                // As after restoring an older backup. It may be the only copy of someone's work.
                tracing::warn!(session = %id, "keeping the volume of an unknown session");
            }
        }
        for id in [self.control.sessions()?, self.egress.sessions()?].concat() {
            if self.store.find(&id).await?.is_none() {
                self.remove_leaves(&id).await;
            }
        }
        // A backup holds sessions, but not their socket directories.
        for session in self.store.all().await? {
            for leaves in [&self.control, &self.egress] {
                if let Err(error) = leaves.make(&session.id)
                    && error.kind() != std::io::ErrorKind::AlreadyExists
                {
                    tracing::warn!(session = %session.id, %error, "cannot make a socket directory");
                }
            }
        }
        let containers = self.engine.containers(None).await?;
        let mounted: HashSet<_> = containers.into_iter().flat_map(|c| c.sources).collect();
        Ok(self.published.drop_unused(&mounted)?)
    }

    pub(super) fn watch(self: &Arc<Self>) {
        self.in_background(self.clone().follow_grants_and_time());
        self.in_background(self.clone().follow_engine());
        self.in_background(self.clone().keep_pool());
    }

    /// Ends each sandbox that may no longer run, those still starting too, and waits for that.
    pub(crate) async fn enforce(self: &Arc<Self>) -> Result<()> {
        let (ended, discarded) = tokio::join!(self.end_overdue(), self.discard_revoked());
        ended.and(discarded)
    }

    async fn end_overdue(self: &Arc<Self>) -> Result<()> {
        let overdue: Vec<_> = (self.live.borrow().values())
            .filter(|session| self.reason_to_end(session).is_some())
            .map(|session| session.id.clone())
            .collect();
        let endings = overdue.into_iter().map(|id| {
            self.exclusively(id, async |this, id| {
                let Some(session) = this.store.find(&id).await? else {
                    return Ok(());
                };
                if let Some(reason) = this.reason_to_end(&session) {
                    this.end(session, reason).await?;
                }
                Ok(())
            })
        });
        join_all(endings).await.into_iter().collect()
    }

    fn reason_to_end(&self, session: &Session) -> Option<Reason> {
        let State::Running { until } = session.state else {
            return None;
        };
        if session.plan.has_ended(&self.ledger.subscribe().borrow()) {
            return Some(Reason::Revoked);
        }
        (until <= Timestamp::now()).then_some(Reason::Lifetime)
    }

    async fn follow_grants_and_time(self: Arc<Self>) {
        let (mut grants, mut live) = (self.ledger.subscribe(), self.live.subscribe());
        loop {
            if let Err(error) = self.end_overdue().await {
                tracing::error!(%error, "cannot end a sandbox; trying again");
                sleep(RETRY).await;
                continue;
            }
            tokio::select! {
                _ = grants.changed() => {}
                _ = live.changed() => {}
                () = sleep(self.time_to_next_deadline()) => {}
            }
        }
    }

    fn time_to_next_deadline(&self) -> Duration {
        let live = self.live.borrow();
        let left = live.values().filter_map(|session| match session.state {
            State::Running { until } => Some(until.duration_since(Timestamp::now())),
            _ => None,
        });
        let left = left.map(|left| Duration::try_from(left).unwrap_or_default());
        left.fold(LONGEST_SLEEP, Duration::min)
    }

    async fn follow_engine(self: Arc<Self>) {
        let mut was_down = false;
        loop {
            let followed = self.follow_deaths().await;
            if let (Err(error), false) = (&followed, was_down) {
                tracing::warn!(%error, "lost the engine's events; reconnecting");
            }
            was_down = followed.is_err();
            sleep(RETRY).await;
        }
    }

    /// Catches up, then follows the events until they end. They are asked for from before the
    /// catching up, so no death falls between the two.
    async fn follow_deaths(self: &Arc<Self>) -> Result<()> {
        let mut deaths = pin!(self.engine.deaths(Timestamp::now()));
        let containers = self.engine.containers(None).await?;
        for id in self.sessions_to_settle(containers.into_iter().map(|c| c.session)) {
            self.settle_later(id);
        }
        while let Some(id) = deaths.try_next().await? {
            let is_live = self.live.borrow().contains_key(&id);
            if is_live || self.pool.borrow().holds(&id) {
                self.settle_later(id);
            }
        }
        Ok(())
    }

    fn sessions_to_settle(
        &self,
        with_containers: impl Iterator<Item = SessionId>,
    ) -> BTreeSet<SessionId> {
        let mut sessions: BTreeSet<_> = with_containers.collect();
        sessions.extend(self.live.borrow().keys().cloned());
        sessions.extend(self.pool.borrow().ids(|_| true));
        sessions
    }

    /// Brings a session's record and its containers into agreement.
    async fn settle(self: &Arc<Self>, id: SessionId) -> Result<()> {
        self.exclusively(id, async |this, id| match this.store.find(&id).await? {
            Some(session) if session.is_pooled() => {
                this.pool.send_modify(|pool| pool.note_failure(&id));
                this.purge(&id).await
            }
            Some(session) if session.is_running() => {
                this.refresh(session).await?;
                this.end_idle_copier(&id).await
            }
            None if this.store.is_buried(&id).await? => this.purge(&id).await,
            _ => this.engine.destroy(&id, None).await,
        })
        .await
    }

    /// Keeps trying until it works. It only ever ends containers, and never starts one.
    pub(super) fn settle_later(self: &Arc<Self>, id: SessionId) {
        let this = self.clone();
        self.in_background(async move {
            let mut pause = RETRY;
            while let Err(error) = this.settle(id.clone()).await {
                tracing::warn!(session = %id, %error, "cannot check on a sandbox; trying again");
                sleep(pause).await;
                pause = (pause * 2).min(LONGEST_SLEEP);
            }
        });
    }

    fn in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        let shutdown = self.shutdown.clone();
        self.tasks.spawn(shutdown.run_until_cancelled_owned(work));
    }
}
