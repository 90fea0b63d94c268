//! Sessions: their sandboxes, commands and queues.

mod chat;
mod commands;
mod control;
mod exchange;
mod files;
mod live;
mod pool;
mod queues;
mod recover;
mod rows;
mod start;
mod stop;
mod supervise;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bulkhead_grants::SessionId;
use bulkhead_mesh::{Layout, Mesh, telemetry};
use bulkhead_proto::gateway::v1 as pb;
use tokio::sync::{Notify, OwnedMutexGuard, RwLock};
use tracing::Span;

pub use self::commands::Run;
pub use self::files::Parts;
use self::live::Live;
use self::pool::Pool;
pub use self::rows::{Filter, group_of, unknown};
pub use self::start::Launch;
use crate::changes::Changes;
use crate::error::Result;
use crate::page::Page;
use crate::peers::Peers;
use crate::store::Store;
use crate::tasks::Tasks;

type Locks = Mutex<HashMap<SessionId, Weak<tokio::sync::Mutex<()>>>>;

pub struct Sessions {
    layout: Layout,
    store: Store,
    peers: Arc<Peers>,
    tasks: Tasks,
    changes: Arc<Changes>,
    /// The sessions that have a sandbox.
    live: Mutex<HashMap<SessionId, Arc<Live>>>,
    pool: Pool,
    locks: Locks,
    /// A session does one job on its files at a time.
    copying: Locks,
    /// Read while a sandbox may exist whose session is not yet locked.
    minting: RwLock<()>,
    unreconciled: Notify,
}

impl Sessions {
    pub async fn start(
        mesh: &Mesh,
        store: &Store,
        peers: &Arc<Peers>,
        tasks: &Tasks,
        changes: &Arc<Changes>,
    ) -> Result<Arc<Self>> {
        let sessions = Arc::new(Self {
            layout: mesh.layout.clone(),
            store: store.clone(),
            peers: peers.clone(),
            tasks: tasks.clone(),
            changes: changes.clone(),
            live: Mutex::default(),
            pool: Pool::default(),
            locks: Mutex::default(),
            copying: Mutex::default(),
            minting: RwLock::default(),
            unreconciled: Notify::new(),
        });
        sessions.revive().await?;
        tasks.background(sessions.clone().keep_reconciled());
        tasks.background(sessions.clone().follow_pool());
        Ok(sessions)
    }

    pub async fn get(&self, id: &SessionId) -> Result<pb::Session> {
        Ok(rows::get(self.store.readers(), id).await?.session)
    }

    /// Newest first.
    pub async fn list(
        &self,
        filter: &Filter,
        page: &Page<i64>,
    ) -> Result<(Vec<pb::Session>, String)> {
        let found = rows::list(self.store.readers(), filter, page).await?;
        Ok(page.fill(found.into_iter().map(|row| (row.position, row.session))))
    }

    pub fn live(&self, id: &SessionId) -> Option<Arc<Live>> {
        locked(&self.live).get(id).cloned()
    }

    async fn running(&self, id: &SessionId) -> Result<Arc<Live>> {
        telemetry::set_session(&Span::current(), id.as_str());
        let row = rows::get(self.store.readers(), id).await?;
        row.require_running()?;
        self.live(id)
            .ok_or_else(|| rows::not_running(id, pb::StopReason::Lost))
    }

    /// Held to start, stop or delete a session, until the other services have done their part.
    async fn lock(&self, id: &SessionId) -> OwnedMutexGuard<()> {
        telemetry::set_session(&Span::current(), id.as_str());
        take_turn(&self.locks, id).await
    }
}

async fn take_turn(locks: &Locks, id: &SessionId) -> OwnedMutexGuard<()> {
    let lock = {
        let mut locks = locked(locks);
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(id.clone(), Arc::downgrade(&lock));
        lock
    };
    lock.lock_owned().await
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
