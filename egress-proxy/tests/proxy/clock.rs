//! A runtime for the proxy whose time the test moves by hand. The test's own time runs as usual.

use std::sync::mpsc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::time;

pub struct Clock {
    pub runtime: Handle,
    /// Dropping it ends the runtime.
    _alive: mpsc::Sender<()>,
}

impl Clock {
    pub fn start() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (alive, dropped) = mpsc::channel();
        // While a blocking task runs, a paused clock does not jump ahead by itself.
        let holding = runtime.spawn_blocking(move || dropped.recv());
        let clock = Self {
            runtime: runtime.handle().clone(),
            _alive: alive,
        };
        std::thread::spawn(move || runtime.block_on(holding));
        clock
    }

    pub async fn pause(&self) {
        self.runtime.spawn(async { time::pause() }).await.unwrap();
    }

    /// Returns once the timers that fall due have fired.
    pub async fn advance(&self, seconds: u64) {
        let advancing = self.runtime.spawn(async move {
            let duration = Duration::from_secs(seconds);
            let last = time::sleep(duration);
            // Timers round up to the next millisecond.
            time::advance(duration + Duration::from_millis(1)).await;
            last.await;
        });
        advancing.await.unwrap();
    }
}
