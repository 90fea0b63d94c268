//! An audit record and its place in the chain, which the gateway writes and the CLI checks.

use std::collections::BTreeMap;
use std::fmt::Display;

use bulkhead_grants::OperatorName;
use bulkhead_mesh::{Service, telemetry};
use bulkhead_proto::gateway::v1::AuditRecord;
use bulkhead_proto::time::{from_proto, to_proto};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The kind of the record that retention leaves.
pub const PRUNED: &str = "audit.pruned";

pub type Hash = [u8; 32];

/// One thing that happened. It must hold no prompt, body or secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Record {
    /// Set when it is appended.
    pub sequence: u64,
    pub time: Timestamp,
    pub kind: String,
    pub service: String,
    pub operator: String,
    pub group: String,
    pub session_id: String,
    pub details: BTreeMap<String, String>,
    pub trace_id: String,
}

impl Record {
    /// Something that the gateway did just now, in the current trace.
    pub fn new(kind: &str) -> Self {
        Self {
            sequence: 0,
            time: Timestamp::now(),
            kind: kind.to_owned(),
            service: Service::Gateway.to_string(),
            operator: String::new(),
            group: String::new(),
            session_id: String::new(),
            details: BTreeMap::new(),
            trace_id: telemetry::trace_id(),
        }
    }

    pub fn by<'a>(mut self, operator: impl Into<Option<&'a OperatorName>>) -> Self {
        self.operator = operator.into().map(ToString::to_string).unwrap_or_default();
        self
    }

    pub fn group(mut self, group: impl Display) -> Self {
        self.group = group.to_string();
        self
    }

    pub fn session(mut self, session: impl Display) -> Self {
        self.session_id = session.to_string();
        self
    }

    pub fn detail(mut self, key: &str, value: impl Display) -> Self {
        self.details.insert(key.to_owned(), value.to_string());
        self
    }

    /// Says that every record up to the one with this number and hash was deleted.
    pub fn pruned(through: u64, hash: &[u8]) -> Self {
        let record = Self::new(PRUNED).detail("through", through);
        record.detail("hash", hex::encode(hash))
    }

    /// That number and hash, if this is such a record.
    pub fn pruned_through(&self) -> Option<(u64, Hash)> {
        if self.kind != PRUNED || self.service != Service::Gateway.name() {
            return None;
        }
        let through = self.details.get("through")?.parse().ok()?;
        Some((through, parse_hash(self.details.get("hash")?)?))
    }

    /// The text that is stored and hashed. Any change to it breaks every existing log.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a record has only string keys")
    }

    /// As the API serves it.
    pub fn into_view(self, hash: &[u8]) -> AuditRecord {
        AuditRecord {
            sequence: self.sequence,
            time: Some(to_proto(self.time)),
            kind: self.kind,
            service: self.service,
            operator: self.operator,
            group: self.group,
            session_id: self.session_id,
            details: self.details,
            trace_id: self.trace_id,
            hash: hex::encode(hash),
        }
    }

    /// `None` if it has no proper time.
    pub fn from_view(view: AuditRecord) -> Option<Self> {
        Some(Self {
            sequence: view.sequence,
            time: from_proto(view.time?)?,
            kind: view.kind,
            service: view.service,
            operator: view.operator,
            group: view.group,
            session_id: view.session_id,
            details: view.details,
            trace_id: view.trace_id,
        })
    }
}

pub fn digest(encoded: impl AsRef<[u8]>) -> Hash {
    Sha256::digest(encoded).into()
}

/// The chain's hash after a record with this digest.
pub fn link(before: &Hash, digest: &Hash) -> Hash {
    let hash = Sha256::new().chain_update(before).chain_update(digest);
    hash.finalize().into()
}

pub fn parse_hash(text: &str) -> Option<Hash> {
    hex::decode(text).ok()?.try_into().ok()
}

/// How many anchored records pruning leaves, at the least.
pub fn fewest_kept(max_records: u64) -> u64 {
    max_records - max_records / 10
}
