//! Work that outlives the call that began it.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::error::{Error, Result};

/// How long work in progress may go on after a shutdown begins.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// Spawns tasks in the current span, and waits for them at shutdown.
#[derive(Clone)]
pub struct Tasks {
    tracker: TaskTracker,
    shutdown: CancellationToken,
}

impl Tasks {
    pub fn new(shutdown: CancellationToken) -> Self {
        let tracker = TaskTracker::new();
        Self { tracker, shutdown }
    }

    /// Runs `work` until it ends or the gateway stops.
    pub fn background(&self, work: impl Future<Output = ()> + Send + 'static) {
        let work = self.shutdown.clone().run_until_cancelled_owned(work);
        self.tracker.spawn(work.in_current_span());
    }

    /// Starts `work` now and runs it to its end, even if the result is dropped.
    pub fn finish<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.tracker.spawn(work.in_current_span());
        let lost = |_| Error::Unavailable("the gateway failed; see its log".into());
        async move { task.await.map_err(lost)? }
    }

    pub async fn drain(&self) {
        self.tracker.close();
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.tracker.wait()).await;
    }
}
