//! Bare `docker compose up`, as from the root of a clone in which `make build` has run.

use std::path::PathBuf;

use bulkhead_tests::{Deployment, Run, bin_dir, docker, eventually, repository};

const COMPOSE_V1: &str = "docker-compose";
const COMPOSE_V2: &str = "docker-compose-v2";
const DEMO: [&str; 4] = ["-f", "compose/compose.yaml", "-f", "compose/demo.yaml"];

/// A copy of the files that Compose reads, and an environment that keeps it from other deployments.
struct Clone {
    mesh: Deployment,
    root: PathBuf,
    project: String,
}

impl Clone {
    fn new() -> Self {
        let mesh = Deployment::unstarted();
        let (root, project) = (
            mesh.dir.join("clone"),
            format!("bulkhead-test-{}", mesh.port),
        );
        let copy = r#"mkdir -p "$2/compose" && cp "$0/.env" "$2" && cp "$0"/compose/*.yaml "$0/compose/Dockerfile" "$2/compose" && cp -r "$1" "$2/bin""#;
        Run::new(
            "sh",
            &[
                "-c",
                copy,
                repository().to_str().unwrap(),
                bin_dir().to_str().unwrap(),
                root.to_str().unwrap(),
            ],
        )
        .ok();
        Self {
            mesh,
            root,
            project,
        }
    }

    fn compose(&self, program: &str, arguments: &[&str]) -> Run {
        let image = format!("{}-services:local", self.project);
        let mut run = self.mesh.command(program, arguments).dir(&self.root);
        run.command.env_remove("BULKHEAD_BIN");
        run.env("COMPOSE_PROJECT_NAME", &self.project)
            .env("BULKHEAD_IMAGE", image)
            .env("BULKHEAD_DASHBOARD_PORT", (self.mesh.port + 1).to_string())
    }

    fn until_ready(&self) -> serde_json::Value {
        eventually("every service is ready", || {
            let ran = self.mesh.bulkhead(&["status", "--json"]).run();
            let status: serde_json::Value = serde_json::from_slice(&ran.stdout).ok()?;
            status["services"]
                .as_array()?
                .iter()
                .all(|service| service["ready"] == true)
                .then_some(status)
        })
    }
}

#[test]
fn bare_up_is_hardened_and_the_override_is_the_demo_under_both_versions_of_compose() {
    for (program, files, posture) in [
        (COMPOSE_V1, &DEMO[..], "demo"),
        (COMPOSE_V2, &[][..], "hardened"),
    ] {
        let clone = Clone::new();
        clone.compose(program, files).args(&["up", "--detach"]).ok();
        assert_eq!(clone.until_ready()["posture"], posture);

        let group = clone.mesh.group("");
        let asked = clone
            .mesh
            .bulkhead(&[
                "run",
                "--group",
                &group,
                "--",
                "/.bulkhead/bin/guest",
                "ask",
                "persona",
            ])
            .ok();
        assert!(asked.contains("pending"), "{asked}");
        if posture == "demo" {
            assert!(
                clone
                    .mesh
                    .bulkhead(&["chat", "--group", "dev-agent", "marco"])
                    .ok()
                    .contains("marco")
            );
        }
    }
}

#[test]
fn up_renews_the_certificates_and_down_keeps_the_state_until_it_purges() {
    let mesh = Deployment::unstarted();
    let up = |compose| {
        mesh.bulkhead(&["up", "--demo"])
            .env("BULKHEAD_COMPOSE", compose)
            .ok()
    };
    let certificate = || {
        mesh.with_volumes("sha256sum /bulkhead/identity/keyvault/mesh.pem")
            .ok()
    };

    up(COMPOSE_V2);
    let (group, first) = (
        mesh.group(&format!("image = \"{}\"", bulkhead_tests::BUSYBOX)),
        certificate(),
    );
    let session = mesh.session(&group, "runsc");
    up(COMPOSE_V2);
    assert_ne!(certificate(), first);
    docker(&["restart", &mesh.container("gateway")]).ok();
    eventually("the session reconnects", || {
        (mesh.bulkhead(&["exec", &session, "--", "true"]).run().code == 0).then_some(())
    });

    mesh.bulkhead(&["down"]).ok();
    assert_eq!(
        docker(&[
            "ps",
            "--all",
            "--quiet",
            "--filter",
            &format!("label=dev.bulkhead.session={session}")
        ])
        .ok(),
        ""
    );
    mesh.bulkhead(&["up"]).fails(&["demo posture", "--purge"]);
    up(COMPOSE_V1);
    assert_eq!(mesh.shell(&group, "runsc", "echo again").ok(), "again");

    let (project, id) = (
        mesh.read("project"),
        mesh.json(&["status"])["deployment_id"]
            .as_str()
            .unwrap()
            .to_owned(),
    );
    mesh.bulkhead(&["down", "--purge"]).ok();
    assert!(!mesh.home.exists());
    for label in [
        format!("com.docker.compose.project={project}"),
        format!("dev.bulkhead.deployment={id}"),
    ] {
        for list in [
            &["ps", "--all"][..],
            &["volume", "ls"],
            &["network", "ls"],
            &["image", "ls"],
        ] {
            assert_eq!(
                docker(list)
                    .args(&["--quiet", "--filter", &format!("label={label}")])
                    .ok(),
                "",
                "{list:?}"
            );
        }
    }
    assert_eq!(
        docker(&["image", "ls", "--quiet", &format!("{project}-services")]).ok(),
        ""
    );
}
