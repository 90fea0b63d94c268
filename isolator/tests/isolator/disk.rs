//! Disk workspaces: durable, the sandbox's own, and capped from outside.

use bulkhead_grants::{Limits, Posture, Rule, Workspace};
use bulkhead_proto::gateway::v1::{self as public, Runtime, StopReason};
use tonic::Code;

use crate::docker::{docker, shell};
use crate::rig::{RUNTIMES, Rig, assert_refused, busybox};

const DISK: Rule = Rule::Workspace(Workspace::Disk);

#[tokio::test]
async fn a_workspace_runs_programs_and_lasts_until_its_session_is_removed() {
    let rig = Rig::demo().await;
    rig.grant([busybox(), DISK]).await;
    for runtime in RUNTIMES {
        let (id, name) = rig.run(runtime).await;
        assert_eq!(shell(&name, "stat -c %u:%g /sandbox"), "65532:65532");
        let write = r"printf '#!/bin/sh\necho kept' >/sandbox/x; chmod +x /sandbox/x";
        assert_eq!(shell(&name, write), "");
        rig.stop(&id).await;
        assert!(rig.containers().is_empty());

        rig.start(&id).await.unwrap();
        let ran = shell(&name, "/sandbox/x; cp /sandbox/x /tmp; /tmp/x");
        assert_eq!(ran, "kept\nkept");
        rig.remove(&id).await;
        assert!(rig.containers().is_empty() && rig.volumes().is_empty());
    }
}

#[tokio::test]
async fn a_session_keeps_its_kind_of_workspace_and_a_disk_needs_its_grant() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let scratch = rig.create(Runtime::Runc).await;
    let grant = rig.grant([DISK]).await;
    let started = rig.start(&scratch).await.unwrap();
    assert_eq!(started.workspace(), public::Workspace::Scratch);

    let (disk, name) = rig.run(Runtime::Runc).await;
    rig.revoke(&grant).await;
    assert_eq!(rig.containers(), [rig.name(&scratch)]);
    assert_refused(rig.start(&disk).await, Code::PermissionDenied, "disk");
    assert_eq!(rig.volumes(), [name.as_str()]);

    rig.grant([DISK]).await;
    docker(&["volume", "rm", &name]);
    assert_refused(rig.start(&disk).await, Code::FailedPrecondition, "gone");
}

#[tokio::test]
async fn a_sandbox_past_its_disk_limit_is_stopped_however_it_hides_its_files() {
    let rig = Rig::demo().await;
    let limits = Limits {
        disk_bytes: 2 << 20,
        ..Limits::DEFAULT
    };
    rig.grant([busybox(), DISK, Rule::Limits(limits)]).await;
    for runtime in RUNTIMES {
        let (id, name) = rig.run(runtime).await;
        let hide = "mkdir /sandbox/d; exec 3>/sandbox/d/f; chmod 0 /sandbox/d";
        shell(&name, &format!("{hide}; head -c 4000000 /dev/urandom >&3"));
        assert_eq!(rig.reported_end(&id).await, StopReason::DiskLimit);
        assert!(rig.containers().is_empty());
        assert!(rig.volumes().contains(&name));
    }
}

#[tokio::test]
async fn a_disk_sandbox_is_stopped_when_the_engines_disk_is_below_its_floor() {
    let mut rig = Rig::unstarted(Posture::Demo);
    rig.config.min_free_bytes = u64::MAX;
    rig.boot().await;
    rig.grant([DISK]).await;
    let (id, _) = rig.run(Runtime::Runc).await;
    assert_eq!(rig.reported_end(&id).await, StopReason::DiskLimit);
    let ended = rig.events("sandbox.ended", &id).await;
    assert!(ended[0].details["message"].contains("nearly full"));
}

#[tokio::test]
async fn a_disk_sandbox_does_not_outlive_its_meter() {
    let rig = Rig::demo().await;
    rig.grant([DISK]).await;
    let (id, name) = rig.run(Runtime::Runc).await;
    docker(&["kill", &format!("{name}-meter")]);
    assert_eq!(rig.reported_end(&id).await, StopReason::Lost);
    assert!(rig.containers().is_empty());
}
