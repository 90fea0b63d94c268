//! The copier, and the pause that goes with it.

use bulkhead_grants::{Rule, Workspace};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::Runtime;
use bulkhead_proto::isolator::v1::StartCopierRequest;
use bulkhead_proto::isolator::v1::copier_service_client::CopierServiceClient;
use bulkhead_testkit::eventually;
use tonic::{Code, Status};

use crate::docker::{docker, inspect};
use crate::rig::{Rig, assert_refused, busybox};

async fn start_copier(rig: &Rig, id: &str) -> Result<(), Status> {
    let gateway = rig.fixture.mesh(Service::Gateway);
    let mut client = CopierServiceClient::new(gateway.connect(Service::Isolator));
    let (session_id, writable) = (id.into(), true);
    let request = StartCopierRequest {
        session_id,
        writable,
    };
    client.start_copier(request).await.map(drop)
}

#[tokio::test]
async fn a_sandbox_goes_on_when_its_copier_ends_even_if_the_isolator_was_down() {
    let mut rig = Rig::demo().await;
    rig.grant([busybox(), Rule::Workspace(Workspace::Disk)])
        .await;
    let (id, name) = rig.run(Runtime::Runsc).await;
    let state = || inspect("container", &name)["State"]["Status"].clone();
    for restarts in [false, true] {
        start_copier(&rig, &id).await.unwrap();
        assert_eq!(state(), "paused");
        if restarts {
            rig.halt().await;
        }
        docker(&["kill", &format!("{name}-copier")]);
        if restarts {
            rig.boot().await;
        }
        eventually("the sandbox runs", async || {
            (state() == "running").then_some(())
        })
        .await;
        assert_eq!(rig.containers().len(), 2);
    }
}

#[tokio::test]
async fn a_copier_needs_a_volume_and_ends_with_its_sandboxs_grant() {
    let rig = Rig::demo().await;
    rig.grant([busybox()]).await;
    let scratch = rig.create(Runtime::Runc).await;
    assert_refused(
        start_copier(&rig, &scratch).await,
        Code::FailedPrecondition,
        "scratch",
    );
    let grant = rig.grant([Rule::Workspace(Workspace::Disk)]).await;
    let unstarted = rig.create(Runtime::Runc).await;
    assert_refused(
        start_copier(&rig, &unstarted).await,
        Code::FailedPrecondition,
        "volume",
    );
    assert!(rig.volumes().is_empty());

    let (id, _) = rig.run(Runtime::Runsc).await;
    start_copier(&rig, &id).await.unwrap();
    rig.revoke(&grant).await;
    assert!(rig.containers().is_empty());
}
