//! Name look-ups for one session, with a short memory.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use crate::lock;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);
/// Each takes a thread, which a hang-up does not free.
const MAX_LOOKUPS: usize = 4;
const MAX_NAMES: usize = 256;
const MAX_ADDRESSES: usize = 16;
const REMEMBER_FOUND: Duration = Duration::from_secs(60);
const REMEMBER_MISSING: Duration = Duration::from_secs(5);

pub struct Resolver {
    lookups: Arc<Semaphore>,
    /// With when each answer runs out.
    answers: Mutex<HashMap<String, (Instant, Vec<IpAddr>)>>,
}

impl Default for Resolver {
    fn default() -> Self {
        Self {
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            answers: Mutex::default(),
        }
    }
}

impl Resolver {
    /// Sorted, with IPv4 first. Empty if the name cannot be found.
    pub async fn resolve(&self, name: &str) -> Vec<IpAddr> {
        if let Some(addresses) = self.remembered(name) {
            return addresses;
        }
        let found = tokio::time::timeout(LOOKUP_TIMEOUT, self.look_up(name)).await;
        let mut addresses = found.ok().flatten().unwrap_or_default();
        addresses.sort();
        addresses.dedup();
        let lasts = if addresses.is_empty() {
            REMEMBER_MISSING
        } else {
            REMEMBER_FOUND
        };
        let mut answers = lock(&self.answers);
        if answers.len() >= MAX_NAMES {
            answers.clear();
        }
        answers.insert(name.to_owned(), (Instant::now() + lasts, addresses.clone()));
        addresses
    }

    fn remembered(&self, name: &str) -> Option<Vec<IpAddr>> {
        let answers = lock(&self.answers);
        let (until, addresses) = answers.get(name)?;
        (Instant::now() < *until).then(|| addresses.clone())
    }

    async fn look_up(&self, name: &str) -> Option<Vec<IpAddr>> {
        let turn = self.lookups.clone().acquire_owned().await.ok()?;
        if let Some(addresses) = self.remembered(name) {
            return Some(addresses);
        }
        let name = name.to_owned();
        let lookup = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            (name, 0).to_socket_addrs()
        });
        let sockets = lookup.await.ok()?.ok()?.take(MAX_ADDRESSES);
        Some(sockets.map(|socket| socket.ip().to_canonical()).collect())
    }
}
