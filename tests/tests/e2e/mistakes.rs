//! Each usual mistake gets one error with its remedy, and leaves nothing behind.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use bulkhead_tests::{BUSYBOX, Deployment, Run, demo, docker, eventually};

#[track_caller]
fn one_error(run: Run, saying: &[&str]) {
    let said = run.fails(saying);
    assert!(
        said.starts_with("error: ") && said.trim_end().lines().count() == 1,
        "{said}"
    );
}

fn sessions_of(group: &str) -> usize {
    demo()
        .json(&["session", "list"])
        .as_array()
        .unwrap()
        .iter()
        .filter(|session| session["group"] == group)
        .count()
}

#[test]
fn no_engine() {
    let mesh = Deployment::unstarted();
    let nowhere = format!("unix://{}/no.sock", mesh.dir.display());
    one_error(
        mesh.bulkhead(&["up", "--demo"]).env("DOCKER_HOST", nowhere),
        &["Docker engine", "start Docker"],
    );
    assert!(!mesh.home.exists());
    one_error(mesh.bulkhead(&["session", "list"]), &["bulkhead up"]);
}

/// A second, real engine, which knows nothing of gVisor.
struct PlainEngine {
    daemon: Child,
    host: String,
    dir: tempfile::TempDir,
}

impl PlainEngine {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        // In a network namespace of its own: with no bridge, it deletes any `docker0` that it finds.
        let script = r#"echo '{}' >config.json
            unshare --net dockerd --config-file config.json --data-root "$PWD/data" --exec-root "$PWD/run" --pidfile "$PWD/pid" \
              --host "unix://$PWD/docker.sock" --bridge none --iptables=false --ip-forward=false --storage-driver vfs \
              --containerd-namespace bulkhead-test --containerd-plugins-namespace bulkhead-test-plugins >log 2>&1 &
            cat; kill $!; wait; rm -rf data run"#;
        let as_root =
            r#"if [ "$(id -u)" = 0 ]; then exec sh -c "$0"; else exec sudo -n sh -c "$0"; fi"#;
        let daemon = Command::new("sh")
            .args(["-c", as_root, script])
            .current_dir(&dir)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let engine = Self {
            daemon,
            host: format!("unix://{}/docker.sock", dir.path().display()),
            dir,
        };
        eventually("the second engine answers", || {
            (engine.docker(&["version"]).run().code == 0).then_some(())
        });
        engine
    }

    fn docker(&self, arguments: &[&str]) -> Run {
        docker(arguments)
            .env("DOCKER_HOST", &self.host)
            .dir(&self.dir)
    }
}

impl Drop for PlainEngine {
    fn drop(&mut self) {
        drop(self.daemon.stdin.take());
        let _ = self.daemon.wait();
    }
}

#[test]
fn no_gvisor_in_the_hardened_posture() {
    let (mesh, engine) = (Deployment::unstarted(), PlainEngine::start());
    one_error(
        mesh.bulkhead(&["up"]).env("DOCKER_HOST", &engine.host),
        &["gVisor", "make gvisor", "--demo"],
    );
    assert!(!mesh.home.exists());
    for list in [&["ps", "--all"][..], &["volume", "ls"], &["image", "ls"]] {
        assert_eq!(engine.docker(list).args(&["--quiet"]).ok(), "");
    }
}

#[test]
fn a_port_in_use() {
    let mesh = Deployment::unstarted();
    let _taken = TcpListener::bind(("127.0.0.1", mesh.port)).unwrap();
    one_error(
        mesh.bulkhead(&["up", "--demo"]),
        &[&format!("port {} is in use", mesh.port), "--port"],
    );
    assert!(!mesh.home.exists());
}

#[test]
fn a_service_that_cannot_start_says_why_and_a_first_run_is_undone() {
    let mesh = Deployment::unstarted();
    let settings = mesh.home.join("config/egress-proxy/proxy.toml");
    std::fs::create_dir_all(settings.parent().unwrap()).unwrap();
    std::fs::write(&settings, "no_such_setting = 1").unwrap();
    one_error(
        mesh.bulkhead(&["up", "--demo"]),
        &["egress-proxy", "no_such_setting"],
    );

    let left: Vec<_> = std::fs::read_dir(&mesh.home)
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert!(left == ["config"] && settings.exists(), "{left:?}");
    assert_eq!(
        docker(&[
            "ps",
            "--all",
            "--quiet",
            "--filter",
            &format!("publish={}", mesh.port)
        ])
        .ok(),
        ""
    );
}

#[test]
fn a_missing_image() {
    let submit = [
        "change",
        "submit",
        "--group",
        "no-image",
        "--kind",
        "image",
        "--value",
        "bulkhead-test-absent",
    ];
    one_error(
        demo().bulkhead(&submit),
        &["bulkhead-test-absent", "docker"],
    );
    assert!(demo().pending("no-image").is_empty());

    // And one that goes after it was approved.
    let (tag, container) = (
        format!("bulkhead-test-gone-{}", demo().port),
        docker(&["create", BUSYBOX, "true"]).ok(),
    );
    docker(&["commit", &container, &tag]).ok();
    docker(&["rm", &container]).ok();
    let group = demo().group(&format!("image = \"{tag}\""));
    docker(&["image", "rm", &tag]).ok();
    one_error(demo().shell(&group, "runc", "true"), &[&tag, "submit"]);
    assert_eq!(sessions_of(&group), 0);
}

#[test]
fn an_unknown_group() {
    one_error(
        demo().shell("dev-agnet", "runc", "true"),
        &["dev-agnet", "dev-agent", "change submit"],
    );
    assert_eq!(sessions_of("dev-agnet"), 0);
}
