//! One queue for each session that is being worked on.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bulkhead_grants::SessionId;
use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub(super) struct Locks(Mutex<HashMap<SessionId, Weak<Mutex<()>>>>);

impl Locks {
    pub(super) async fn acquire(&self, id: &SessionId) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock().await;
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
