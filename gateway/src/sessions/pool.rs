//! The gateway's side of the warm pool.
//!
//! The isolator decides what is pooled. The gateway only listens on each sandbox's control socket,
//! so that its guest is already waiting when it is claimed. Until then it says nothing to the
//! guest, and nothing of the sandbox to the keyvault or the proxy.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::gateway::v1::{self as pb, Runtime};
use bulkhead_proto::isolator::v1::{Sandbox, WatchPoolRequest, WatchPoolResponse};

use super::control::Door;
use super::{Sessions, locked};
use crate::error::Result;
use crate::peers::call;

const REWATCH_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Pool(Mutex<Stock>);

#[derive(Default)]
struct Stock {
    /// `None` while the isolator is not heard from.
    size: Option<u32>,
    default_runtime: Runtime,
    /// Oldest first.
    waiting: Vec<Waiting>,
}

struct Waiting {
    id: SessionId,
    sandbox: Sandbox,
    /// `None` once it is taken. The entry stays for as long as the isolator lists it, so that a
    /// late list never has the gateway listen in a session's place.
    door: Option<Door>,
}

impl Sessions {
    pub fn pool_status(&self) -> Option<pb::Pool> {
        let mut stock = locked(&self.pool.0);
        let mut ready = BTreeMap::<_, u32>::new();
        for waiting in &mut stock.waiting {
            let key = (waiting.sandbox.group.clone(), waiting.sandbox.runtime);
            *ready.entry(key).or_default() += u32::from(waiting.is_ready());
        }
        let group = |((group, runtime), ready)| pb::pool::Group {
            group,
            runtime,
            ready,
        };
        let groups = ready.into_iter().map(group).collect();
        stock.size.map(|size| pb::Pool { size, groups })
    }

    pub(super) async fn follow_pool(self: Arc<Self>) {
        loop {
            if let Err(error) = self.watch_pool().await {
                tracing::debug!(?error, "cannot watch the pool");
            }
            locked(&self.pool.0).size = None;
            tokio::time::sleep(REWATCH_PAUSE).await;
        }
    }

    async fn watch_pool(&self) -> Result<()> {
        let mut lists = call!(self.peers, isolator.watch_pool(WatchPoolRequest {})).await?;
        while let Ok(Some(list)) = lists.message().await {
            self.mirror_pool(list);
        }
        Ok(())
    }

    fn mirror_pool(&self, list: WatchPoolResponse) {
        let mut stock = locked(&self.pool.0);
        (stock.size, stock.default_runtime) = (Some(list.size), list.default_runtime());
        let mut known = std::mem::take(&mut stock.waiting);
        let mirror = |sandbox: Sandbox| {
            let id: SessionId = sandbox.session_id.parse().ok()?;
            let door = match known.iter_mut().find(|known| known.id == id) {
                Some(known) => known.door.take(),
                None => Some(self.open_door(&id).ok()?),
            };
            Some(Waiting { id, sandbox, door })
        };
        stock.waiting = list.sandboxes.into_iter().filter_map(mirror).collect();
    }
}

impl Pool {
    /// The group's oldest sandbox whose guest is waiting. No other caller gets it.
    pub(super) fn take(&self, group: &GroupName, runtime: Runtime) -> Option<(SessionId, Door)> {
        let mut stock = locked(&self.0);
        let runtime = match runtime {
            Runtime::Unspecified => stock.default_runtime,
            named => named,
        };
        stock.waiting.iter_mut().find_map(|waiting| {
            let sandbox = &waiting.sandbox;
            let fits = sandbox.group == group.as_str() && sandbox.runtime() == runtime;
            if !(fits && waiting.is_ready()) {
                return None;
            }
            Some((waiting.id.clone(), waiting.door.take()?))
        })
    }

    /// After a failed claim. Should the isolator still hold the sandbox, its next list brings it back.
    pub(super) fn forget(&self, id: &SessionId) {
        locked(&self.0).waiting.retain(|waiting| waiting.id != *id);
    }
}

impl Waiting {
    fn is_ready(&mut self) -> bool {
        self.sandbox.running && self.door.as_mut().is_some_and(Door::has_caller)
    }
}
