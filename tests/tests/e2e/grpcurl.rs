//! The public API, with no client of ours.

use bulkhead_tests::{Deployment, Run, demo};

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
