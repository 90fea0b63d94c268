//! Changes, from proposal to decision. The `changes` table is the record, and every enforcer's
//! ledger is a copy of what it shows as approved and revoked.

mod decide;
mod enforce;
mod grants;
mod raise;
mod rows;
mod seed;
mod submit;
mod trace;
mod view;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use bulkhead_enforcer::{Grants, Ledger};
use bulkhead_grants::{Change, ChangeId, GroupName, Trust};
use bulkhead_mesh::{Layout, Mesh};
use bulkhead_policy::{InForce, describe};
use tokio::sync::watch;

pub use self::raise::Raised;
pub use self::rows::Filter;
pub use self::submit::{Source, plan_for_agent};
use crate::error::{Error, Result};
use crate::peers::Peers;
use crate::store::Store;
use crate::tasks::Tasks;

pub struct Changes {
    layout: Layout,
    store: Store,
    peers: Arc<Peers>,
    tasks: Tasks,
    /// The gateway's own copy of what the enforcers hold, for showing what is in force.
    ledger: Ledger,
    /// It could not store a decision that is on record.
    ledger_is_behind: AtomicBool,
    /// Held to make a decision, or to tell an enforcer of them all.
    deciding: tokio::sync::Mutex<()>,
    /// Changes whose approval is on its way to the enforcers.
    in_transit: Mutex<Vec<ChangeId>>,
    changed: watch::Sender<()>,
    seeded: AtomicBool,
}

impl Changes {
    pub async fn start(
        mesh: &Mesh,
        store: &Store,
        peers: &Arc<Peers>,
        tasks: &Tasks,
    ) -> anyhow::Result<Arc<Self>> {
        let changes = Arc::new(Self {
            layout: mesh.layout.clone(),
            store: store.clone(),
            peers: peers.clone(),
            tasks: tasks.clone(),
            ledger: Ledger::open(mesh, store.database()).await?,
            ledger_is_behind: AtomicBool::new(false),
            deciding: Default::default(),
            in_transit: Mutex::default(),
            changed: watch::Sender::new(()),
            seeded: AtomicBool::new(false),
        });
        let trust = changes.trust().await?;
        changes.seed_changes(&trust).await?;
        changes.resend(None).await?;
        tasks.background(changes.clone().seed_secrets());
        tasks.background(changes.clone().follow_trust(trust));
        tasks.background(changes.clone().keep_expiring());
        Ok(changes)
    }

    /// The host's trust files as they are now.
    pub async fn trust(&self) -> Result<Trust> {
        let trust = self.ledger.trust().await;
        trust.map_err(|why| Error::Conflict(why.to_string()))
    }

    pub fn grants(&self) -> Arc<Grants> {
        self.ledger.subscribe().borrow().clone()
    }

    /// Changes whenever a change arrives or is decided.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// The active grants of a group and of all its sessions.
    pub fn in_force(&self, group: &GroupName) -> Vec<InForce> {
        let grants = self.grants();
        let active = grants
            .all()
            .filter(|held| held.group() == group && held.is_active());
        let in_force = active.map(|held| InForce {
            id: held.id().clone(),
            session: held.session().cloned(),
            grant: held.grant().clone(),
        });
        in_force.collect()
    }

    /// What a change would add and remove now.
    pub fn summary(&self, change: &Change) -> Vec<String> {
        let lines = describe::change(change, &self.in_force(&change.proposal().group));
        lines.iter().map(ToString::to_string).collect()
    }
}
