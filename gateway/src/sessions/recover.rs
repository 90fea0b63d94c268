//! Bringing the record and the isolator's sandboxes back into agreement, after either restarts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::SessionId;
use bulkhead_proto::gateway::v1::{SessionState, StopReason};
use bulkhead_proto::isolator::v1::{ListSandboxesRequest, Sandbox};
use futures::{StreamExt, stream};

use super::Sessions;
use super::rows::{self, Row, Teardown};
use crate::error::Result;
use crate::peers::call;

/// The least time between two passes.
const RECONCILE_PAUSE: Duration = Duration::from_secs(1);
const CONCURRENT_REPAIRS: usize = 8;

impl Sessions {
    pub fn reconcile_soon(&self) {
        self.unreconciled.notify_one();
    }

    /// Listens again for the guests of running sessions. It needs no other service.
    pub(super) async fn revive(self: &Arc<Self>) -> Result<()> {
        for row in rows::unsettled(self.store.readers()).await? {
            if row.session.state() != SessionState::Running {
                continue;
            }
            match self.open_door(&row.id) {
                Ok(door) => {
                    let live = self.make_live(&row);
                    self.answer_guest(&live, door);
                    self.supervise(live, &row.session);
                }
                Err(error) => tracing::warn!(session = %row.id, "{error}"),
            }
        }
        Ok(())
    }

    pub(super) async fn keep_reconciled(self: Arc<Self>) {
        loop {
            self.unreconciled.notified().await;
            if let Err(error) = self.reconcile().await {
                tracing::debug!(?error, "cannot yet reconcile sessions");
                self.reconcile_soon();
            }
            tokio::time::sleep(RECONCILE_PAUSE).await;
        }
    }

    async fn reconcile(&self) -> Result<()> {
        let listed = call!(self.peers, isolator.list_sandboxes(ListSandboxesRequest {})).await?;
        // Past this, any listed sandbox that is still being created has its session locked.
        drop(self.minting.write().await);

        let mut subjects = BTreeMap::new();
        for row in rows::unsettled(self.store.readers()).await? {
            subjects.insert(row.id, None);
        }
        for sandbox in listed.sandboxes {
            subjects.insert(sandbox.session_id.parse()?, Some(sandbox));
        }
        let repairs = subjects
            .into_iter()
            .map(|(id, sandbox)| self.repair(id, sandbox));
        let repairs: Vec<_> = repairs.collect();
        let results: Vec<_> = stream::iter(repairs)
            .buffer_unordered(CONCURRENT_REPAIRS)
            .collect()
            .await;
        results.into_iter().collect()
    }

    /// `sandbox` is from before the lock was taken, so nothing that is running is ended on its word.
    async fn repair(&self, id: SessionId, sandbox: Option<Sandbox>) -> Result<()> {
        let _lock = self.lock(&id).await;
        let Some(row) = rows::find(self.store.readers(), &id).await? else {
            return match sandbox {
                Some(orphan) => self.abandon(Row::new(id, orphan.group.parse()?)).await,
                None => Ok(()),
            };
        };
        let runs = sandbox.is_some_and(|sandbox| sandbox.running);
        match (row.session.state(), self.live(&id)) {
            (SessionState::Starting, _) => self.abandon(row).await,
            (SessionState::Running, Some(live)) => {
                // With the key, a stop can close the open turns even if no guest dials again.
                let _ = self.key(&live).await;
                live.doubt();
                Ok(())
            }
            (SessionState::Running, None) => {
                self.end(row, StopReason::Lost, Teardown::Stop, None).await
            }
            _ if runs => self.end(row, StopReason::Lost, Teardown::Stop, None).await,
            _ => self.tear_down(&row).await,
        }
    }
}
