//! Bare `docker compose up`, as from the root of a clone, before and after `make build`.

use std::fs;
use std::path::PathBuf;

use bulkhead_tests::{BUSYBOX, Deployment, Run, bin_dir, docker, eventually, repository};

const COMPOSE_V1: &str = "docker-compose";
const COMPOSE_V2: &str = "docker-compose-v2";
const DEMO_WITH_NO_RUST: [&str; 3] = [
    "--file=compose.yaml",
    "--file=compose.override.yaml",
    "--file=compose/demo.yaml",
];
/// Stands in for the Rust image. Its `make` takes the binaries under test, and sees no socket.
const BUILDER: &str = r#"
RUN printf '#!/bin/sh\nmv compiled /out; echo docker:x:0: >/out/group' >/bin/make && chmod +x /bin/make
"#;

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
        fs::create_dir(&root).unwrap();
        Run::new("cp", &["-a", "compose", ".dockerignore"])
            .args(&["compose.yaml", "compose.override.yaml"])
            .args(&[root.to_str().unwrap()])
            .dir(repository())
            .ok();
        Self {
            mesh,
            root,
            project,
        }
    }

    fn copy_binaries_to(&self, folder: &str) {
        Run::new("cp", &["-r", bin_dir().to_str().unwrap(), folder])
            .dir(&self.root)
            .ok();
    }

    /// As `make build` does.
    fn select_prebuilt(&self) {
        let prebuilt = self.root.join("compose/prebuilt.env");
        fs::copy(prebuilt, self.root.join(".env")).unwrap();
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
fn bare_up_compiles_in_a_builder_only_until_make_build_has_run() {
    for program in [COMPOSE_V1, COMPOSE_V2] {
        let clone = Clone::new();
        let config = || clone.compose(program, &["config"]).ok();
        assert!(config().contains("BUILDER: rust:"), "{program}");

        fs::create_dir(clone.root.join("bin")).unwrap();
        clone.select_prebuilt();
        let prebuilt = config();
        assert!(prebuilt.contains("clone/bin\n"), "{prebuilt}");
        assert!(!prebuilt.contains("builder") && !prebuilt.contains("SETUID"));
    }
}

#[test]
fn bare_up_is_hardened() {
    let clone = Clone::new();
    clone.copy_binaries_to("bin");
    clone.select_prebuilt();
    clone.compose(COMPOSE_V2, &["up", "--detach"]).ok();
    assert_eq!(clone.until_ready()["posture"], "hardened");

    let group = clone.mesh.group("");
    let run = clone.mesh.bulkhead(&["run", "--group", &group, "--"]);
    let asked = run.args(&["/.bulkhead/bin/guest", "ask", "persona"]).ok();
    assert!(asked.contains("pending"), "{asked}");
}

#[test]
fn from_a_builder_the_demo_works_and_its_isolator_is_not_root() {
    let clone = Clone::new();
    clone.copy_binaries_to("compiled");
    let builder = format!("{}-builder", clone.project);
    docker(&["build", "--tag", &builder, "-"])
        .stdin(format!("FROM {BUSYBOX}\nLABEL {builder}=true{BUILDER}"))
        .ok();
    let up = clone.compose(COMPOSE_V1, &DEMO_WITH_NO_RUST);
    let up = up.env("BULKHEAD_BUILDER_IMAGE", &builder);
    let up = up.args(&["up", "--detach"]).run();
    let forget = r#"docker image rm $(docker image ls --quiet --filter "label=$0")"#;
    Run::new("sh", &["-c", forget, &builder]).ok();
    assert_eq!(up.code, 0, "{up:?}");

    assert_eq!(clone.until_ready()["posture"], "demo");
    let mut chat = clone.mesh.bulkhead(&["chat", "--group", "dev-agent"]);
    chat = chat.args(&["marco"]);
    assert!(chat.ok().contains("marco"));

    let isolator = clone.mesh.container("isolator");
    let pid = docker(&["inspect", "--format", "{{.State.Pid}}", &isolator]).ok();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    for line in [
        "Uid:\t10002\t10002\t10002\t10002",
        "Gid:\t10002\t10002\t10002\t10002",
        "CapPrm:\t0000000000000000",
        "NoNewPrivs:\t1",
    ] {
        assert!(status.contains(line), "{status}");
    }
    let health = ["/bin/bulkhead-init", "as-isolator", "health"];
    docker(&["exec", &isolator]).args(&health).ok();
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
