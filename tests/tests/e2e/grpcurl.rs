//! The public API, with no client of ours.

use bulkhead_tests::{Deployment, Run, demo, hardened, repository};

fn grpcurl(mesh: &Deployment, flags: &[&str], arguments: &[&str]) -> Run {
    Run::new("grpcurl", &["-plaintext"])
        .args(flags)
        .args(&[&format!("127.0.0.1:{}", mesh.port)])
        .args(arguments)
}

#[test]
fn reflection_lists_the_services_and_starts_a_session() {
    let bearer = format!(
        "authorization: Bearer {}",
        demo().read("operators/alice/token")
    );
    let listed = grpcurl(demo(), &["-H", &bearer], &["list"]).ok();
    assert!(
        listed.contains("bulkhead.gateway.v1.SessionService") && !listed.contains("keyvault"),
        "{listed}"
    );

    let flags = ["-H", &bearer, "-d", r#"{"group": "dev-agent"}"#];
    let session = grpcurl(
        demo(),
        &flags,
        &["bulkhead.gateway.v1.SessionService/CreateSession"],
    )
    .json()["session"]
        .take();
    let id = session["id"].as_str().unwrap();
    assert_eq!(demo().json(&["session", "show", id])["state"], "running");
    demo().bulkhead(&["session", "rm", id]).ok();
}

#[test]
fn without_a_token_only_health_answers() {
    let health = grpcurl(demo(), &[], &["grpc.health.v1.Health/Check"]).json();
    assert_eq!(health["status"], "SERVING");

    for asked in [
        &["list"][..],
        &["describe", "bulkhead.gateway.v1.SessionService"],
    ] {
        grpcurl(demo(), &[], asked).fails(&["Unauthenticated"]);
    }

    let descriptors = demo().dir.join("public.protoset");
    std::fs::write(&descriptors, bulkhead_proto::PUBLIC_DESCRIPTORS).unwrap();
    for header in ["x-nothing: 1", "authorization: Bearer bkh_wrong"] {
        for rpc in bulkhead_proto::rpc_paths("bulkhead.gateway.v1") {
            let flags = [
                "-protoset",
                descriptors.to_str().unwrap(),
                "-H",
                header,
                "-d",
                "{}",
            ];
            grpcurl(demo(), &flags, &[&rpc[1..]]).fails(&["Unauthenticated"]);
        }
    }
}

/// The `sh` blocks of docs/api.md, in order, less those under one heading.
fn documented_commands(without: &str) -> String {
    let page = std::fs::read_to_string(repository().join("docs/api.md")).unwrap();
    assert!(page.contains(without));
    let sections = page
        .split("\n##")
        .filter(|section| !section.lines().next().unwrap().contains(without));
    let blocks = sections.flat_map(|section| section.split("```sh\n").skip(1));
    blocks
        .map(|block| block.split("```").next().unwrap())
        .collect()
}

#[test]
fn the_documented_flow_works_with_a_token_in_the_demo_and_with_ssh_keygen_when_hardened() {
    for (mesh, other) in [
        (demo(), "In the hardened posture"),
        (hardened(), "In the demo posture"),
    ] {
        mesh.command(
            "bash",
            &["-euo", "pipefail", "-c", &documented_commands(other)],
        )
        .ok();
        let history = mesh.json(&["change", "history"]);
        let change = history
            .as_array()
            .unwrap()
            .iter()
            .find(|change| change["group"] == "api-example")
            .unwrap();
        assert_eq!(
            [&change["state"], &change["decided_by"]],
            ["approved", "alice"]
        );
    }
    // A token alone approves nothing when hardened.
    let by_token =
        documented_commands("In the hardened posture").replace("api-example", "token-alone");
    hardened()
        .command("bash", &["-euo", "pipefail", "-c", &by_token])
        .fails(&["ssh-keygen"]);
}
