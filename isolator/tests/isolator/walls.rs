//! What a sandbox is made of, and that nothing else gets started.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use bulkhead_grants::{Limits, Posture, Rule};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::Runtime;
use bulkhead_proto::isolator::v1::GetEngineRequest;
use serde_json::json;
use tonic::Code;

use crate::docker::{BUSYBOX, docker, inspect, shell};
use crate::relay::{ENGINE, Fault};
use crate::rig::{RUNTIMES, Rig, assert_refused, busybox};

#[tokio::test]
async fn a_scratch_sandbox_has_the_same_walls_under_both_runtimes() {
    let rig = Rig::demo().await;
    let limits = Limits {
        disk_bytes: 2 << 20,
        ..Limits::DEFAULT
    };
    rig.grant([busybox(), Rule::Limits(limits)]).await;
    for runtime in RUNTIMES {
        let (id, name) = rig.run(runtime).await;
        let inside = |script: &str| shell(&name, script);
        assert_eq!(inside("id -u; id -G; whoami"), "65532\n65532\nagent");
        assert_eq!(
            inside("awk '/CapBnd/ {print $2}' /proc/self/status"),
            "0".repeat(16)
        );
        assert_eq!(inside("ip -o link | cut -d: -f2"), "lo");
        assert_eq!(inside("hostname -i"), "127.0.0.1");
        assert_eq!(inside("cat /etc/resolv.conf"), "nameserver 127.0.0.1");
        assert_eq!(inside("ulimit -Hc; ulimit -Hn"), "0\n16384");
        for path in [
            "/x",
            "/.bulkhead/bin/x",
            "/.bulkhead/control/x",
            "/.bulkhead/egress/x",
        ] {
            let written = inside(&format!("touch {path} 2>/dev/null || echo refused"));
            assert_eq!(written, "refused", "{path}");
        }
        for writable in ["/tmp", "/dev/shm", "/sandbox", "/.bulkhead/run"] {
            let script = format!("cd {writable}; echo '#!/bin/sh' >x && chmod +x x && ./x");
            assert_eq!(inside(&script), "sh: ./x: Permission denied", "{writable}");
            let flood = inside(&format!("dd if=/dev/zero of={writable}/f bs=1M count=65"));
            assert!(flood.contains("No space left"), "{writable}: {flood}");
        }

        let found = inspect("container", &name);
        let is_gvisor = runtime == Runtime::Runsc;
        let expected = json!({
            "Runtime": if is_gvisor { "runsc" } else { "runc" },
            "PidsLimit": if is_gvisor { 2048 } else { 128 },
            "NetworkMode": "none",
            "ReadonlyRootfs": true,
            "SecurityOpt": ["no-new-privileges"],
            "Memory": limits.memory_bytes,
            "MemorySwap": limits.memory_bytes,
            "NanoCpus": 1_000_000_000,
            "LogConfig": {"Type": "none", "Config": {}},
        });
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&found["HostConfig"][field], value, "{field}");
        }
        let mut arguments = vec!["init", "--workspace", "scratch"];
        arguments.extend(
            is_gvisor
                .then_some(["--max-processes", "128"])
                .iter()
                .flatten(),
        );
        assert_eq!(found["Args"], json!(arguments));
        assert_eq!(found["Config"]["Labels"]["dev.bulkhead.session"], id);
        let mounts = found["Mounts"].as_array().unwrap();
        assert!(mounts.iter().all(|mount| mount["RW"] == false));
        assert_eq!(rig.events("sandbox.started", &id).await.len(), 1);
    }
}

#[tokio::test]
async fn a_container_that_differs_from_the_request_is_destroyed_unstarted() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let id = rig.create(Runtime::Runc).await;
    let tamperings = [
        (
            "ReadonlyRootfs",
            r#""ReadonlyRootfs":true"#,
            r#""ReadonlyRootfs":null"#,
        ),
        ("CapDrop", r#""CapDrop":["ALL"]"#, r#""CapDrop":[]"#),
        ("User", r#""User":"65532:65532""#, r#""User":"1:1""#),
        ("Mounts", r#""ReadOnly":true"#, r#""ReadOnly":null"#),
        ("Tmpfs", "nodev,mode=0755,noexec", "nodev,mode=0755,rw,dev"),
        ("Ulimits", r#""Soft":0,"Hard":0"#, r#""Soft":1,"Hard":1"#),
        ("GroupAdd", r#""IpcMode":"private""#, r#""GroupAdd":["7"]"#),
        (
            "MaskedPaths",
            r#""IpcMode":"private""#,
            r#""MaskedPaths":[]"#,
        ),
    ];
    for (field, from, to) in tamperings {
        rig.relay.set(Fault::Rewrite(from, to));
        assert_refused(rig.start(&id).await, Code::FailedPrecondition, field);
        assert!(!rig.relay.saw("/start"), "{field}");
    }
    assert!(rig.containers().is_empty());
    let refusals = rig.events("sandbox.refused", &id).await;
    assert_eq!(refusals.len(), tamperings.len());

    rig.relay.set(Fault::None);
    assert!(rig.start(&id).await.unwrap().running);
}

#[tokio::test]
async fn a_socket_directory_swapped_for_a_link_is_never_mounted() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let outside = tempfile::tempdir().unwrap();
    fs::write(outside.path().join("canary"), "").unwrap();
    for parent in [rig.fixture.layout.control(), rig.fixture.layout.egress()] {
        let id = rig.create(Runtime::Runc).await;
        fs::remove_dir(parent.join(&id)).unwrap();
        symlink(outside.path(), parent.join(&id)).unwrap();
        let started = rig.start(&id).await;
        assert_refused(started, Code::FailedPrecondition, "not a directory");
        assert!(rig.containers().is_empty());
        rig.remove(&id).await;
        assert_eq!(fs::read_dir(parent).unwrap().count(), 0);
    }
    assert!(outside.path().join("canary").exists());
}

#[tokio::test]
async fn removing_a_session_follows_no_link_in_its_socket_directory() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let outside = tempfile::tempdir().unwrap();
    fs::write(outside.path().join("canary"), "").unwrap();
    let id = rig.create(Runtime::Runc).await;
    let leaf = rig.fixture.layout.control().join(&id);
    fs::create_dir(leaf.join("deep")).unwrap();
    symlink(outside.path(), leaf.join("deep/link")).unwrap();
    rig.remove(&id).await;
    assert!(!leaf.exists());
    assert!(outside.path().join("canary").exists());
}

#[tokio::test]
async fn the_hardened_posture_refuses_runc() {
    let mut rig = Rig::unstarted(Posture::Hardened);
    rig.boot().await;
    rig.grant([Rule::Persona(String::new())]).await;
    let runc = rig.try_create(Runtime::Runc).await;
    assert_refused(runc, Code::PermissionDenied, "gVisor");
    let (_, name) = rig.run(Runtime::Unspecified).await;
    assert_eq!(
        inspect("container", &name)["HostConfig"]["Runtime"],
        "runsc"
    );
    let reply = rig.client().get_engine(GetEngineRequest {}).await.unwrap();
    let engine = reply.into_inner().engine.unwrap();
    assert_eq!(engine.runtimes, [i32::from(Runtime::Runsc)]);
}

#[tokio::test]
async fn the_isolator_works_from_a_container_with_no_capabilities() {
    let rig = Rig::unstarted(Posture::Demo);
    let layout = &rig.fixture.layout;
    let root = layout.trust().parent().unwrap().to_owned();
    let (owner, socket) = (root.metadata().unwrap(), fs::metadata(ENGINE).unwrap());
    let options = [
        format!("--label={}", rig.label()),
        format!("--user={}:10002", owner.uid()),
        format!("--group-add={}", socket.gid()),
        format!("--volume={ENGINE}:{ENGINE}"),
        format!("--volume={}:/bulkhead", root.display()),
        format!(
            "--volume={}:/opt/bulkhead-guest:ro",
            rig.config.guest.display()
        ),
        format!(
            "--volume={}:/opt/bulkhead-isolator:ro",
            rig.config.meter.display()
        ),
    ];
    let mut run = vec![
        "run",
        "--detach",
        "--network=none",
        "--read-only",
        "--cap-drop=ALL",
    ];
    run.extend(["--group-add=10001", "--group-add=10004"]);
    run.extend(options.iter().map(String::as_str));
    docker(&[&run[..], &[BUSYBOX, "/opt/bulkhead-isolator"]].concat());
    rig.fixture.until_healthy(Service::Isolator).await;

    rig.grant([busybox()]).await;
    let (id, name) = rig.run(Runtime::Runsc).await;
    for (parent, gid) in [(layout.control(), 10001), (layout.egress(), 10004)] {
        let leaf = parent.join(&id).metadata().unwrap();
        assert_eq!((leaf.gid(), leaf.mode() & 0o7777), (gid, 0o775));
    }
    fs::write(layout.control().join(&id).join("note"), "mine").unwrap();
    assert_eq!(shell(&name, "cat /.bulkhead/control/note"), "mine");
}
