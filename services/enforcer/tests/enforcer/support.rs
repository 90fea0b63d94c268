use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use bulkhead_enforcer::{Event, GrantState, Ledger, LedgerError, Outbox};
use bulkhead_grants::{Change, EgressRule, Grant, GrantId, GroupName, Posture, Rule, Trust};
use bulkhead_mesh::{Database, Mesh, Service};
use bulkhead_proto::enforcer::v1::{ApplyRequest, SignedChange};
use bulkhead_testkit::Fixture;

/// One enforcer, on real files.
pub struct Rig {
    pub fixture: Fixture,
    pub mesh: Mesh,
    pub database: Database,
    pub ledger: Ledger,
    pub outbox: Outbox,
}

impl Rig {
    pub async fn start() -> Self {
        Self::open(Fixture::new(Posture::Hardened)).await
    }

    async fn open(fixture: Fixture) -> Self {
        let mesh = fixture.mesh(Service::EgressProxy);
        let state = mesh.layout.state(mesh.service);
        let database = Database::open(&state).await.unwrap();
        Self {
            ledger: Ledger::open(&mesh, &database).await.unwrap(),
            outbox: Outbox::open(&database).await.unwrap(),
            fixture,
            mesh,
            database,
        }
    }

    /// Starts again from the disk, and has yet to hear from the gateway.
    pub async fn restart(self) -> Self {
        self.mesh.shutdown.cancel();
        Self::open(self.fixture).await
    }

    pub fn change(&self, grant: impl Into<Grant>) -> Change {
        self.fixture.change(self.fixture.proposal("dev", [grant]))
    }

    pub async fn send(
        &self,
        changes: Vec<SignedChange>,
        revocations: Vec<String>,
    ) -> Result<BTreeMap<String, String>, LedgerError> {
        let request = ApplyRequest {
            changes,
            revocations,
            complete: true,
        };
        self.ledger.apply(request).await
    }

    pub async fn approve(&self, changes: &[&Change]) {
        let signed = changes.iter().map(|change| self.fixture.signed(change));
        let refused = self.send(signed.collect(), vec![]).await.unwrap();
        assert!(refused.is_empty(), "{refused:?}");
    }

    pub async fn grant(&self, grant: impl Into<Grant>) -> Change {
        let change = self.change(grant);
        self.approve(&[&change]).await;
        change
    }

    pub async fn revoke(&self, id: impl ToString) {
        self.send(vec![], vec![id.to_string()]).await.unwrap();
    }

    pub async fn spend(&self, id: &GrantId) -> Result<Option<u64>, LedgerError> {
        let used = Event::new("grant.used");
        self.ledger.spend(id, &self.outbox, used).await
    }

    /// The state of a change's first grant.
    pub async fn state(&self, change: &Change) -> Option<GrantState> {
        let grants = self.ledger.grants().await.unwrap();
        grants.get(&first(change)).map(|held| held.state())
    }

    /// Waits, as running work does, for a change's first grant to end.
    pub async fn until_ended(&self, change: &Change) {
        let id = first(change);
        let ended = tokio::time::timeout(Duration::from_secs(30), self.ledger.ended(&id));
        ended.await.expect("the grant ends");
    }

    /// Replaces one of the host's trust files, and returns what it held.
    pub fn edit(&self, file: &str, text: &str) -> String {
        let path = self.fixture.layout.trust().join(file);
        let old = fs::read_to_string(&path).unwrap();
        bulkhead_mesh::layout::write_atomically(&path, text.as_bytes(), 0o644, None).unwrap();
        old
    }

    /// As [`Self::edit`], and the ledger has seen it.
    pub async fn set_approvers(&self, text: &str) -> String {
        let old = self.edit(Trust::APPROVERS_FILE, text);
        let _ = self.ledger.trust().await;
        old
    }
}

pub fn dev() -> GroupName {
    "dev".parse().unwrap()
}

pub fn egress() -> Grant {
    Rule::Egress(EgressRule::new("a.test".parse().unwrap())).into()
}

pub fn first(change: &Change) -> GrantId {
    change.grants().next().unwrap().0
}
