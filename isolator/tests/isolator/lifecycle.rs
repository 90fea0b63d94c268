//! Starting, dying, restarting and tidying up.

use std::fs;

use bulkhead_grants::{Limits, Posture, Rule, SessionId};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::{Runtime, StopReason};
use bulkhead_proto::isolator::v1::ListSandboxesRequest;
use bulkhead_testkit::eventually;
use futures::future::join_all;
use tonic::Code;

use crate::docker::{BUSYBOX, docker, inspect, shell};
use crate::relay::Fault;
use crate::rig::{RUNTIMES, Rig, assert_refused, busybox};

#[tokio::test]
async fn calls_can_be_repeated_and_a_removed_session_is_gone_for_good() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let id = rig.create(Runtime::Runc).await;
    for started in join_all([rig.start(&id), rig.start(&id), rig.start(&id)]).await {
        assert!(started.unwrap().running);
    }
    assert_eq!(rig.events("sandbox.started", &id).await.len(), 1);

    tokio::join!(rig.stop(&id), rig.stop(&id));
    let stopped = rig.get(&id).await.unwrap();
    assert_eq!(stopped.stop_reason(), StopReason::Requested);
    assert!(rig.events("sandbox.ended", &id).await.is_empty());
    let listed = rig.client().list_sandboxes(ListSandboxesRequest {}).await;
    assert_eq!(listed.unwrap().into_inner().sandboxes, [stopped]);

    tokio::join!(rig.remove(&id), rig.remove(&id));
    assert_refused(rig.start(&id).await, Code::NotFound, "no session");
    assert_refused(rig.start("../x").await, Code::InvalidArgument, "session id");
}

#[tokio::test]
async fn a_start_runs_to_its_end_when_the_caller_hangs_up() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let id = rig.create(Runtime::Runc).await;
    rig.relay.set(Fault::Hold("/start"));
    tokio::select! {
        early = rig.start(&id) => panic!("{early:?}"),
        () = eventually("it is held", async || rig.relay.saw("/start").then_some(())) => {}
    }
    // Another session's calls do not queue behind it.
    rig.remove(&rig.create(Runtime::Runc).await).await;
    rig.relay.set(Fault::None);
    assert!(rig.get(&id).await.unwrap().running);
}

#[tokio::test]
async fn no_more_sandboxes_run_than_the_capacity() {
    let mut rig = Rig::unstarted(Posture::Demo);
    rig.config.max_sessions = 1;
    rig.boot().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let ids = join_all([rig.create(Runtime::Runc), rig.create(Runtime::Runc)]).await;
    let (a, b) = tokio::join!(rig.start(&ids[0]), rig.start(&ids[1]));
    let (winner, loser, refusal) = if a.is_ok() { (0, 1, b) } else { (1, 0, a) };
    assert_refused(refusal, Code::ResourceExhausted, "BULKHEAD_MAX_SESSIONS");
    let another = rig.try_create(Runtime::Runc).await;
    assert_refused(another, Code::ResourceExhausted, "session stop");
    rig.stop(&ids[winner]).await;
    rig.start(&ids[loser]).await.unwrap();
}

#[tokio::test]
async fn a_death_is_reported_with_its_cause() {
    let rig = Rig::demo().await;
    let limits = Limits {
        memory_bytes: 96 << 20,
        ..Limits::DEFAULT
    };
    rig.grant([busybox(), Rule::Limits(limits)]).await;
    for runtime in RUNTIMES {
        for (order, reason) in [
            ("hoard", StopReason::OutOfMemory),
            ("exit", StopReason::Lost),
        ] {
            let (id, name) = rig.run(runtime).await;
            shell(&name, &format!("touch /tmp/{order}"));
            assert_eq!(rig.reported_end(&id).await, reason, "{runtime:?}");
        }
    }
    assert!(rig.containers().is_empty());
}

#[tokio::test]
async fn a_death_while_the_engine_is_unreachable_is_reported_afterwards() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let (id, name) = rig.run(Runtime::Runc).await;
    rig.relay.set(Fault::Down);
    assert_refused(rig.get(&id).await, Code::Unavailable, "docker info");
    docker(&["rm", "--force", &name]);
    // Events are asked for by the second, so only catching up can find a death in an earlier one.
    let death = jiff::Timestamp::now().as_second();
    let is_later = async || (jiff::Timestamp::now().as_second() > death).then_some(());
    eventually("the next second", is_later).await;
    rig.relay.set(Fault::None);
    assert_eq!(rig.reported_end(&id).await, StopReason::Lost);
}

#[tokio::test]
async fn with_no_engine_the_isolator_says_so_and_stops() {
    let mut rig = Rig::unstarted(Posture::Demo);
    rig.config.engine_socket.set_file_name("absent.sock");
    let mesh = rig.fixture.mesh(Service::Isolator);
    let served = bulkhead_isolator::serve(mesh, rig.config.clone()).await;
    let message = served.unwrap_err().to_string();
    assert!(message.contains("cannot reach the Docker"), "{message}");
}

#[tokio::test]
async fn a_restart_adopts_its_own_sandboxes_and_removes_only_its_own_orphans() {
    let (mut rig, other) = (Rig::demo().await, Rig::demo().await);
    other.grant([Rule::Persona(String::new())]).await;
    let (foreign, _) = other.run(Runtime::Runc).await;
    let image = rig.grant([busybox()]).await;
    let (kept, kept_name) = rig.run(Runtime::Runsc).await;
    let (lost, lost_name) = rig.run(Runtime::Runc).await;
    let process = inspect("container", &kept_name)["State"]["Pid"].clone();
    rig.halt().await;

    docker(&["rm", "--force", &lost_name]);
    let [orphan, lookalike] = [(); 2].map(|()| SessionId::generate().to_string());
    for (id, label) in [(&orphan, rig.label()), (&lookalike, other.label())] {
        docker(&[
            "create",
            "--name",
            &rig.name(id),
            "--label",
            &label,
            BUSYBOX,
        ]);
    }
    docker(&[
        "volume",
        "create",
        "--label",
        &other.label(),
        &rig.name(&lookalike),
    ]);
    let orphan_leaf = rig.fixture.layout.control().join(&orphan);
    fs::create_dir(&orphan_leaf).unwrap();
    rig.boot().await;

    assert_eq!(rig.containers(), [kept_name.as_str()]);
    assert_eq!(inspect("container", &kept_name)["State"]["Pid"], process);
    assert_eq!(rig.reported_end(&lost).await, StopReason::Lost);
    assert!(!orphan_leaf.exists());
    rig.revoke(&image).await;
    assert_eq!(rig.reported_end(&kept).await, StopReason::Revoked);

    rig.remove(&foreign).await;
    let request = bulkhead_proto::isolator::v1::RemoveSandboxRequest {
        session_id: lookalike,
    };
    let removed = rig.client().remove_sandbox(request).await;
    assert_refused(removed, Code::FailedPrecondition, "not this deployment's");
    assert_eq!((other.containers().len(), other.volumes().len()), (2, 1));
    assert!(other.get(&foreign).await.unwrap().running);
}

#[tokio::test]
async fn an_old_guest_is_kept_only_while_a_sandbox_uses_it() {
    let mut rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let (id, _) = rig.run(Runtime::Runc).await;
    let published = rig.fixture.layout.guest();
    let guests = || {
        let sets = fs::read_dir(&published).unwrap().flatten();
        sets.filter(|set| set.path().join("guest").exists()).count()
    };
    let upgraded = rig.fixture.layout.config(Service::Isolator).join("guest");
    let program = [fs::read(&rig.config.guest).unwrap(), vec![0]].concat();
    fs::write(&upgraded, program).unwrap();
    rig.config.guest = upgraded;

    rig.halt().await;
    rig.boot().await;
    assert_eq!(guests(), 2);
    rig.stop(&id).await;
    rig.halt().await;
    rig.boot().await;
    assert_eq!(guests(), 1);
    assert!(rig.start(&id).await.unwrap().running);
}
