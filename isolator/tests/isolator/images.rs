//! Any image is sealed or refused, and none is ever pulled.

use std::fs;
use std::os::unix::fs::symlink;

use bulkhead_grants::{Rule, Workspace};
use bulkhead_proto::gateway::v1::Runtime;
use bulkhead_proto::isolator::v1::ResolveImageRequest;
use serde_json::json;
use tonic::Code;

use crate::docker::{BUSYBOX, docker, inspect, shell};
use crate::rig::{RUNTIMES, Rig, assert_refused};

#[tokio::test]
async fn an_image_decides_nothing_but_its_files_and_environment() {
    let rig = Rig::demo().await;
    let changes = [
        "VOLUME /data/ /tmp /sandbox",
        "USER 0",
        "WORKDIR /bin",
        r#"ENTRYPOINT ["false"]"#,
        r#"CMD ["planted"]"#,
        "HEALTHCHECK --interval=1s CMD false",
        "EXPOSE 80",
        "ENV FLAVOUR=plain",
        "LABEL dev.bulkhead.session=0000000000000000",
    ];
    let image = rig.import(&changes, |root| {
        fs::create_dir(root.join("sandbox")).unwrap();
        fs::write(root.join("sandbox/planted"), "").unwrap();
        fs::create_dir(root.join("etc")).unwrap();
        symlink("/.bulkhead/bin/guest", root.join("etc/group")).unwrap();
    });
    let disk = Rule::Workspace(Workspace::Disk);
    rig.grant([Rule::Image(image), disk]).await;
    for runtime in RUNTIMES {
        let (id, name) = rig.run(runtime).await;
        let seen = shell(&name, "id -u; pwd; echo $FLAVOUR; ls /sandbox");
        assert_eq!(seen, "65532\n/\nplain");
        assert_eq!(shell(&name, "touch /data/x 2>/dev/null || echo no"), "no");

        let found = inspect("container", &name);
        assert_eq!(found["Path"], "/.bulkhead/bin/guest");
        assert!(!found["Args"].to_string().contains("planted"));
        assert_eq!(found["Config"]["Healthcheck"]["Test"], json!(["NONE"]));
        assert_eq!(found["Config"]["Labels"]["dev.bulkhead.session"], id);
        let mounts = found["Mounts"].as_array().unwrap();
        let volumes: Vec<_> = mounts.iter().filter_map(|m| m["Name"].as_str()).collect();
        assert_eq!(volumes, [&name]);
        assert!(mounts.iter().all(|m| m["Destination"] != "/etc/group"));
    }
}

#[tokio::test]
async fn an_image_with_a_link_at_a_mount_point_is_refused() {
    let rig = Rig::demo().await;
    for link in [".bulkhead", "sandbox", "tmp"] {
        let image = rig.import(&[], |root| symlink("/bin", root.join(link)).unwrap());
        rig.grant([Rule::Image(image)]).await;
        let id = rig.create(Runtime::Runc).await;
        let words = format!("/{link}");
        assert_refused(rig.start(&id).await, Code::FailedPrecondition, &words);
        assert!(!rig.relay.saw("/start"));
    }
    assert!(rig.containers().is_empty());
}

#[tokio::test]
async fn an_image_that_hides_the_guest_behind_a_volume_never_runs_and_leaves_nothing() {
    let rig = Rig::demo().await;
    let image = rig.import(&["VOLUME /a/b/link"], |root| {
        fs::create_dir_all(root.join("a/b")).unwrap();
        symlink("/.bulkhead/bin", root.join("a/b/link")).unwrap();
    });
    let disk = Rule::Workspace(Workspace::Disk);
    rig.grant([Rule::Image(image), disk]).await;
    let id = rig.create(Runtime::Runc).await;
    assert_refused(rig.start(&id).await, Code::FailedPrecondition, "guest");
    assert!(rig.containers().is_empty() && rig.volumes().is_empty());
}

#[tokio::test]
async fn a_pinned_image_that_is_gone_is_not_pulled_and_leaves_nothing() {
    let rig = Rig::demo().await;
    let image = rig.import(&[], |_| {});
    let disk = Rule::Workspace(Workspace::Disk);
    rig.grant([Rule::Image(image.clone()), disk]).await;
    let (id, _) = rig.run(Runtime::Runc).await;
    rig.remove(&id).await;
    docker(&["rmi", &image.id]);

    let id = rig.create(Runtime::Runc).await;
    let started = rig.start(&id).await;
    assert_refused(started, Code::FailedPrecondition, "no longer on the engine");
    assert!(!rig.relay.saw("fromImage"));
    assert!(rig.containers().is_empty() && rig.volumes().is_empty());
}

#[tokio::test]
async fn with_no_image_grant_a_sandbox_gets_the_empty_image_even_after_a_prune() {
    let rig = Rig::demo().await;
    rig.grant([Rule::Persona(String::new())]).await;
    for runtime in RUNTIMES {
        let (id, _) = rig.run(runtime).await;
        let sandbox = rig.get(&id).await.unwrap();
        assert!(sandbox.running && sandbox.image.is_empty());
        assert_eq!(inspect("image", &sandbox.image_id)["Size"], 0);
        rig.remove(&id).await;
        docker(&["rmi", &sandbox.image_id]);
    }
}

#[tokio::test]
async fn an_image_name_resolves_to_its_id_and_cannot_name_another_call() {
    let rig = Rig::demo().await;
    let resolve = async |name: &str| {
        let request = ResolveImageRequest { name: name.into() };
        let reply = rig.client().resolve_image(request).await;
        reply.map(|reply| reply.into_inner().id)
    };
    assert_eq!(
        inspect("image", BUSYBOX)["Id"],
        resolve(BUSYBOX).await.unwrap()
    );
    let absent = resolve("registry.test/absent:1").await;
    assert_refused(absent, Code::NotFound, "never pulls");
    for bad in [
        "",
        "../info?",
        "a/../../version#",
        "a b",
        "%2e%2e",
        &"a".repeat(256),
    ] {
        assert_refused(resolve(bad).await, Code::InvalidArgument, "image name");
    }
}
