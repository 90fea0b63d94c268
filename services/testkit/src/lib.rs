//! A deployment's files in a temporary folder, so that a test can run real services in its own
//! process, over real TLS and SQLite.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod terminal;

use std::fs;
use std::time::Duration;

use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::secret::SealedSecret;
use bulkhead_grants::{
    Change, Deployment, Grant, Namespace, Posture, Proposal, Requester, SigningKey, Trust,
};
use bulkhead_mesh::database::FIRST_RUN_MARKER;
use bulkhead_mesh::pki::Authority;
use bulkhead_mesh::{AccessTable, Layout, Mesh, Service};
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_proto::enforcer::v1::{ApplyRequest, DrainOutboxRequest, Event, SignedChange};
use secrecy::{ExposeSecret, SecretString};
use tempfile::TempDir;

pub use terminal::Terminal;

/// What the init job would leave, with the one operator `alice`.
pub struct Fixture {
    pub layout: Layout,
    pub deployment: Deployment,
    pub key: SigningKey,
    pub token: SecretString,
    _dir: TempDir,
}

impl Fixture {
    pub fn new(posture: Posture) -> Self {
        let dir = TempDir::new().unwrap();
        let layout = Layout::new(dir.path());
        for shared in [
            layout.trust(),
            layout.master(),
            layout.control(),
            layout.egress(),
            layout.guest(),
        ] {
            fs::create_dir_all(shared).unwrap();
        }
        let authority = Authority::generate().unwrap();
        for service in Service::MEMBERS {
            for own in [
                Layout::config,
                Layout::identity,
                Layout::state,
                Layout::sockets,
            ] {
                fs::create_dir_all(own(&layout, service)).unwrap();
            }
            fs::write(
                layout.identity_file(service),
                authority.issue(service.name()).unwrap(),
            )
            .unwrap();
            fs::write(layout.state(service).join(FIRST_RUN_MARKER), "").unwrap();
        }

        let (deployment, key) = (Deployment::generate(posture), SigningKey::generate());
        let mut approvers = format!("alice {}\n", key.public_key());
        if posture == Posture::Demo {
            let gateway = SigningKey::generate();
            fs::write(layout.demo_signing_key(), gateway.to_openssh()).unwrap();
            approvers += &format!(
                "demo-gateway namespaces=\"bulkhead-change\" {}\n",
                gateway.public_key()
            );
        }
        let mut operators = Operators::default();
        let token = operators.issue("alice".parse().unwrap(), Role::Operator);
        let master_key = age::pq::Identity::generate();
        fs::write(
            layout.master_key_file(),
            master_key.to_string().expose_secret(),
        )
        .unwrap();
        for (file, contents) in [
            (Trust::DEPLOYMENT_FILE, deployment.to_toml()),
            (Trust::APPROVERS_FILE, approvers),
            (Trust::RECIPIENT_FILE, master_key.to_public().to_string()),
            (Operators::FILE, operators.to_toml()),
        ] {
            fs::write(layout.trust().join(file), contents).unwrap();
        }
        Self {
            layout,
            deployment,
            key,
            token,
            _dir: dir,
        }
    }

    /// A place in the mesh, from which to serve or to call.
    pub fn mesh(&self, service: Service) -> Mesh {
        Mesh::new(service, self.layout.clone())
    }

    pub async fn until_healthy(&self, service: Service) {
        let mesh = self.mesh(service);
        eventually("the service is healthy", async || {
            mesh.check_health(service).await.ok()
        })
        .await;
    }

    /// Alice's proposal of these grants for a group.
    pub fn proposal(
        &self,
        group: &str,
        grants: impl IntoIterator<Item = impl Into<Grant>>,
    ) -> Proposal {
        let alice = Requester::Operator("alice".parse().unwrap());
        Proposal::new(
            alice,
            group.parse().unwrap(),
            grants.into_iter().map(Into::into).collect(),
        )
    }

    pub fn change(&self, proposal: Proposal) -> Change {
        Change::new(self.deployment.id.clone(), proposal).unwrap()
    }

    /// The change, with Alice's signature.
    pub fn signed(&self, change: &Change) -> SignedChange {
        let signature = self.key.sign(Namespace::Change, change.bytes()).unwrap();
        SignedChange {
            document: change.bytes().to_vec(),
            signatures: vec![signature],
        }
    }

    /// A secret's document, and Alice's signature over it.
    pub fn secret(&self, name: &str, origins: &[&str], value: &str) -> (Vec<u8>, String) {
        let origins = origins
            .iter()
            .map(|origin| origin.parse().unwrap())
            .collect();
        let sealed = SealedSecret::seal(
            &self.layout.trust(),
            name.parse().unwrap(),
            origins,
            &value.into(),
        );
        let document = sealed.unwrap().to_bytes();
        let signature = self.key.sign(Namespace::Secret, &document).unwrap();
        (document, signature)
    }

    /// Does the gateway's part: hands an enforcer decisions, and tells it that it has them all.
    pub async fn apply(&self, enforcer: Service, changes: &[&Change], revocations: &[String]) {
        let changes = changes.iter().map(|change| self.signed(change)).collect();
        let request = ApplyRequest {
            changes,
            revocations: revocations.to_vec(),
            complete: true,
        };
        let refused = self
            .enforcer(enforcer)
            .apply(request)
            .await
            .unwrap()
            .into_inner()
            .refused;
        assert!(refused.is_empty(), "{refused:?}");
    }

    /// Every event in an enforcer's outbox, up to one batch. It keeps them.
    pub async fn events(&self, enforcer: Service) -> Vec<Event> {
        let reply = self
            .enforcer(enforcer)
            .drain_outbox(DrainOutboxRequest::default())
            .await;
        reply.unwrap().into_inner().events
    }

    fn enforcer(&self, service: Service) -> EnforcerServiceClient<bulkhead_mesh::Channel> {
        EnforcerServiceClient::new(self.mesh(Service::Gateway).connect(service))
    }
}

/// Waits for a condition to give a value, and fails the test if it has not in a minute.
pub async fn eventually<T>(what: &str, mut condition: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = std::time::Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = condition().await {
            return value;
        }
        assert!(
            std::time::Instant::now() < deadline,
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Fails unless the table has a row for each RPC of these packages, and for nothing else.
pub fn assert_table_covers(table: AccessTable, packages: &[&str]) {
    let mut expected: Vec<_> = packages
        .iter()
        .flat_map(|package| bulkhead_proto::rpc_paths(package))
        .collect();
    let mut listed: Vec<_> = table.iter().map(|(_, rpc)| rpc.to_string()).collect();
    expected.sort();
    listed.sort();
    listed.dedup();
    assert_eq!(listed, expected);
}
