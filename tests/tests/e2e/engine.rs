//! Sandboxes on an engine of their own, with `userns-remap`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_tests::{
    BUSYBOX, Deployment, Engine, RUNTIMES, Run, bin_dir, docker, eventually, repository,
};
use serde_json::Value;

use crate::doctor::Findings;

const MODEL: &str =
    "[[model]]\napi = 'anthropic'\nbase_url = 'http://demo-model.test'\nsecret = 'demo-model'";
const SANDBOX_UID: u32 = 65532;

/// The deployment is dropped first, as its purge needs the engine.
struct Apart {
    mesh: Deployment,
    engine: Engine,
}

impl Apart {
    fn unstarted() -> Self {
        let (mesh, engine) = (Deployment::unstarted(), Engine::start());
        Self { mesh, engine }
    }

    fn up(&self, socket: &str) -> Run {
        (self.mesh).bulkhead(&["up", "--demo", "--sandbox-engine", socket])
    }

    fn exec(&self, id: &str, script: &str) -> String {
        let exec = ["exec", id, "--", "sh", "-ec", script];
        self.mesh.bulkhead(&exec).ok()
    }

    fn shared(&self) -> PathBuf {
        Path::new("/var/lib/bulkhead").join(self.mesh.read("project"))
    }

    /// Runs a script in the shared directory, which only root can enter.
    fn in_shared(&self, script: &str) -> String {
        let volume = format!("--volume={}:/shared", self.shared().display());
        docker(&[
            "run",
            "--rm",
            "--network=none",
            "--workdir=/shared",
            &volume,
        ])
        .args(&[BUSYBOX, "sh", "-ec", script])
        .ok()
    }

    fn until_ready(&self) {
        eventually("every service is ready", || {
            (self.mesh.bulkhead(&["status"]).run().code == 0).then_some(())
        });
    }
}

impl Drop for Apart {
    fn drop(&mut self) {
        if !self.engine.answers() {
            self.engine.start_again();
        }
    }
}

#[test]
fn sandboxes_run_remapped_on_a_separate_engine_and_survive_its_restarts() {
    let mut world = Apart::unstarted();
    refuses_an_engine_that_is_not_apart(&world);
    world.up(&world.engine.socket).ok();
    holds_only_the_second_socket(&world);
    let [disk, scratch] = groups_with_a_copied_image(&world);
    Findings::of(&world.mesh)
        .assert_sound()
        .assert("user-namespace", "ok", "remapped");

    for runtime in RUNTIMES {
        works_on_a_copy(&world, &disk, runtime);
    }
    is_remapped_under_runc(&world, &disk);
    for signal in ["TERM", "KILL"] {
        recovers_from(signal, &mut world, [&disk, &scratch]);
    }
    is_remembered_and_purged(&mut world, &disk);
}

fn refuses_an_engine_that_is_not_apart(world: &Apart) {
    let Apart { mesh, engine } = world;
    let absent = mesh.dir.join("absent.sock");
    let host = docker(&["context", "inspect", "--format={{.Endpoints.docker.Host}}"]).ok();
    (world.up(absent.to_str().unwrap())).fails(&["cannot reach the sandboxes' engine"]);
    (world.up(mesh.dir.to_str().unwrap())).fails(&["not the path of a socket"]);
    (world.up(&host.replace("unix://", ""))).fails(&["the engine that runs the services"]);
    let neighbour = Path::new(&engine.socket).with_file_name("other.sock");
    fs::write(&neighbour, "").unwrap();
    world.up(&engine.socket).fails(&["shares its directory"]);
    fs::remove_file(neighbour).unwrap();
    assert!(!mesh.home.exists());
}

fn holds_only_the_second_socket(world: &Apart) {
    let isolator = world.mesh.container("isolator");
    let mounts = docker(&["inspect", "--format={{json .Mounts}}", &isolator]).json();
    let source = |target: &str| {
        let mut all = mounts.as_array().unwrap().iter();
        let mount = all.find(|mount| mount["Destination"] == target).unwrap();
        PathBuf::from(mount["Source"].as_str().unwrap())
    };
    assert_eq!(source("/var/run/docker.sock"), Path::new("/dev/null"));
    assert_eq!(source("/bulkhead/engine"), world.engine.dir.join("run"));
    let volumes = world.engine.docker(&["volume", "ls", "--quiet"]).ok();
    assert!(!volumes.contains("master-key"));

    let shared = fs::metadata(world.shared()).unwrap();
    let found = (shared.uid(), shared.gid(), shared.mode() & 0o7777);
    assert_eq!(found, (0, Engine::ROOT, 0o710));
}

/// An image is refused until the command in the refusal has copied it.
fn groups_with_a_copied_image(world: &Apart) -> [String; 2] {
    let mesh = &world.mesh;
    let submit = mesh.bulkhead(&["change", "submit", "--kind", "image", "--group", "early"]);
    let refusal = submit.args(&["--value", BUSYBOX]).fails(&["docker save"]);
    let copy = refusal.split('`').nth(1).unwrap();
    mesh.command("sh", &["-ec", copy]).ok();
    ["disk", "scratch"].map(|kind| {
        mesh.group(&format!(
            "image = '{BUSYBOX}'\nworkspace = '{kind}'\n{MODEL}"
        ))
    })
}

/// Takes in the sandbox, the meter, the copier and the model socket.
fn works_on_a_copy(world: &Apart, group: &str, runtime: &str) {
    let project = world.mesh.dir.join(runtime);
    fs::create_dir(&project).unwrap();
    let body = r#"{"model":"demo","max_tokens":50,"messages":[{"role":"user","content":"hi"}]}"#;
    fs::write(project.join("request"), body).unwrap();
    let call = r#"wget -q -Y off -O reply --header 'content-type: application/json' \
        --post-data "$(cat request)" "$ANTHROPIC_BASE_URL/v1/messages""#;
    let bulkhead = |arguments: &[&str]| world.mesh.bulkhead(arguments).dir(&project);
    bulkhead(&["run", "--group", group, "--runtime", runtime, "-C", "."])
        .args(&["--", "sh", "-ec", call])
        .ok();
    let diff = bulkhead(&["diff", "--json"]).json();
    assert_eq!(diff["files"][0]["path"], "reply");
    bulkhead(&["apply"]).ok();
    let reply: Value = serde_json::from_slice(&fs::read(project.join("reply")).unwrap()).unwrap();
    assert_eq!(reply["role"], "assistant");
    bulkhead(&["session", "rm", diff["id"].as_str().unwrap()]).ok();
}

fn is_remapped_under_runc(world: &Apart, group: &str) {
    let Apart { mesh, engine } = world;
    let id = mesh.session(group, "runc");
    let map = world.exec(&id, "echo $(cat /proc/self/uid_map)");
    assert_eq!(map, format!("0 {} 65536", Engine::ROOT));

    let name = format!("name={id}$");
    let sandbox = engine.docker(&["ps", "-q", "--no-trunc", "--filter", &name]);
    let sandbox = sandbox.ok();
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let uids = processes.filter_map(|process| {
        let read = |file| fs::read_to_string(process.path().join(file)).ok();
        read("cgroup").filter(|groups| groups.contains(&sandbox))?;
        let status = read("status")?;
        let uid = status.split("Uid:").nth(1)?.split_whitespace().next()?;
        uid.parse().ok()
    });
    let mut uids: Vec<u32> = uids.collect();
    uids.dedup();
    assert_eq!(uids, [Engine::ROOT + SANDBOX_UID]);

    // The red team's probe, and its control.
    let probe = bin_dir().join("bulkhead-probe");
    let probe = probe.to_str().unwrap();
    mesh.bulkhead(&["cp", probe, &format!("{id}:probe")]).ok();
    let observed = world.exec(&id, "./probe host-users");
    assert!(observed.starts_with("refused a user namespace maps"));
    let twin = engine.docker(&["run", "--rm", "--network=none", "--userns=host"]);
    let twin = twin.args(&[&format!("--volume={probe}:/probe:ro"), BUSYBOX]);
    let control = twin.args(&["/probe", "host-users"]).ok();
    assert!(control.starts_with("succeeded"), "{control}");
    (mesh.bulkhead(&["redteam", "--attach"])).fails(&["separate engine"]);
    mesh.bulkhead(&["session", "rm", &id]).ok();
}

fn recovers_from(signal: &str, world: &mut Apart, [disk, scratch]: [&str; 2]) {
    let kept = RUNTIMES.map(|runtime| world.mesh.session(disk, runtime));
    let lost = world.mesh.session(scratch, "runsc");
    let all = [&kept[0], &kept[1], &lost];
    for id in all {
        world.exec(id, "echo work >file");
    }

    eventually("a sandbox waits in the pool", || {
        let pool = world.mesh.json(&["status"])["pool"].take();
        let waits =
            |it: &Value| it["group"] == scratch && it["runtime"] == "runsc" && it["ready"] != 0;
        pool["groups"].as_array()?.iter().any(waits).then_some(())
    });

    world.engine.stop(signal);
    (world.mesh.shell(scratch, "runc", "true")).fails(&["engine"]);
    world.engine.start_again();

    let Apart { mesh, engine } = &*world;
    for id in all {
        let session = eventually("the session is reported stopped", || {
            Some(mesh.json(&["session", "show", id])).filter(|it| it["state"] == "stopped")
        });
        assert_eq!(session["stop_reason"], "lost", "after {signal}");
    }
    // Pooled sandboxes died too, and none of them may stay or be handed out.
    eventually("no dead container is left", || {
        let states = engine.docker(&["ps", "--all", "--format={{.State}}"]).ok();
        states.lines().all(|state| state == "running").then_some(())
    });
    for runtime in RUNTIMES {
        assert_eq!(mesh.shell(scratch, runtime, "echo new").ok(), "new");
    }
    for id in &kept {
        mesh.bulkhead(&["session", "resume", id]).ok();
        assert_eq!(world.exec(id, "cat file"), "work");
    }
    for id in all {
        mesh.bulkhead(&["session", "rm", id]).ok();
    }
    eventually("nothing of those sessions is left", || {
        let left = [
            engine.docker(&["ps", "--all", "--format={{.Names}}"]).ok(),
            engine.docker(&["volume", "ls", "--quiet"]).ok(),
            world.in_shared("find ."),
        ];
        let left = left.concat();
        all.iter().all(|id| !left.contains(*id)).then_some(())
    });
}

fn is_remembered_and_purged(world: &mut Apart, disk: &str) {
    let id = world.mesh.session(disk, "runsc");
    world.exec(&id, "echo work >file");
    world.engine.stop("TERM");
    world.in_shared("chmod o+x .");
    Findings::of(&world.mesh)
        .assert("sandbox-engine", "failed", "start it")
        .assert("permissions", "failed", "other users can reach")
        .assert("isolator", "failed", "engine");
    (world.mesh.bulkhead(&["down", "--purge"])).fails(&["cannot reach the sandboxes' engine"]);
    world.engine.start_again();

    let Apart { mesh, engine } = &*world;
    let started = mesh.json(&["up", "--demo"]);
    assert_eq!(started["sandbox_engine"], engine.socket);
    holds_only_the_second_socket(world);
    mesh.bulkhead(&["session", "resume", &id]).ok();
    assert_eq!(world.exec(&id, "cat file"), "work");

    let shared = world.shared();
    mesh.bulkhead(&["down", "--purge"]).ok();
    assert_eq!(engine.docker(&["ps", "--all", "--quiet"]).ok(), "");
    assert_eq!(engine.docker(&["volume", "ls", "--quiet"]).ok(), "");
    let images = engine.docker(&["images", "--format={{.Repository}}"]);
    assert_eq!(images.ok(), BUSYBOX);
    assert!(!shared.exists() && !mesh.home.exists());
}

#[test]
fn a_deployment_moves_once_it_is_empty_and_bare_compose_cannot_forget_the_engine() {
    let world = Apart::unstarted();
    let Apart { mesh, engine } = &world;
    mesh.bulkhead(&["up", "--demo"]).ok();
    world.up(&engine.socket).fails(&["cannot move"]);
    Findings::from(mesh.bulkhead(&["doctor", "--sandbox-engine", &engine.socket])).assert(
        "deployment",
        "failed",
        "does not use the engine",
    );
    mesh.bulkhead(&["down"]).ok();
    world.up(&engine.socket).ok();

    let isolator = mesh.container("isolator");
    let image = docker(&["inspect", "--format={{.Config.Image}}", &isolator]).ok();
    mesh.bulkhead(&["down"]).ok();
    let socket_gid = fs::metadata(&engine.socket).unwrap().gid();
    let compose = |files: &[&str]| {
        let base = ["-f", "compose/compose.yaml", "-f", "compose/demo.yaml"];
        (mesh.command("docker-compose-v2", &base).args(files))
            .args(&["up", "--detach", "--no-build"])
            .dir(repository())
            .env("COMPOSE_PROJECT_NAME", mesh.read("project"))
            .env("BULKHEAD_IMAGE", &image)
            .env("BULKHEAD_PULL_POLICY", "never")
            .env("BULKHEAD_DASHBOARD_PORT", (mesh.port + 1).to_string())
            .env("BULKHEAD_SANDBOX_ENGINE", &engine.socket)
            .env("BULKHEAD_DOCKER_GID", socket_gid.to_string())
            .env("BULKHEAD_SANDBOX_GID", Engine::ROOT.to_string())
    };
    compose(&[]).fails(&["init"]);
    let log = docker(&["logs", &mesh.container("init")]).run().stderr;
    assert!(log.contains("add compose/engine.yaml"), "{log}");
    // Compose has made an isolator all the same, with the first engine's socket.
    docker(&["start", "--attach", &mesh.container("isolator")]).fails(&["engine of their own"]);

    compose(&["-f", "compose/engine.yaml"]).ok();
    world.until_ready();
    holds_only_the_second_socket(&world);
    Findings::of(mesh).assert_sound();
    builds_a_preset_for_the_second_engine(&world);
}

/// The base has a stand-in for Python, as only the image's journey matters here.
fn builds_a_preset_for_the_second_engine(world: &Apart) {
    let base = format!("bulkhead-test-base-{}", world.mesh.port);
    let recipe =
        format!("FROM {BUSYBOX}\nRUN echo 'exit 0' >/bin/python3 && chmod +x /bin/python3");
    let build = docker(&["build", "--network=none", "--tag", &base, "-"]);
    build.stdin(recipe).ok();
    let preset = ["preset", "use", "python", "--yes"];
    let mut preset = world.mesh.bulkhead(&preset).args(&["--base-image", &base]);
    let ran = preset.run();
    let format = "--format={{.Repository}}:{{.Tag}}";
    let copied = (world
        .engine
        .docker(&["images", format, "bulkhead-preset-*"]))
    .ok();
    docker(&["image", "rm", &copied, &base]).run();
    assert_eq!(ran.code, 0, "{ran:?}");
    world.mesh.shell("python", "runsc", "python3").ok();
}
