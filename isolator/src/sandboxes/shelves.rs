//! The warm pool's books: which groups it serves, what it holds, and what is due next.

use bulkhead_enforcer::Grants;
use bulkhead_grants::{GroupName, SessionId};
use tokio::time::{Duration, Instant};

use super::launch::Built;
use crate::config::PoolConfig;
use crate::runtimes::Runtime;
use crate::store::Session;

/// How long a refill keeps clear of a session's start, so as not to take its CPU.
const REFILL_DELAY: Duration = Duration::from_millis(300);

pub(super) struct Shelves {
    config: PoolConfig,
    /// Most recently used first.
    shelves: Vec<Shelf>,
    /// Oldest first.
    sandboxes: Vec<Pooled>,
    next_refill: Instant,
}

/// A group that has lately been used under a runtime.
struct Shelf {
    group: GroupName,
    runtime: Runtime,
    expires: Instant,
}

pub(super) struct Pooled {
    pub(super) session: Session,
    stage: Stage,
    /// Its `lifetime` counts only from its claim, so the wait has a bound of its own.
    expires: Instant,
}

enum Stage {
    Starting,
    Ready(Built),
    /// It can no longer be claimed, and is listed until all of it is gone.
    Doomed,
}

impl Shelves {
    pub(super) fn new(config: PoolConfig) -> Self {
        Self {
            config,
            shelves: Vec::new(),
            sandboxes: Vec::new(),
            next_refill: Instant::now(),
        }
    }

    pub(super) fn postpone(&mut self) {
        self.next_refill = Instant::now() + REFILL_DELAY;
    }

    /// A new session has started, so its group may want another.
    pub(super) fn note_use(&mut self, session: &Session) {
        self.postpone();
        self.close_shelf(&session.group, session.runtime);
        let shelf = Shelf {
            group: session.group.clone(),
            runtime: session.runtime,
            expires: Instant::now() + self.config.idle,
        };
        self.shelves.insert(0, shelf);
        self.shelves.truncate(self.config.groups);
    }

    /// A sandbox has died. Its group gets no more until it is next used, so nothing fails in a loop.
    pub(super) fn note_failure(&mut self, id: &SessionId) {
        if let Some(index) = self.index(id).filter(|&i| !self.sandboxes[i].is_doomed()) {
            self.sandboxes[index].stage = Stage::Doomed;
            self.shelves
                .retain(|shelf| !shelf.is_for(&self.sandboxes[index].session));
        }
    }

    pub(super) fn close_shelf(&mut self, group: &GroupName, runtime: Runtime) {
        self.shelves
            .retain(|shelf| shelf.group != *group || shelf.runtime != runtime);
    }

    pub(super) fn close_all(&mut self) {
        self.shelves.clear();
    }

    pub(super) fn add(&mut self, session: Session) {
        self.sandboxes.push(Pooled {
            session,
            stage: Stage::Starting,
            expires: Instant::now() + self.config.idle,
        });
    }

    pub(super) fn note_ready(&mut self, id: &SessionId, built: Built) {
        if let Some(index) = self.index(id).filter(|&i| !self.sandboxes[i].is_doomed()) {
            self.sandboxes[index].stage = Stage::Ready(built);
        }
    }

    /// Takes a sandbox out for good, if it is ready.
    pub(super) fn take(&mut self, id: &SessionId) -> Option<(Session, Built)> {
        let index = self.index(id).filter(|&i| self.sandboxes[i].is_ready())?;
        let Pooled { session, stage, .. } = self.sandboxes.remove(index);
        let Stage::Ready(built) = stage else {
            return None;
        };
        Some((session, built))
    }

    pub(super) fn remove(&mut self, id: &SessionId) -> bool {
        self.index(id).map(|i| self.sandboxes.remove(i)).is_some()
    }

    /// Dooms what is stale or unwanted, and the oldest of what `room` cannot hold. Returns whether
    /// there was any.
    pub(super) fn condemn(&mut self, grants: &Grants, mut room: usize) -> bool {
        self.shelves.retain(|shelf| shelf.expires > Instant::now());
        let mut any = false;
        for pooled in self.sandboxes.iter_mut().rev().filter(|it| !it.is_doomed()) {
            let session = &pooled.session;
            let is_wanted = pooled.expires > Instant::now()
                && self.shelves.iter().any(|shelf| shelf.is_for(session));
            if room > 0 && is_wanted && session.plan.is_current(grants, &session.group) {
                room -= 1;
            } else {
                (pooled.stage, any) = (Stage::Doomed, true);
            }
        }
        any
    }

    /// What to build now, if anything: one for the emptiest shelf.
    pub(super) fn shortage(&self, room: usize, now: Instant) -> Option<(GroupName, Runtime)> {
        if now < self.next_refill || self.len() >= room {
            return None;
        }
        let held = |shelf: &Shelf| {
            self.sandboxes
                .iter()
                .filter(|it| shelf.is_for(&it.session))
                .count()
        };
        let emptiest = self.shelves.iter().min_by_key(|shelf| held(shelf))?;
        (held(emptiest) < self.config.size).then(|| (emptiest.group.clone(), emptiest.runtime))
    }

    /// When time alone next makes something due.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let refill = Some(self.next_refill).filter(|&time| time > now);
        let waiting = self.sandboxes.iter().filter(|it| !it.is_doomed());
        self.shelves
            .iter()
            .map(|shelf| shelf.expires)
            .chain(waiting.map(|it| it.expires))
            .chain(refill)
            .min()
    }

    /// Each sandbox that is not doomed, and whether it is ready.
    pub(super) fn stock(&self) -> Vec<(Session, bool)> {
        let stock = self.sandboxes.iter().filter(|it| !it.is_doomed());
        stock
            .map(|it| (it.session.clone(), it.is_ready()))
            .collect()
    }

    pub(super) fn ids(&self, condition: impl Fn(&Pooled) -> bool) -> Vec<SessionId> {
        let found = self.sandboxes.iter().filter(|it| condition(it));
        found.map(|it| it.session.id.clone()).collect()
    }

    pub(super) fn holds(&self, id: &SessionId) -> bool {
        self.index(id).is_some()
    }

    pub(super) fn len(&self) -> usize {
        self.sandboxes.len()
    }

    fn index(&self, id: &SessionId) -> Option<usize> {
        self.sandboxes.iter().position(|it| it.session.id == *id)
    }
}

impl Shelf {
    fn is_for(&self, session: &Session) -> bool {
        self.group == session.group && self.runtime == session.runtime
    }
}

impl Pooled {
    pub(super) fn is_doomed(&self) -> bool {
        matches!(self.stage, Stage::Doomed)
    }

    fn is_ready(&self) -> bool {
        matches!(self.stage, Stage::Ready(_))
    }
}
