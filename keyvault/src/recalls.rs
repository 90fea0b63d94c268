//! Telling the proxy to forget its leases, and waiting until it has.
//!
//! The proxy keeps a lease only while its stream is open. So a stream that does not acknowledge a
//! recall is cut, which is itself a recall.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_enforcer::{Grants, Ledger};
use bulkhead_proto::keyvault::v1::{WatchRecallsRequest, WatchRecallsResponse};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use crate::error::{Error, Result};

const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_WATCHERS: usize = 16;

type Reply = std::result::Result<WatchRecallsResponse, Status>;
pub(crate) type RecallStream = ReceiverStream<Reply>;

pub(crate) struct Recalls {
    latest: watch::Sender<u64>,
    /// The last recall that each stream acknowledged. It closes when its stream ends.
    watchers: Mutex<Vec<watch::Receiver<u64>>>,
    /// The grants as they were at the last recall that they caused.
    grants: tokio::sync::Mutex<watch::Receiver<Arc<Grants>>>,
    shutdown: CancellationToken,
}

impl Recalls {
    /// From now on, leases are recalled whenever the grants change, by expiry too.
    pub(crate) fn start(ledger: &Ledger, shutdown: CancellationToken) -> Arc<Self> {
        let mut changes = ledger.subscribe();
        let recalls = Arc::new(Self {
            latest: watch::Sender::new(1),
            watchers: Mutex::default(),
            grants: changes.clone().into(),
            shutdown: shutdown.clone(),
        });
        let follower = recalls.clone();
        tokio::spawn(shutdown.run_until_cancelled_owned(async move {
            while changes.changed().await.is_ok() {
                follower.follow_grants().await;
            }
        }));
        recalls
    }

    /// Returns once no lease is older than the present grants.
    pub(crate) async fn follow_grants(&self) {
        let mut grants = self.grants.lock().await;
        if grants.borrow_and_update().has_changed() {
            self.recall().await;
        }
    }

    /// Returns once every stream has acknowledged or been cut. That takes at most two timeouts, as
    /// an earlier recall may be under way.
    pub(crate) async fn recall(&self) {
        self.latest.send_modify(|latest| *latest += 1);
        let recall = *self.latest.borrow();
        let watchers = self.watchers().clone();
        for mut watcher in watchers {
            let _ = watcher.wait_for(|&done| done >= recall).await;
        }
    }

    pub(crate) fn watch(&self, incoming: Streaming<WatchRecallsRequest>) -> Result<RecallStream> {
        let (acknowledged, watcher) = watch::channel(0);
        let mut watchers = self.watchers();
        if watchers.len() >= MAX_WATCHERS {
            return Err(Error::TooManyWatchers);
        }
        watchers.push(watcher);

        // Room for one recall, and for the error that may follow it.
        let (outgoing, stream) = mpsc::channel(2);
        let relay = relay(self.latest.subscribe(), incoming, outgoing, acknowledged);
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(relay));
        Ok(ReceiverStream::new(stream))
    }

    /// Those whose streams are still open.
    fn watchers(&self) -> MutexGuard<'_, Vec<watch::Receiver<u64>>> {
        let mut watchers = self.watchers.lock().unwrap_or_else(PoisonError::into_inner);
        watchers.retain(|watcher| watcher.has_changed().is_ok());
        watchers
    }
}

/// Carries one recall at a time, until the proxy hangs up or is too slow.
async fn relay(
    mut latest: watch::Receiver<u64>,
    mut incoming: Streaming<WatchRecallsRequest>,
    outgoing: mpsc::Sender<Reply>,
    acknowledged: watch::Sender<u64>,
) -> Option<()> {
    loop {
        let recall = *latest.borrow_and_update();
        let exchange = async {
            let sent = outgoing.send(Ok(WatchRecallsResponse { recall })).await;
            sent.ok()?;
            while incoming.message().await.ok()??.recall != recall {}
            Some(())
        };
        let Ok(answered) = tokio::time::timeout(ACKNOWLEDGE_TIMEOUT, exchange).await else {
            tracing::warn!(recall, "cut a stream that did not acknowledge a recall");
            return outgoing.try_send(Err(Error::Unacknowledged.into())).ok();
        };
        answered?;
        acknowledged.send_replace(recall);

        loop {
            tokio::select! {
                changed = latest.changed() => break changed.ok()?,
                repeated = incoming.message() => repeated.ok()??,
            };
        }
    }
}
