//! Noticing that a running session is over.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::Limits;
use bulkhead_proto::gateway::v1::{Session, StopReason};
use bulkhead_proto::isolator::v1::GetSandboxRequest;
use tonic::Code;

use super::Sessions;
use super::live::Live;
use super::rows::{self, Teardown};
use crate::error::Result;
use crate::peers::call;

/// Once one client has the main command's exit status, how long the others can keep it waiting.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(5);

impl Sessions {
    pub(super) fn supervise(self: &Arc<Self>, live: Arc<Live>, session: &Session) {
        let idle = session
            .limits
            .and_then(|limits| limits.idle?.try_into().ok());
        let idle = idle.unwrap_or(Duration::from_secs(Limits::DEFAULT.idle_seconds));
        live.touch();
        let sessions = self.clone();
        self.tasks.background(async move {
            let reason = tokio::select! {
                () = live.ended.cancelled() => return,
                reason = main_ended(&live) => reason,
                () = live.idle_for(idle) => StopReason::Idle,
                reason = sessions.sandbox_ended(&live) => reason,
            };
            let tasks = sessions.tasks.clone();
            if let Err(error) = tasks.finish(sessions.conclude(live, reason)).await {
                tracing::warn!(?error, "cannot yet finish stopping a session: {error}");
            }
        });
    }

    /// Returns once the isolator says so. It is asked whenever there is cause for doubt.
    pub(super) async fn sandbox_ended(&self, live: &Live) -> StopReason {
        loop {
            live.doubted.notified().await;
            let session_id = live.id.to_string();
            let reply = call!(
                self.peers,
                isolator.get_sandbox(GetSandboxRequest { session_id })
            )
            .await;
            match reply.map(|reply| reply.sandbox.unwrap_or_default()) {
                Ok(sandbox) if sandbox.running => {}
                Ok(sandbox) if sandbox.stop_reason() != StopReason::Unspecified => {
                    return sandbox.stop_reason();
                }
                Ok(_) => return StopReason::Lost,
                Err(error) if error.code() == Code::NotFound => return StopReason::Lost,
                Err(_) => self.reconcile_soon(),
            }
        }
    }

    async fn conclude(self: Arc<Self>, live: Arc<Live>, reason: StopReason) -> Result<()> {
        let _lock = self.lock(&live.id).await;
        // It may have been stopped, and even resumed, during the wait for the lock.
        if live.ended.is_cancelled() {
            return Ok(());
        }
        let teardown = if live.main.borrow().delete {
            Teardown::Delete
        } else {
            Teardown::Stop
        };
        let row = rows::Row::new(live.id.clone(), live.group.clone());
        self.end(row, reason, teardown, None).await
    }
}

/// Returns when the main command has ended and its clients have had all its output.
async fn main_ended(live: &Live) -> StopReason {
    let stragglers_are_late = async {
        live.main_reaches(|main| main.delivered).await;
        tokio::time::sleep(STRAGGLER_TIMEOUT).await;
    };
    tokio::select! {
        () = live.main_reaches(|main| main.exit.is_some() && main.clients == 0) => {}
        () = stragglers_are_late => {}
    }
    match live.main.borrow().exit {
        Some(exit) if exit.out_of_memory => StopReason::OutOfMemory,
        _ => StopReason::Exited,
    }
}
