//! Creating and resuming sessions. Whatever fails is undone.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::{GroupName, OperatorName, SessionId};
use bulkhead_proto::gateway::v1::{Command, Runtime, Session, SessionState, StopReason};
use bulkhead_proto::guest::v1::StartMainRequest;
use bulkhead_proto::isolator::v1::{
    ClaimSandboxRequest, CreateSandboxRequest, Sandbox, StartSandboxRequest,
};
use bulkhead_proto::keyvault::v1::CreateSessionKeyRequest;
use futures::TryFutureExt;
use futures::future::ready;
use tokio_util::sync::CancellationToken;

use super::control::Door;
use super::live::{Guest, Live};
use super::rows::{self, Row};
use super::{Sessions, commands, queues};
use crate::error::{Error, Result};
use crate::peers::call;

/// How long a started sandbox has to dial in and take its configuration.
const GUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Who wants a sandbox, and for what.
pub struct Launch {
    pub by: OperatorName,
    /// A main command to start with no client.
    pub command: Option<Command>,
    /// Cancelled if the caller goes.
    pub hung_up: CancellationToken,
}

/// A sandbox whose guest has taken its configuration, and in which nothing else has run.
struct Booted {
    sandbox: Sandbox,
    live: Arc<Live>,
    guest: Guest,
}

impl Sessions {
    pub async fn create(
        self: Arc<Self>,
        group: GroupName,
        runtime: Runtime,
        launch: Launch,
    ) -> Result<Session> {
        self.changes.require_group(&group)?;
        if let Some(session) = self.start_warm(&group, runtime, &launch).await? {
            return Ok(session);
        }
        let request = CreateSandboxRequest {
            group: group.to_string(),
            runtime: runtime.into(),
        };
        let minting = self.minting.read().await;
        let sandbox = call!(self.peers, isolator.create_sandbox(request))
            .await?
            .sandbox;
        let id: SessionId = sandbox.unwrap_or_default().session_id.parse()?;
        let _lock = self.lock(&id).await;
        drop(minting);

        self.start_cold(launch.row(id, group), &launch).await
    }

    pub async fn resume(self: Arc<Self>, id: SessionId, launch: Launch) -> Result<Session> {
        let _lock = self.lock(&id).await;
        let mut row = rows::get(self.store.readers(), &id).await?;
        // A start holds the lock, so this one was cut short by a crash.
        if row.session.state() == SessionState::Starting {
            self.abandon(row).await?;
            row = rows::get(self.store.readers(), &id).await?;
        }
        if row.session.state() != SessionState::Stopped {
            return Err(Error::Conflict(format!(
                "session {id} is already running; join it with `bulkhead attach {id}`"
            )));
        }
        self.tear_down(&row).await?;
        row.owed = None;
        row.session.set_state(SessionState::Starting);
        self.start_cold(row, &launch).await
    }

    /// `None` if the pool has no sandbox that works, and then nothing has run.
    async fn start_warm(
        self: &Arc<Self>,
        group: &GroupName,
        runtime: Runtime,
        launch: &Launch,
    ) -> Result<Option<Session>> {
        let Some((id, door)) = self.pool.take(group, runtime) else {
            return Ok(None);
        };
        let _lock = self.lock(&id).await;
        let session_id = id.to_string();
        let claim = call!(
            self.peers,
            isolator.claim_sandbox(ClaimSandboxRequest { session_id })
        );
        let Ok(claimed) = claim.await else {
            self.pool.forget(&id);
            // The claim may have been made, and only its reply lost.
            self.reconcile_soon();
            return Ok(None);
        };

        let row = launch.row(id, group.clone());
        let started = ready(Ok(claimed.sandbox.unwrap_or_default()));
        let booting = self.boot(&row, door, started, launch);
        match self.or_undo(&row, booting).await {
            Ok(booted) => self
                .or_undo(&row, self.begin(row.clone(), booted, launch))
                .await
                .map(Some),
            Err(Error::Ended(_) | Error::Unavailable(_)) if !launch.hung_up.is_cancelled() => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    async fn start_cold(self: &Arc<Self>, row: Row, launch: &Launch) -> Result<Session> {
        let session_id = row.id.to_string();
        let start = call!(
            self.peers,
            isolator.start_sandbox(StartSandboxRequest { session_id })
        );
        let started = start.map_ok(|reply| reply.sandbox.unwrap_or_default());
        let starting = async {
            let door = self.open_door(&row.id)?;
            let booted = self.boot(&row, door, started, launch).await?;
            self.begin(row.clone(), booted, launch).await
        };
        self.or_undo(&row, starting).await
    }

    async fn or_undo<T>(&self, row: &Row, step: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = step.await;
        if outcome.is_err()
            && let Err(error) = self.abandon(row.clone()).await
        {
            tracing::warn!(?error, "cannot yet undo a failed start: {error}");
        }
        outcome
    }

    /// Gives a sandbox its key and its way out, and waits for its guest.
    async fn boot(
        self: &Arc<Self>,
        row: &Row,
        door: Door,
        started: impl Future<Output = Result<Sandbox>>,
        launch: &Launch,
    ) -> Result<Booted> {
        let live = self.make_live(row);
        // The sandbox can start alongside the rest, as nothing but the guest runs in it until it
        // is configured. None is cut short, so none is still under way if the start is undone.
        let (started, saved, keyed, opened) = tokio::join!(
            started,
            self.save(row),
            live.key.get_or_try_init(|| self.first_key(row)),
            self.ca_certificate(&live),
        );
        let sandbox = started?;
        saved.and(keyed).and(opened)?;
        self.answer_guest(&live, door);

        let guest = tokio::select! {
            biased;
            () = launch.hung_up.cancelled() => return Err(hung_up()),
            guest = live.connected() => guest,
            reason = self.sandbox_ended(&live) => {
                let why = rows::explain(reason);
                return Err(Error::Ended(format!("the session stopped as it started: {why}")));
            }
            () = tokio::time::sleep(GUEST_TIMEOUT) => {
                return Err(Error::Unavailable(
                    "the sandbox started, but its guest did not connect; run `bulkhead doctor`".into(),
                ));
            }
        };
        Ok(Booted {
            sandbox,
            live,
            guest,
        })
    }

    /// Records the session as running, and starts its main command if it has one.
    async fn begin(
        self: &Arc<Self>,
        mut row: Row,
        booted: Booted,
        launch: &Launch,
    ) -> Result<Session> {
        let Booted {
            sandbox,
            live,
            mut guest,
        } = booted;
        let kind = if row.is_first_start() {
            "session.started"
        } else {
            "session.resumed"
        };
        row.session = running(row.session, sandbox);
        let record = row.record(kind).by(&launch.by);
        let record = record.detail("runtime", row.session.runtime().as_str_name());
        let mut write = self.store.quick().await?;
        write
            .audit(record.detail("image_id", &row.session.image_id))
            .await?;
        if let Some(command) = &launch.command {
            commands::note_start(&mut write, &mut row, &launch.by, command, true).await?;
        }
        row.save(&mut write).await?;
        write.commit().await?;

        if let Some(command) = launch.command.clone() {
            let request = StartMainRequest {
                command: Some(command),
            };
            self.guest_reply(&live, guest.start_main(request)).await?;
        }
        if launch.hung_up.is_cancelled() {
            return Err(hung_up());
        }
        self.supervise(live, &row.session);
        Ok(row.session)
    }

    async fn save(&self, row: &Row) -> Result<()> {
        let mut write = self.store.quick().await?;
        row.save(&mut write).await?;
        write.commit().await
    }

    async fn first_key(&self, row: &Row) -> Result<bulkhead_seal::SessionKey> {
        if !row.is_first_start() {
            return self.fetch_key(&row.id).await;
        }
        let session_id = row.id.to_string();
        let request = CreateSessionKeyRequest { session_id };
        queues::parse_key(
            call!(self.peers, keyvault.create_session_key(request))
                .await?
                .key,
        )
    }
}

impl Launch {
    fn row(&self, id: SessionId, group: GroupName) -> Row {
        let mut row = Row::new(id, group);
        row.session.created_by = self.by.to_string();
        row
    }
}

impl Row {
    /// A session that is being resumed still says when it last stopped.
    pub fn is_first_start(&self) -> bool {
        self.session.stop_time.is_none()
    }
}

fn running(session: Session, sandbox: Sandbox) -> Session {
    Session {
        state: SessionState::Running.into(),
        runtime: sandbox.runtime,
        workspace: sandbox.workspace,
        image: sandbox.image,
        image_id: sandbox.image_id,
        limits: sandbox.limits,
        stop_time: None,
        stop_reason: StopReason::Unspecified.into(),
        program: String::new(),
        exit: None,
        ..session
    }
}

fn hung_up() -> Error {
    Error::Ended("the caller left before the session had started".into())
}
