//! How the running services are kept apart.

use std::collections::BTreeSet;
use std::process::Command;

use bulkhead_tests::{BUSYBOX, Deployment, demo, docker, hardened};
use serde_json::{Value, json};

const SERVICES: [&str; 5] = [
    "gateway",
    "isolator",
    "keyvault",
    "egress-proxy",
    "collector",
];

/// Written out again here, so that a slip in a service's own table shows.
fn is_rightful(server: &str, rpc: &str, caller: &str) -> bool {
    let package = rpc.split('.').nth(1).unwrap();
    let served = match server {
        "gateway" => false,
        "collector" => package == "collector",
        "egress-proxy" => ["enforcer", "egress"].contains(&package),
        own => ["enforcer", own].contains(&package),
    };
    let proxy_only = rpc.ends_with("/LeaseSecret") || rpc.ends_with("/WatchRecalls");
    served
        && caller
            == if proxy_only {
                "egress-proxy"
            } else {
                "gateway"
            }
}

#[test]
fn every_rpc_refuses_every_wrong_identity_a_foreign_ca_and_no_certificate() {
    // Its own deployment, since the rightful calls are really made.
    let mesh = Deployment::up(&[]);
    let intruder = format!("{}:/intruder:ro", env!("CARGO_BIN_EXE_mesh-intruder"));
    let run = [
        "run",
        "--rm",
        "--network",
        "none",
        "--volumes-from",
        &mesh.container("init"),
        "--volume",
        &intruder,
    ];
    let calls = docker(&run).args(&[BUSYBOX, "/intruder"]).ok();

    let mut served = 0;
    for line in calls.lines() {
        let [server, rpc, caller, result] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let expected = match caller {
            _ if is_rightful(server, rpc, caller) => "served",
            _ if SERVICES.contains(&caller) => "denied",
            _ => "cut-off",
        };
        assert_eq!(result, expected, "{line}");
        served += usize::from(result == "served");
    }
    let rpcs = |name| bulkhead_proto::rpc_paths(&format!("bulkhead.{name}.v1")).len();
    assert_eq!(
        served,
        3 * rpcs("enforcer")
            + rpcs("isolator")
            + rpcs("keyvault")
            + rpcs("egress")
            + rpcs("collector")
    );
}

fn inspect(mesh: &Deployment, service: &str) -> Value {
    docker(&["inspect", &mesh.container(service)]).json()[0].take()
}

/// Everything under a running container's mounts that holds this text.
fn files_holding(mesh: &Deployment, service: &str, text: &str) -> Vec<String> {
    let script = format!("grep -rlF -D skip -- '{text}' /bulkhead; true");
    let run = [
        "run",
        "--rm",
        "--network",
        "none",
        "--volumes-from",
        &format!("{}:ro", mesh.container(service)),
    ];
    docker(&run)
        .args(&[bulkhead_tests::DEBIAN, "sh", "-c", &script])
        .ok()
        .lines()
        .map(str::to_owned)
        .collect()
}

#[test]
fn no_service_sees_both_the_docker_socket_and_the_master_key_or_anothers_key() {
    for mesh in [hardened(), demo()] {
        for service in SERVICES {
            let mounts = inspect(mesh, service)["Mounts"].take();
            let binds = mounts
                .as_array()
                .unwrap()
                .iter()
                .filter(|mount| mount["Type"] == "bind");
            for (source, mount) in binds.map(|mount| (mount["Source"].as_str().unwrap(), mount)) {
                let own = [
                    mesh.home.join("trust"),
                    mesh.home.join("config").join(service),
                ];
                let read_only_and_own = own.iter().any(|dir| dir == source) && mount["RW"] == false;
                assert!(
                    read_only_and_own || (service == "isolator" && source.ends_with("docker.sock")),
                    "{service}: {mount}"
                );
            }
            assert_eq!(
                mounts.to_string().contains("docker.sock"),
                service == "isolator"
            );

            let master_keys = files_holding(mesh, service, "AGE-SECRET-KEY-");
            assert_eq!(
                !master_keys.is_empty(),
                service == "keyvault",
                "{service}: {master_keys:?}"
            );

            let private_keys = files_holding(mesh, service, "PRIVATE KEY-----");
            assert!(private_keys.contains(&format!("/bulkhead/identity/{service}/mesh.pem")));
            let is_own = |path: &String| {
                ["identity", "state"]
                    .iter()
                    .any(|part| path.starts_with(&format!("/bulkhead/{part}/{service}/")))
            };
            assert!(
                private_keys.iter().all(is_own),
                "{service}: {private_keys:?}"
            );
        }
    }
    assert_eq!(
        files_holding(hardened(), "gateway", "OPENSSH PRIVATE KEY"),
        [""; 0]
    );
    assert_eq!(
        files_holding(
            hardened(),
            "gateway",
            &hardened().read("operators/alice/token")
        ),
        [""; 0]
    );
}

#[test]
fn each_service_has_its_own_uid_no_privileges_and_only_its_network() {
    let mut users = BTreeSet::new();
    for service in SERVICES {
        let container = inspect(hardened(), service);
        let host = &container["HostConfig"];
        assert_eq!(
            [
                &host["ReadonlyRootfs"],
                &host["Privileged"],
                &host["CapDrop"]
            ],
            [&json!(true), &json!(false), &json!(["ALL"])]
        );
        assert!(
            host["CapAdd"].as_array().is_none_or(Vec::is_empty),
            "{service}"
        );
        let network = match service {
            "gateway" => format!("{}_api", hardened().read("project")),
            "egress-proxy" | "collector" => "host".to_owned(),
            _ => "none".to_owned(),
        };
        assert_eq!(host["NetworkMode"], network);
        users.insert(container["Config"]["User"].as_str().unwrap().to_owned());

        docker(&[
            "exec",
            &hardened().container(service),
            &format!("/bin/bulkhead-{service}"),
            "health",
        ])
        .ok();
    }
    assert_eq!(users.len(), SERVICES.len());
    assert!(
        users.iter().all(|user| user.starts_with("1000")),
        "{users:?}"
    );
}

fn logs(mesh: &Deployment, service: &str) -> Vec<Value> {
    let output = Command::new("docker")
        .args(["logs", &mesh.container(service)])
        .output()
        .unwrap();
    let lines = String::from_utf8(output.stderr).unwrap();
    lines
        .lines()
        .map(|line| serde_json::from_str(line).expect(line))
        .collect()
}

#[test]
fn one_trace_crosses_the_services_and_each_stops_gracefully() {
    let mesh = Deployment::up(&["--demo"]);
    mesh.bulkhead(&["chat", "--group", "dev-agent", "hello"])
        .ok();
    let records = mesh.json(&["audit", "list"]);
    let trace_of = |kind: &str| {
        &records
            .as_array()
            .unwrap()
            .iter()
            .find(|record| record["kind"] == kind)
            .expect(kind)["trace_id"]
    };
    assert_eq!(trace_of("session.started").as_str().unwrap().len(), 32);
    assert_eq!(trace_of("session.started"), trace_of("sandbox.started"));

    for service in SERVICES {
        docker(&["stop", &mesh.container(service)]).ok();
        assert_eq!(inspect(&mesh, service)["State"]["ExitCode"], 0, "{service}");
        assert!(
            logs(&mesh, service)
                .iter()
                .any(|entry| entry["message"] == "stopped"),
            "{service}"
        );
    }
}
