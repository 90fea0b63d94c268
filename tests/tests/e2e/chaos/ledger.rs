//! What the test asked for, what it was told, and what it has found wrong.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The least of each thing that the load must get done for every twelve kills.
const LEAST: [(&str, usize); 12] = [
    ("approvals", 5),
    ("rejections", 1),
    ("revocations", 2),
    ("secrets set", 4),
    ("messages", 8),
    ("sessions created", 2),
    ("sessions removed", 1),
    ("requests under a new grant", 5),
    ("requests under a counted grant", 1),
    ("requests with a secret", 5),
    ("forbidden requests tried", 20),
    ("calls that met an outage", 4),
];

#[derive(Default)]
pub struct Shared(Mutex<Ledger>);

#[derive(Default)]
pub struct Ledger {
    /// The one at `n` is for the paths under `/grant/n`.
    pub grants: Vec<Grant>,
    pub last_revoked: usize,
    /// The revision of each value of the secret, if it was acknowledged. The value is its place.
    pub secrets: Vec<Option<u64>>,
    /// By session: each message's text, and its number if it was acknowledged.
    pub chats: BTreeMap<String, Vec<(String, Option<u64>)>>,
    /// The sessions whose creation was acknowledged, but for the residents.
    pub sessions: BTreeMap<String, Session>,
    /// Starts that were not acknowledged, each of which may have left a session.
    pub unsure_sessions: usize,
    /// The paths that reached the upstream. No two requests have the same.
    pub reached: Vec<String>,
    pub counts: BTreeMap<String, usize>,
    pub faults: Vec<String>,
}

/// How far a decision got. One that is unsure may have taken effect, but only whole and once.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Step {
    #[default]
    Unasked,
    Unsure,
    Acknowledged,
}

#[derive(Clone, Debug, Default)]
pub struct Grant {
    pub change: String,
    pub uses: Option<usize>,
    pub approval: Step,
    pub rejection: Step,
    pub revocation: Step,
    pub reached: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Session {
    pub commands: usize,
    pub stops: usize,
    pub removed: bool,
}

impl Shared {
    pub fn open(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    pub fn count(&mut self, what: &str) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    pub fn has_done_enough(&self, kills: usize) -> bool {
        let done = |what| self.counts.get(what).copied().unwrap_or(0);
        (LEAST.iter()).all(|(what, least)| done(*what) >= (least * kills).div_ceil(12))
    }
}

impl Step {
    /// Whether it fits what the deployment says happened.
    pub fn allows(self, happened: bool) -> bool {
        self == Self::Unsure || happened == (self == Self::Acknowledged)
    }
}

/// Notes a fault unless the condition holds, and goes on, so that one run shows them all.
macro_rules! require {
    ($ledger:expr, $condition:expr, $($fault:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            let fault = format!($($fault)+);
            $ledger.faults.push(fault);
        }
    };
}
pub(super) use require;
