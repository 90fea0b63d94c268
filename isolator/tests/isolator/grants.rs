//! Only verified grants build a sandbox, and it lasts no longer than they do.

use bulkhead_grants::{Change, DeploymentId, Limits, Rule};
use bulkhead_mesh::Service;
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_proto::enforcer::v1::{ApplyRequest, SignedChange};
use bulkhead_proto::gateway::v1::{Runtime, StopReason};
use bulkhead_testkit::eventually;
use tonic::Code;

use crate::docker::inspect;
use crate::relay::Fault;
use crate::rig::{GROUP, RUNTIMES, Rig, assert_refused, busybox};

#[tokio::test]
async fn unsigned_and_foreign_changes_build_nothing() {
    let rig = Rig::demo().await;
    let proposal = rig.fixture.proposal(GROUP, [busybox()]);
    let unsigned = SignedChange {
        document: rig.fixture.change(proposal.clone()).bytes().to_vec(),
        signatures: Vec::new(),
    };
    let foreign = Change::new(DeploymentId::generate(), proposal).unwrap();
    let request = ApplyRequest {
        changes: vec![unsigned, rig.fixture.signed(&foreign)],
        ..Default::default()
    };
    let gateway = rig.fixture.mesh(Service::Gateway);
    let mut enforcer = EnforcerServiceClient::new(gateway.connect(Service::Isolator));
    let refused = enforcer.apply(request).await.unwrap().into_inner().refused;
    assert_eq!(refused.len(), 2);
    let created = rig.try_create(Runtime::Runc).await;
    assert_refused(created, Code::NotFound, "no group");
}

#[tokio::test]
async fn a_revocation_returns_once_the_sandboxes_built_from_it_are_gone() {
    let rig = Rig::demo().await;
    let unrelated = rig.grant([Rule::Persona(String::new())]).await;
    let image = rig.grant([busybox()]).await;
    let (first, _) = rig.run(RUNTIMES[0]).await;
    let (second, _) = rig.run(RUNTIMES[1]).await;

    rig.revoke(&unrelated).await;
    rig.grant([busybox()]).await;
    assert_eq!(rig.containers().len(), 2);

    rig.revoke(&image).await;
    assert!(rig.containers().is_empty());
    for id in [first, second] {
        assert_eq!(rig.reported_end(&id).await, StopReason::Revoked);
    }
}

#[tokio::test]
async fn a_revocation_catches_a_start_in_flight() {
    let rig = Rig::demo().await;
    let gateway = rig.fixture.mesh(Service::Gateway);
    let mut enforcer = EnforcerServiceClient::new(gateway.connect(Service::Isolator));
    for step in ["/containers/create", "/start"] {
        let limits = rig.grant([Rule::Limits(Limits::DEFAULT)]).await;
        let id = rig.create(Runtime::Runc).await;
        rig.relay.set(Fault::Hold(step));
        let held = async || eventually(step, async || rig.relay.saw(step).then_some(())).await;
        let revoke = async {
            held().await;
            rig.revoke(&limits).await;
            assert!(rig.containers().is_empty());
        };
        let release = async {
            held().await;
            eventually("the revocation has arrived", async || {
                let request = bulkhead_proto::enforcer::v1::ListActiveGrantsRequest {};
                let active = enforcer.list_active_grants(request).await.unwrap();
                active.get_ref().grant_ids.is_empty().then_some(())
            })
            .await;
            rig.relay.set(Fault::None);
        };
        let (started, (), ()) = tokio::join!(rig.start(&id), revoke, release);
        assert_eq!(started.is_ok(), step == "/start");
        assert!(!rig.get(&id).await.unwrap().running);
    }
}

#[tokio::test]
async fn removing_the_approver_stops_a_sandbox_with_no_call() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Limits(Limits::DEFAULT)]).await;
    let (id, _) = rig.run(Runtime::Runc).await;
    let approvers = rig.fixture.layout.trust().join("approvers");
    std::fs::write(approvers, "").unwrap();
    assert_eq!(rig.reported_end(&id).await, StopReason::Revoked);
    assert!(rig.containers().is_empty());
}

#[tokio::test]
async fn a_sandbox_ends_with_its_lifetime_and_resumes_under_the_grants_then_in_force() {
    let rig = Rig::demo().await;
    let brief = Limits {
        lifetime_seconds: 1,
        ..Limits::DEFAULT
    };
    rig.grant([Rule::Limits(brief)]).await;
    let (id, name) = rig.run(Runtime::Runc).await;
    assert_eq!(rig.reported_end(&id).await, StopReason::Lifetime);
    assert!(rig.containers().is_empty());

    let large = Limits {
        memory_bytes: 1 << 30,
        millicpus: 1_024_000,
        ..Limits::DEFAULT
    };
    rig.grant([Rule::Limits(large)]).await;
    rig.start(&id).await.unwrap();
    assert_eq!(inspect("container", &name)["HostConfig"]["Memory"], 1 << 30);
}
