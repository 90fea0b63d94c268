//! Stopping and deleting sessions. The record changes first, and says what is still owed, so that
//! a teardown that is cut short is finished later.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::{OperatorName, SessionId};
use bulkhead_mesh::layout::remove_if_present;
use bulkhead_proto::egress::v1::CloseSessionRequest;
use bulkhead_proto::gateway::v1::{Session, SessionState, StopReason};
use bulkhead_proto::isolator::v1::{RemoveSandboxRequest, StopSandboxRequest};
use bulkhead_proto::keyvault::v1::DestroySessionKeyRequest;
use tonic::Code;

use super::live::Live;
use super::rows::{self, Row, Teardown};
use super::{Sessions, chat, commands, locked};
use crate::error::{Error, Result};
use crate::peers::call;
use crate::store::{now, time_to_proto};

/// How long the client of a main command has to leave, before the teardown competes with it for
/// the CPU and the disk. The way out is closed first.
const HEAD_START: Duration = Duration::from_millis(25);

impl Sessions {
    pub async fn stop(self: Arc<Self>, by: OperatorName, id: SessionId) -> Result<Session> {
        let _lock = self.lock(&id).await;
        let row = rows::get(self.store.readers(), &id).await?;
        self.end(row, StopReason::Requested, Teardown::Stop, Some(&by))
            .await?;
        self.get(&id).await
    }

    pub async fn delete(self: Arc<Self>, by: OperatorName, id: SessionId) -> Result<()> {
        let _lock = self.lock(&id).await;
        let row = rows::find(self.store.readers(), &id).await?;
        let row = row.ok_or_else(|| rows::unknown(&id))?;
        self.end(row, StopReason::Requested, Teardown::Delete, Some(&by))
            .await
    }

    /// Undoes a start. A new session leaves nothing, and a resumed one is stopped as it was.
    pub(super) async fn abandon(&self, row: Row) -> Result<()> {
        let teardown = if row.is_first_start() {
            Teardown::Delete
        } else {
            Teardown::Stop
        };
        self.end(row, StopReason::Lost, teardown, None).await
    }

    /// The caller holds the session's lock. Clients are let go as soon as the end is recorded, and
    /// the sandbox is torn down even if it cannot be.
    pub(super) async fn end(
        &self,
        mut row: Row,
        reason: StopReason,
        teardown: Teardown,
        by: Option<&OperatorName>,
    ) -> Result<()> {
        row.owed = row.owed.max(Some(teardown));
        let live = self.live(&row.id);
        let recorded = self.record_end(&row, live.as_deref(), reason, by).await;
        locked(&self.live).remove(&row.id);
        if let Some(live) = live {
            live.end(reason);
        }
        if recorded.is_err() {
            self.reconcile_soon();
        }
        if reason == StopReason::Exited && self.close_way_out(&row.id).await.is_ok() {
            tokio::time::sleep(HEAD_START).await;
        }
        let torn_down = self.tear_down(&row).await;
        recorded.and(torn_down)
    }

    async fn record_end(
        &self,
        ending: &Row,
        live: Option<&Live>,
        reason: StopReason,
        by: Option<&OperatorName>,
    ) -> Result<()> {
        // What an operator asks for must outlast power loss. The rest, power loss would end anyway.
        let mut write = match by {
            Some(_) => self.store.durable().await?,
            None => self.store.quick().await?,
        };
        let row = rows::find(write.sql(), &ending.id).await?;
        let mut row = row.unwrap_or_else(|| ending.clone());
        let state = row.session.state();
        if state == SessionState::Running {
            row.session.stop_time = time_to_proto(now());
            row.session.set_stop_reason(reason);
            row.session.exit = live.and_then(|live| live.main.borrow().exit);
            if let Some(exit) = row.session.exit {
                let record = commands::exited(row.record("command.exited"), exit);
                write
                    .audit(
                        record
                            .detail("program", &row.session.program)
                            .detail("main", true),
                    )
                    .await?;
            }
            let record = row.record("session.stopped").by(by);
            write
                .audit(record.detail("reason", reason.as_str_name()))
                .await?;
            if let Some(key) = live.and_then(|live| live.key.get()) {
                let why = format!("the session stopped: {}", rows::explain(reason));
                chat::fail_open_turns(&mut write, &row.id, key, &why).await?;
            }
        }
        let deletes = ending.owed == Some(Teardown::Delete) && row.owed != ending.owed;
        if deletes && state != SessionState::Starting {
            write.audit(row.record("session.deleted").by(by)).await?;
        }
        row.session.set_state(SessionState::Stopped);
        row.owed = ending.owed;
        row.save(&mut write).await?;
        write.commit().await
    }

    /// Has each service do what is owed, whether or not the others can.
    pub(super) async fn tear_down(&self, row: &Row) -> Result<()> {
        let Some(teardown) = row.owed else {
            return Ok(());
        };
        let Err(error) = self.tear_down_parts(&row.id, teardown).await else {
            return Ok(());
        };
        self.reconcile_soon();
        Err(Error::Unavailable(format!(
            "session {} is recorded as ended, and the rest is done as soon as it can be: {error}",
            row.id
        )))
    }

    async fn tear_down_parts(&self, id: &SessionId, teardown: Teardown) -> Result<()> {
        if let Err(error) = remove_if_present(&self.control_socket(id)) {
            tracing::warn!(session = %id, %error, "cannot remove a control socket");
        }
        let session_id = id.to_string();
        let close = self.close_way_out(id);
        let settled = match teardown {
            Teardown::Stop => {
                let stop = call!(
                    self.peers,
                    isolator.stop_sandbox(StopSandboxRequest { session_id })
                );
                let (closed, stopped) = tokio::join!(close, stop);
                done(closed).and(done(stopped))?;
                done(self.fail_turns_left_open(id).await)?;
                "UPDATE sessions SET owed = NULL WHERE id = ?"
            }
            Teardown::Delete => {
                let request = DestroySessionKeyRequest {
                    session_id: session_id.clone(),
                };
                let destroy = call!(self.peers, keyvault.destroy_session_key(request));
                let (closed, destroyed) = tokio::join!(close, destroy);
                // Last, as it takes away the directory in which the proxy listens.
                let request = RemoveSandboxRequest { session_id };
                let removed = call!(self.peers, isolator.remove_sandbox(request)).await;
                done(closed).and(done(destroyed)).and(done(removed))?;
                "DELETE FROM sessions WHERE id = ?"
            }
        };
        let mut write = self.store.quick().await?;
        sqlx::query(settled)
            .bind(id.as_str())
            .execute(write.sql())
            .await?;
        write.commit().await
    }

    async fn close_way_out(&self, id: &SessionId) -> Result<()> {
        let session_id = id.to_string();
        let request = CloseSessionRequest { session_id };
        call!(self.peers, proxy.close_session(request))
            .await
            .map(drop)
    }
}

/// What is not there needs no removing.
fn done<T>(reply: Result<T>) -> Result<()> {
    match reply {
        Err(error) if error.code() != Code::NotFound => Err(error),
        _ => Ok(()),
    }
}
