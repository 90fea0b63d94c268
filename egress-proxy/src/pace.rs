//! Slows a session that sends requests without end, as each can add to the audit log.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// More than a large package install asks for.
const BURST: u32 = 5000;
/// Fifty a second. The burst comes back at the same rate.
const INTERVAL: Duration = Duration::from_millis(20);

pub struct Pace {
    /// When the whole burst will be back.
    rested_at: Mutex<Instant>,
}

impl Default for Pace {
    fn default() -> Self {
        let rested_at = Mutex::new(Instant::now());
        Self { rested_at }
    }
}

impl Pace {
    /// Requests go in the order that they came. One that hangs up while it waits takes no turn.
    pub async fn take_turn(&self) {
        let mut rested_at = self.rested_at.lock().await;
        let now = Instant::now();
        let next = now.max(*rested_at) + INTERVAL;
        let wait = (next - now).saturating_sub(INTERVAL * BURST);
        if !wait.is_zero() {
            sleep_until(now + wait).await;
        }
        *rested_at = next;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_then_fifty_go_each_second_and_rest_earns_only_one_burst() {
        let pace = Pace::default();
        let time_for = async |requests| {
            let start = Instant::now();
            for _ in 0..requests {
                pace.take_turn().await;
            }
            start.elapsed()
        };
        for _ in 0..2 {
            assert_eq!(time_for(5000).await, Duration::ZERO);
            assert_eq!(time_for(100).await, Duration::from_secs(2));
            tokio::time::advance(Duration::from_secs(3600)).await;
        }
    }
}
