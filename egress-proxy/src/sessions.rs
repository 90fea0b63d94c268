//! Open sessions: their sockets, what each holds, and cutting what they run.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_enforcer::Grants;
use bulkhead_grants::{GrantId, GroupName, SessionId};
use bulkhead_mesh::layout::remove_if_present;
use bulkhead_mesh::socket;
use bulkhead_proto::sandbox::EGRESS_SOCKET;
use futures::future::join_all;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::Error;
use crate::audit::RefusalQuota;
use crate::budget::SessionAccount;
use crate::content::SessionMemory;
use crate::pace::Pace;
use crate::resolver::Resolver;
use crate::trace::Blocked;
use crate::upstream::Pools;
use crate::{Proxy, connection, lock};

/// How long requests in progress may go on after a shutdown begins.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Sessions {
    open: Mutex<HashMap<SessionId, Arc<Session>>>,
    /// Held throughout each opening and closing.
    turn: tokio::sync::Mutex<()>,
}

/// Everything that a sandbox can use up is its own, so that it can starve no other.
pub struct Session {
    pub proxy: Arc<Proxy>,
    pub id: SessionId,
    pub group: GroupName,
    pub account: Mutex<SessionAccount>,
    pub blocked: Mutex<Blocked>,
    pub memory: SessionMemory,
    pub pace: Pace,
    pub pools: Pools,
    pub refusals: Mutex<RefusalQuota>,
    pub resolver: Resolver,
    /// Cancelled to end the listener and every connection.
    pub closed: CancellationToken,
    pub tasks: TaskTracker,
    running: Mutex<RunningWork>,
}

#[derive(Default)]
struct RunningWork {
    last_key: u64,
    /// Each grant in use, and what cuts the connection that uses it.
    work: HashMap<u64, (GrantId, CancellationToken)>,
}

/// While this lives, the end of its grant cuts its connection.
pub struct Running {
    session: Arc<Session>,
    key: u64,
}

impl Proxy {
    pub(crate) async fn open_session(
        self: &Arc<Self>,
        id: SessionId,
        group: GroupName,
    ) -> Result<(), Error> {
        let _turn = self.sessions.turn.lock().await;
        let open = lock(&self.sessions.open).get(&id).cloned();
        match open {
            Some(open) if open.group != group => return Err(Error::OtherGroup),
            Some(_) if self.socket(&id).exists() => return Ok(()),
            // Its directory was made anew, for a new sandbox.
            Some(_) => self.stop_serving(&id).await,
            None => {}
        }
        sqlx::query("INSERT OR REPLACE INTO sessions (id, group_name) VALUES (?, ?)")
            .bind(id.as_str())
            .bind(group.as_str())
            .execute(self.database.quick())
            .await?;
        self.start_serving(id, group).await
    }

    pub(crate) async fn close_session(&self, id: &SessionId) -> Result<(), Error> {
        let _turn = self.sessions.turn.lock().await;
        self.stop_serving(id).await;
        // The isolator removes the whole directory in any case.
        let _ = remove_if_present(&self.socket(id));
        let forget = sqlx::query("DELETE FROM sessions WHERE id = ?").bind(id.as_str());
        forget.execute(self.database.quick()).await?;
        Ok(())
    }

    /// Serves again the sessions that were open when the proxy last stopped.
    pub(crate) async fn reopen_sessions(self: &Arc<Self>) -> Result<(), Error> {
        let rows = sqlx::query_as::<_, (String, String)>("SELECT id, group_name FROM sessions");
        for (id, group) in rows.fetch_all(self.database.readers()).await? {
            let id: SessionId = id.parse()?;
            match self.start_serving(id.clone(), group.parse()?).await {
                Err(Error::Listen(error)) if error.kind() == ErrorKind::NotFound => {
                    self.close_session(&id).await?;
                }
                Err(error @ Error::Listen(_)) => tracing::warn!(session = %id, "{error}"),
                started => started?,
            }
        }
        Ok(())
    }

    /// Cuts work as grants expire or lose their approvers.
    pub(crate) async fn follow_ledger(&self) {
        let mut grants = self.ledger.subscribe();
        while grants.changed().await.is_ok() {
            self.cut_ended_work();
        }
    }

    /// Once this returns, no connection carries on under a grant that has ended.
    pub(crate) fn cut_ended_work(&self) {
        let grants = self.ledger.subscribe().borrow().clone();
        for session in lock(&self.sessions.open).values() {
            let running = lock(&session.running);
            let ended = running
                .work
                .values()
                .filter(|(id, _)| has_ended(&grants, id));
            ended.for_each(|(_, connection)| connection.cancel());
        }
    }

    pub(crate) async fn drain_sessions(&self) {
        let sessions = std::mem::take(&mut *lock(&self.sessions.open));
        join_all(sessions.into_values().map(Session::drain)).await;
    }

    async fn start_serving(self: &Arc<Self>, id: SessionId, group: GroupName) -> Result<(), Error> {
        // A session that is opened again may have usage that is only in the journal.
        self.journal.fold().await?;
        let account = SessionAccount::load(&self.database, &id).await?;
        let listener = socket::listen(&self.socket(&id)).map_err(Error::Listen)?;
        let session = Arc::new(Session {
            proxy: self.clone(),
            id: id.clone(),
            group,
            account: Mutex::new(account),
            blocked: Mutex::default(),
            memory: SessionMemory::new(&self.memory),
            pace: Pace::default(),
            pools: Pools::new(self.dialler.clone()),
            refusals: Mutex::default(),
            resolver: Resolver::default(),
            closed: CancellationToken::new(),
            tasks: TaskTracker::new(),
            running: Mutex::default(),
        });
        lock(&self.sessions.open).insert(id, session.clone());
        (session.tasks).spawn(connection::listen(session.clone(), listener));
        // A closed tracker still takes tasks. Closing only lets `wait` return once it is empty.
        session.tasks.close();
        Ok(())
    }

    async fn stop_serving(&self, id: &SessionId) {
        let session = lock(&self.sessions.open).remove(id);
        if let Some(session) = session {
            session.end().await;
        }
    }

    fn socket(&self, id: &SessionId) -> PathBuf {
        let directory = self.mesh.layout.egress().join(id.as_str());
        directory.join(EGRESS_SOCKET)
    }
}

impl Session {
    /// Ties a connection to a grant. `None` if the grant has already ended.
    pub fn run_under(
        self: &Arc<Self>,
        grant: &GrantId,
        connection: &CancellationToken,
    ) -> Option<Running> {
        let key = {
            let mut running = lock(&self.running);
            running.last_key += 1;
            let key = running.last_key;
            (running.work).insert(key, (grant.clone(), connection.clone()));
            key
        };
        let session = self.clone();
        let running = Running { session, key };
        // Read after the entry is made, so that a revocation is seen either here or by the sweep.
        let ended = has_ended(&self.proxy.ledger.subscribe().borrow(), grant);
        (!ended).then_some(running)
    }

    async fn drain(self: Arc<Self>) {
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.tasks.wait()).await;
        self.end().await;
    }

    /// Returns once every connection is cut and every call is charged.
    async fn end(&self) {
        self.closed.cancel();
        self.tasks.wait().await;
    }
}

impl Running {
    pub fn session(&self) -> &Session {
        &self.session
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        lock(&self.session.running).work.remove(&self.key);
    }
}

fn has_ended(grants: &Grants, id: &GrantId) -> bool {
    (grants.get(id)).is_none_or(|held| held.state().ends_running_work())
}
