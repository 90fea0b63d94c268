//! The life of each session: create, start, stop, remove.

mod copier;
mod launch;
mod locks;
mod pool;
mod shelves;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_enforcer::{Event, Ledger};
use bulkhead_grants::{Deployment, GroupName, SessionId, Workspace};
use bulkhead_mesh::Mesh;
use bulkhead_proto::gateway::v1::StopReason;
use tokio::sync::watch::Sender;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::config::Config;
use crate::engine::{Engine, Role, Standing};
use crate::error::{Error, Result};
use crate::images::Images;
use crate::leaves::Leaves;
use crate::meter;
use crate::plan::Plan;
use crate::publish::Published;
use crate::runtimes::{Runtime, Runtimes};
use crate::store::{Reason, Session, State, Store};
use locks::Locks;
use shelves::Shelves;

/// How long operations in progress may delay a shutdown. The next run tidies up after the rest.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Sandboxes {
    pub(crate) engine: Engine,
    pub(crate) runtimes: Runtimes,
    config: Config,
    cpus: u32,
    ledger: Ledger,
    store: Store,
    images: Images,
    published: Published,
    control: Leaves,
    egress: Leaves,
    /// The sessions that are running or starting.
    live: Sender<HashMap<SessionId, Session>>,
    pool: Sender<Shelves>,
    locks: Locks,
    tasks: TaskTracker,
    shutdown: CancellationToken,
}

impl Sandboxes {
    pub(crate) async fn open(
        mesh: &Mesh,
        config: Config,
        ledger: Ledger,
        store: Store,
    ) -> anyhow::Result<Arc<Self>> {
        let deployment = Deployment::load(&mesh.layout.trust())?;
        let engine = Engine::connect(&config.engine_socket, deployment.id).await?;
        let about = engine.describe().await?;
        let runtimes = Runtimes::new(deployment.posture, about.gvisor)?;
        let [control, egress, guest] = config.host_paths.locate(&engine, &mesh.layout).await?;
        let running = store.running().await?.into_iter();
        let sandboxes = Arc::new(Self {
            published: Published::new(guest, &config)?,
            control: Leaves::new(control, config.control_gid)?,
            egress: Leaves::new(egress, config.egress_gid)?,
            live: Sender::new(running.map(|s| (s.id.clone(), s)).collect()),
            pool: Sender::new(Shelves::new(config.pool)),
            cpus: about.cpus,
            engine,
            runtimes,
            config,
            ledger,
            store,
            images: Images::default(),
            locks: Locks::default(),
            tasks: TaskTracker::new(),
            shutdown: mesh.shutdown.child_token(),
        });
        sandboxes.recover().await?;
        sandboxes.watch();
        let runtime = sandboxes.runtimes.preferred().name();
        tracing::info!(engine = about.version, runtime, "ready to build sandboxes");
        Ok(sandboxes)
    }

    pub(crate) async fn close(self: &Arc<Self>) {
        self.shutdown.cancel();
        self.tasks.close();
        let closing = async {
            self.empty_pool().await;
            self.tasks.wait().await;
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, closing).await;
    }

    pub(crate) async fn create(
        self: &Arc<Self>,
        group: GroupName,
        runtime: Option<Runtime>,
    ) -> Result<Session> {
        self.exclusively(SessionId::generate(), async move |this, id| {
            let refusal = Event::new("sandbox.refused").group(&group);
            let created = this.mint(id, group, runtime, State::Created).await;
            if let Err(why) = &created {
                this.store.note_refusal(refusal, why).await;
            }
            created
        })
        .await
    }

    /// Starting a running sandbox changes nothing.
    pub(crate) async fn start(self: &Arc<Self>, id: SessionId) -> Result<Session> {
        self.exclusively(id, async |this, id| {
            let session = this.refresh(this.store.get(&id).await?).await?;
            if session.is_running() {
                return Ok(session);
            }
            this.pool.send_modify(Shelves::postpone);
            let started = this.launch(&session).await;
            match &started {
                Ok(_) if session.state == State::Created && !session.group.is_doctor() => {
                    this.pool.send_modify(|pool| pool.note_use(&session));
                }
                Ok(_) => {}
                Err(why) => {
                    let refusal = session.event("sandbox.refused");
                    this.store.note_refusal(refusal, why).await;
                }
            }
            started
        })
        .await
    }

    pub(crate) async fn stop(self: &Arc<Self>, id: SessionId) -> Result<()> {
        self.exclusively(id, async |this, id| {
            let session = this.refresh(this.store.get(&id).await?).await?;
            if session.is_running() {
                this.end(session, Reason::Requested).await?;
            }
            Ok(())
        })
        .await
    }

    pub(crate) async fn remove(self: &Arc<Self>, id: SessionId) -> Result<()> {
        self.exclusively(id, async |this, id| this.purge(&id).await)
            .await
    }

    pub(crate) async fn get(self: &Arc<Self>, id: SessionId) -> Result<Session> {
        self.exclusively(id, async |this, id| {
            this.refresh(this.store.get(&id).await?).await
        })
        .await
    }

    pub(crate) async fn list(&self) -> Result<Vec<Session>> {
        let mut sessions = self.store.all().await?;
        sessions.retain(|session| !session.is_pooled());
        Ok(sessions)
    }

    /// Runs an operation once the session's earlier ones are done, and to its end even if the
    /// caller hangs up.
    async fn exclusively<T, F>(
        self: &Arc<Self>,
        id: SessionId,
        operation: impl FnOnce(Arc<Self>, SessionId) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let this = self.clone();
        let task = async move {
            let _turn = this.locks.acquire(&id).await;
            operation(this, id).await
        };
        let finished = self.tasks.spawn(task.in_current_span()).await;
        finished.map_err(|_| Error::Interrupted)?
    }

    async fn mint(
        &self,
        id: SessionId,
        group: GroupName,
        runtime: Option<Runtime>,
        state: State,
    ) -> Result<Session> {
        let runtime = runtime.unwrap_or_else(|| self.runtimes.preferred());
        self.runtimes.check(runtime)?;
        let plan = Plan::new(&*self.ledger.grants().await?, &group, None)?;
        self.check_capacity(self.live.borrow().len())?;
        let session = Session {
            id,
            group,
            runtime,
            plan,
            image_id: None,
            state,
        };
        let id = &session.id;
        self.store.insert(&session).await?;
        if let Err(error) = self.control.make(id).and_then(|()| self.egress.make(id)) {
            self.remove_leaves(id).await;
            self.store.bury(id).await?;
            return Err(error.into());
        }
        Ok(session)
    }

    /// Notices if the engine no longer runs a sandbox that is on record as running.
    async fn refresh(&self, session: Session) -> Result<Session> {
        if !session.is_running() {
            return Ok(session);
        }
        let standing = |role| self.engine.standing(&session.id, role);
        let reason = match standing(Role::Sandbox).await? {
            Standing::Running if session.plan.workspace == Workspace::Scratch => {
                return Ok(session);
            }
            Standing::Running => match standing(Role::Meter).await? {
                Standing::Running => return Ok(session),
                Standing::Exited(meter::PAST_LIMIT) => Reason::DiskLimit,
                Standing::Exited(meter::BELOW_FLOOR) => Reason::DiskFloor,
                // With no meter there is no limit.
                _ => Reason::Lost,
            },
            Standing::OutOfMemory => Reason::OutOfMemory,
            Standing::Exited(_) | Standing::Missing => Reason::Lost,
        };
        self.end(session, reason).await
    }

    /// The containers go first, so that a sandbox ends even when that cannot be written down.
    async fn end(&self, mut session: Session, reason: Reason) -> Result<Session> {
        self.engine.destroy(&session.id, None).await?;
        session.state = State::Stopped(reason);
        let name = StopReason::from(reason).as_str_name();
        let mut event = session.event("sandbox.ended").detail("reason", name);
        if reason == Reason::DiskFloor {
            event = event.detail(
                "message",
                "the engine's disk is nearly full; free some space",
            );
        }
        let event = (reason != Reason::Requested).then_some(event);
        self.store.update(&session, event).await?;
        self.release(&session.id);
        tracing::info!(session = %session.id, reason = name, "a sandbox ended");
        Ok(session)
    }

    async fn purge(&self, id: &SessionId) -> Result<()> {
        self.engine.destroy(id, None).await?;
        self.store.bury(id).await?;
        self.release(id);
        self.remove_leaves(id).await;
        self.engine.remove_volume(id).await?;
        self.pool.send_if_modified(|pool| pool.remove(id));
        Ok(())
    }

    fn check_capacity(&self, live: usize) -> Result<()> {
        if live >= self.config.max_sessions {
            return Err(Error::AtCapacity(self.config.max_sessions));
        }
        Ok(())
    }

    fn release(&self, id: &SessionId) {
        self.live.send_if_modified(|live| live.remove(id).is_some());
    }

    async fn remove_leaves(&self, id: &SessionId) {
        tokio::join!(self.control.remove(id), self.egress.remove(id));
    }
}
