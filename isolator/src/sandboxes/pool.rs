//! The warm pool: sandboxes that are started ahead of need, for groups that were lately used.
//!
//! Each is built as any other is, and only its guest runs in it. It leaves the pool once: to
//! become a session, or to be destroyed.

use std::future::pending;
use std::sync::Arc;

use bulkhead_grants::{GroupName, SessionId};
use futures::future::{join_all, try_join_all};
use futures::{Stream, StreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until};

use super::Sandboxes;
use super::launch::Built;
use super::shelves::{Pooled, Shelves};
use super::watch::RETRY;
use crate::error::{Error, Result};
use crate::runtimes::Runtime;
use crate::store::{Session, State};

impl Sandboxes {
    pub(crate) async fn claim(self: &Arc<Self>, id: SessionId) -> Result<Session> {
        self.exclusively(id, async |this, id| {
            let mut taken = None;
            this.pool.send_modify(|pool| {
                pool.postpone();
                taken = pool.take(&id);
            });
            let (pooled, built) = taken.ok_or(Error::Unclaimable("it is not ready in the pool"))?;
            let claimed = this.check_and_hand_over(pooled, built).await;
            match &claimed {
                Ok(session) => this.pool.send_modify(|pool| pool.note_use(session)),
                Err(why) => {
                    tracing::info!(session = %id, %why, "discarding a pooled sandbox");
                    this.release(&id);
                    this.settle_later(id);
                }
            }
            claimed
        })
        .await
    }

    pub(crate) fn pool_size(&self) -> usize {
        self.config.pool.size
    }

    /// What the pool holds, now and after each change, until shutdown.
    pub(crate) fn watch_pool(&self) -> impl Stream<Item = Vec<(Session, bool)>> + use<> {
        let mut pool = self.pool.subscribe();
        pool.mark_changed();
        let stocks = stream::unfold(pool, |mut pool| async move {
            pool.changed().await.ok()?;
            let stock = pool.borrow_and_update().stock();
            Some((stock, pool))
        });
        stocks.take_until(self.shutdown.clone().cancelled_owned())
    }

    /// The place comes first, so that a revocation either shows here or finds the session.
    async fn check_and_hand_over(&self, pooled: Session, built: Built) -> Result<Session> {
        let mut session = pooled.running_from_now();
        session.image_id = Some(built.image_id);
        self.take_place(&session)?;
        let grants = self.ledger.grants().await?;
        if !session.plan.is_current(&grants, &session.group) {
            return Err(Error::Unclaimable("its group's grants have changed"));
        }
        let checks = built
            .containers
            .iter()
            .map(|it| self.engine.is_untouched(it));
        if try_join_all(checks).await?.contains(&false) {
            return Err(Error::Unclaimable("it has ended or been changed"));
        }
        self.store.claim(&session, session.started(true)).await?;
        Ok(session)
    }

    /// Builds one sandbox at a time, and sleeps when nothing is due.
    pub(super) async fn keep_pool(self: Arc<Self>) {
        let (mut grants, mut live) = (self.ledger.subscribe(), self.live.subscribe());
        let mut pool = self.pool.subscribe();
        loop {
            if let Err(error) = self.sweep_pool().await {
                tracing::warn!(%error, "cannot remove a pooled sandbox; trying again");
                sleep(RETRY).await;
                continue;
            }
            let (room, now) = (self.room(), Instant::now());
            let shortage = self.pool.borrow().shortage(room, now);
            if let Some((group, runtime)) = shortage {
                if let Err(error) = self.refill(group.clone(), runtime).await {
                    tracing::warn!(%group, %error, "cannot fill the pool until the group's next use");
                    self.pool
                        .send_modify(|pool| pool.close_shelf(&group, runtime));
                }
                continue;
            }
            let deadline = self.pool.borrow().deadline(now);
            let due = async {
                match deadline {
                    Some(deadline) => sleep_until(deadline).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                _ = grants.changed() => {}
                _ = live.changed() => {}
                _ = pool.changed() => {}
                () = due => {}
            }
        }
    }

    async fn refill(self: &Arc<Self>, group: GroupName, runtime: Runtime) -> Result<()> {
        self.exclusively(SessionId::generate(), async move |this, id| {
            let session = this.mint(id, group, Some(runtime), State::Pooled).await?;
            this.pool.send_modify(|pool| pool.add(session.clone()));
            let built = this.build(&session).await;
            if built.is_err() {
                this.pool.send_modify(|pool| pool.note_failure(&session.id));
            }
            built.map(|built| {
                this.pool
                    .send_modify(|pool| pool.note_ready(&session.id, built))
            })
        })
        .await
    }

    /// The pool gives way to a session that has just taken a place.
    pub(super) async fn make_room(self: &Arc<Self>) {
        let room = self.room();
        if self.pool.borrow().len() > room {
            // On failure `keep_pool` tries again, and the session need not wait for that.
            let _ = self.sweep_pool().await;
        }
    }

    /// What this leaves, the next run removes.
    pub(super) async fn empty_pool(self: &Arc<Self>) {
        self.pool.send_modify(Shelves::close_all);
        let _ = self.sweep_pool().await;
    }

    pub(super) async fn discard_revoked(self: &Arc<Self>) -> Result<()> {
        let grants = self.ledger.subscribe().borrow().clone();
        let revoked = self
            .pool
            .borrow()
            .ids(|it| it.session.plan.has_ended(&grants));
        self.discard(revoked).await
    }

    async fn sweep_pool(self: &Arc<Self>) -> Result<()> {
        let (grants, room) = (self.ledger.subscribe().borrow().clone(), self.room());
        self.pool
            .send_if_modified(|pool| pool.condemn(&grants, room));
        let doomed = self.pool.borrow().ids(Pooled::is_doomed);
        self.discard(doomed).await
    }

    async fn discard(self: &Arc<Self>, ids: Vec<SessionId>) -> Result<()> {
        let discards = ids.into_iter().map(|id| {
            self.exclusively(id, async |this, id| {
                // It may have been claimed during the wait for its turn.
                if !this.pool.borrow().holds(&id) {
                    return Ok(());
                }
                this.purge(&id).await
            })
        });
        join_all(discards).await.into_iter().collect()
    }

    /// How many sandboxes the sessions leave room for.
    fn room(&self) -> usize {
        self.config
            .max_sessions
            .saturating_sub(self.live.borrow().len())
    }
}
