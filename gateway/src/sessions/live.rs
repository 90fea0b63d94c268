//! What the gateway holds in memory for one run of one sandbox.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::gateway::v1::{ExitStatus, StopReason};
use bulkhead_proto::guest::v1::guest_service_client::GuestServiceClient;
use bulkhead_seal::SessionKey;
use tokio::sync::{Notify, OnceCell, Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::locked;
use super::rows::{self, Row};
use crate::error::Error;

/// How many commands and attached clients one session can have at once.
pub const MAX_COMMANDS: usize = 48;
/// A guest may send a burst of items at once, and after that one each interval.
const ITEM_INTERVAL: Duration = Duration::from_millis(20);
const BURST_ITEMS: u32 = 100;

pub type Guest = GuestServiceClient<tonic::transport::Channel>;

pub struct Live {
    pub id: SessionId,
    pub group: GroupName,
    /// After a restart, these two are fetched when they are first needed.
    pub(super) key: OnceCell<SessionKey>,
    pub(super) ca_certificate: OnceCell<String>,
    /// The guest's connection, while it has one.
    pub(super) guest: watch::Sender<Option<Guest>>,
    pub(super) main: watch::Sender<Main>,
    /// Changes when a queue has grown.
    pub(super) queued: watch::Sender<()>,
    /// Notified when its agent has asked for a change.
    pub(super) asked: Notify,
    pub(super) commands: Arc<Semaphore>,
    /// Cancelled once the session reads as stopped.
    pub(super) ended: CancellationToken,
    pub(super) doubted: Notify,
    reason: OnceLock<StopReason>,
    last_active: Mutex<Instant>,
    /// When the guest has its whole burst again. Reconnecting does not bring that nearer.
    burst_restored: Mutex<Instant>,
}

/// The main command, as far as the guest has told of it.
#[derive(Clone, Copy, Default)]
pub struct Main {
    pub exit: Option<ExitStatus>,
    /// How many clients have yet to be given all its output.
    pub clients: usize,
    /// A client has been given it all.
    pub delivered: bool,
    /// That client asked for the session to be deleted.
    pub delete: bool,
}

impl Live {
    pub(super) fn new(row: &Row) -> Arc<Self> {
        Arc::new(Self {
            id: row.id.clone(),
            group: row.group.clone(),
            key: OnceCell::new(),
            ca_certificate: OnceCell::new(),
            guest: watch::Sender::new(None),
            main: watch::Sender::default(),
            queued: watch::Sender::new(()),
            asked: Notify::new(),
            commands: Arc::new(Semaphore::new(MAX_COMMANDS)),
            ended: CancellationToken::new(),
            doubted: Notify::new(),
            reason: OnceLock::new(),
            last_active: Mutex::new(Instant::now()),
            burst_restored: Mutex::new(Instant::now()),
        })
    }

    /// Starts the idle limit afresh.
    pub fn touch(&self) {
        *locked(&self.last_active) = Instant::now();
    }

    /// Has the isolator asked whether the sandbox still runs.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    /// Waits until the guest may send another queue item, and counts it.
    pub(super) async fn admit_item(&self) {
        let owed = locked(&self.burst_restored).saturating_duration_since(Instant::now());
        if let Some(wait) = owed.checked_sub(ITEM_INTERVAL * BURST_ITEMS) {
            tokio::time::sleep(wait).await;
        }
        let mut restored = locked(&self.burst_restored);
        *restored = Instant::now().max(*restored) + ITEM_INTERVAL;
    }

    pub(super) async fn idle_for(&self, limit: Duration) {
        loop {
            let idle = locked(&self.last_active).elapsed();
            if idle >= limit {
                return;
            }
            tokio::time::sleep(limit - idle).await;
        }
    }

    pub(super) async fn connected(&self) -> Guest {
        let mut guest = self.guest.subscribe();
        loop {
            if let Some(guest) = guest.borrow_and_update().clone() {
                return guest;
            }
            let _ = guest.changed().await;
        }
    }

    pub(super) async fn main_reaches(&self, condition: impl FnMut(&Main) -> bool) {
        let _ = self.main.subscribe().wait_for(condition).await;
    }

    pub(super) fn end(&self, reason: StopReason) {
        self.reason.get_or_init(|| reason);
        self.ended.cancel();
    }

    /// Returns once the session has stopped, with what to tell a client that it cut off.
    pub(super) async fn cut_off(&self) -> Error {
        self.ended.cancelled().await;
        let why = rows::explain(self.reason.get().copied().unwrap_or_default());
        Error::Ended(format!("session {} stopped: {why}", self.id))
    }
}
