//! The audit log: a hash chain here, whose head the keyvault keeps.

mod activity;
mod anchor;
mod chain;
mod read;
mod verify;

use std::sync::Arc;

pub use bulkhead_audit::Record;
use tokio::sync::Mutex;

pub use self::activity::Steps;
pub use self::chain::Head;
pub use self::read::Filter;
use crate::peers::Peers;
use crate::store::Store;
use crate::tasks::Tasks;

pub struct Audit {
    store: Store,
    peers: Arc<Peers>,
    max_records: u32,
    /// Held to anchor, prune or verify, so that neither end of the chain moves under a check.
    upkeep: Mutex<()>,
}

impl Audit {
    pub fn start(store: &Store, peers: &Arc<Peers>, tasks: &Tasks, max_records: u32) -> Arc<Self> {
        let audit = Arc::new(Self {
            store: store.clone(),
            peers: peers.clone(),
            max_records,
            upkeep: Mutex::default(),
        });
        tasks.background(audit.clone().keep_anchored());
        audit
    }
}
