//! State outlives the build that wrote it, and is safe from an older one.

use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_tests::{BUSYBOX, Deployment, Run, bin_dir, docker, eventually, repository};
use serde_json::Value;

const SETTINGS: &str = "trust/deployment.toml";

#[test]
fn a_change_of_format_raises_the_state_version_and_leaves_a_fixture() {
    let formats = Run::new(fixtures().join("formats.sh"), &[]).ok();
    let recorded = fs::read_to_string(fixtures().join(format!("v{}-formats.txt", version())));
    assert_eq!(
        recorded.unwrap_or_default().trim(),
        formats,
        "a stored format has changed: raise Deployment::VERSION if that one has been released, \
         and run tests/state/make.sh"
    );
}

#[test]
fn the_state_of_every_version_opens_whole() {
    for saved in 1..=version() {
        let (mesh, facts) = load(&fixtures().join(format!("v{saved}-dummy-keys.tar.gz")));
        mesh.bulkhead(&["up", "--demo"]).ok();
        assert!(mesh.read(SETTINGS).contains(&version_line(version())));

        check_records(&mesh, &facts);
        check_grants(&mesh);
        check_sessions(&mesh, &facts);
        assert_eq!(mesh.json(&["audit", "verify"])["checked_by"], "cli");
    }
}

#[test]
fn a_newer_build_keeps_running_work_and_an_older_one_touches_nothing() {
    let mesh = Deployment::up(&["--demo"]);
    let group = mesh.group(&format!("image = '{BUSYBOX}'"));
    let session = mesh.session(&group, "runsc");
    let exec = |script| mesh.bulkhead(&["exec", &session, "--", "sh", "-ec", script]);
    // A scratch workspace lasts only as long as its sandbox.
    exec("echo work >file").ok();
    let gateway = mesh.container("gateway");

    // Another build: its image differs, and so does the guest that new sandboxes get.
    let newer = mesh.dir.join("newer");
    let rebuild = r#"mkdir "$1" && cp "$0"/bulkhead* "$1" && echo >>"$1/bulkhead-guest""#;
    Run::new("sh", &["-c", rebuild, text(&bin_dir()), text(&newer)]).ok();
    set_version(&mesh, version(), version() - 1);
    mesh.command(text(&newer.join("bulkhead")), &["up", "--demo"])
        .ok();
    assert_ne!(mesh.container("gateway"), gateway);
    assert!(mesh.read(SETTINGS).contains(&version_line(version())));
    eventually("the sandbox reconnects with its work", || {
        (exec("cat file").run().text() == "work\n").then_some(())
    });
    assert_eq!(mesh.shell(&group, "runsc", "echo new").ok(), "new");

    let settings = mesh.read(SETTINGS);
    let future = settings.replace(&version_line(version()), &version_line(version() + 1));
    fs::write(mesh.home.join(SETTINGS), future + "\nunheard_of = true\n").unwrap();
    let before = services_and_home(&mesh);
    let commands = [
        &["up", "--demo"][..],
        &["down"],
        &["down", "--purge"],
        &["backup", "unwritten.age"],
        &["restore", "unread.age", "--force"],
        &["master-key", "rotate"],
    ];
    let refusals = commands.map(|command| mesh.bulkhead(command).dir(&mesh.dir).run());
    // Bare Compose has only the init job to stop it.
    let init = docker(&["start", "--attach", &mesh.container("init")]).run();
    let after = services_and_home(&mesh);
    // Or nothing could remove this deployment.
    let _ = fs::write(mesh.home.join(SETTINGS), settings);

    for ran in refusals.iter().chain([&init]) {
        let is_refusal = ran.code == 1 && ran.stderr.contains("from a newer Bulkhead");
        assert!(is_refusal, "{ran:?}");
    }
    assert_eq!(after, before);
}

fn check_records(mesh: &Deployment, facts: &Value) {
    let usage = mesh.json(&["usage"]);
    for (field, saved) in facts["usage"][0].as_object().unwrap() {
        assert_eq!(&usage[0][field], saved, "{field}");
    }
    let records = mesh.json(&["audit", "list"]);
    for (index, saved) in facts["records"].as_array().unwrap().iter().enumerate() {
        assert_eq!(records[index]["hash"], saved["hash"], "{saved}");
    }
}

fn check_grants(mesh: &Deployment) {
    let grants = || mesh.bulkhead(&["grant", "list", "--group", "fixture"]).ok();
    let active = grants();
    assert!(active.contains("demo-model.test"), "{active}");
    assert!(!active.contains("revoked.test") && !active.contains("pending.test"));
    let all = mesh.bulkhead(&["grant", "list", "--all"]).ok();
    assert!(all.contains("revoked.test"), "{all}");

    let [pending] = &mesh.pending("fixture")[..] else {
        panic!("expected one pending change")
    };
    mesh.bulkhead(&["change", "approve", pending["id"].as_str().unwrap()])
        .ok();
    assert!(grants().contains("pending.test"));
}

fn check_sessions(mesh: &Deployment, facts: &Value) {
    let [chat, copy] = ["chat", "copy"].map(|name| facts[name].as_str().unwrap());
    let bearer = format!(
        "authorization: Bearer {}",
        mesh.read("operators/alice/token")
    );
    let transcript = Run::new("grpcurl", &["-plaintext", "-H", &bearer])
        .args(&["-d", &format!(r#"{{"session_id": "{chat}"}}"#)])
        .args(&[&format!("127.0.0.1:{}", mesh.port)])
        .args(&["bulkhead.gateway.v1.SessionService/ReadMessages"])
        .ok();
    assert!(transcript.contains("wrote 16 bytes"), "{transcript}");

    // The demo model answers only to the key that the fixture's secret holds.
    let read = r#"call read_file {"path":"work.txt"}"#;
    let reply = mesh.bulkhead(&["chat", "--session", chat, read]).ok();
    assert!(reply.contains("from the fixture"), "{reply}");

    let diff = mesh.bulkhead(&["diff", copy]).ok();
    assert!(diff.contains("-copied in\n+changed inside"), "{diff}");
}

/// Puts what `tests/state/make.sh` saved into a new home and new volumes.
fn load(fixture: &Path) -> (Deployment, Value) {
    let mesh = Deployment::unstarted();
    Run::new("tar", &["-xf", text(fixture)]).dir(&mesh.dir).ok();
    let project = format!("bulkhead-test-{}", mesh.port);
    fs::write(mesh.home.join("project"), &project).unwrap();

    for (key, contents) in archives(&mesh.dir.join("volumes")) {
        let labels = [
            format!("com.docker.compose.project={project}"),
            format!("com.docker.compose.volume={key}"),
        ];
        make_volume(&format!("{project}_{key}"), labels, contents);
    }
    let settings = mesh.read(SETTINGS);
    let id = settings.lines().find_map(|line| line.strip_prefix("id = "));
    for (name, contents) in archives(&mesh.dir.join("workspaces")) {
        let labels = [
            format!("dev.bulkhead.deployment={}", id.unwrap().trim_matches('"')),
            format!("dev.bulkhead.session={}", name.rsplit('-').next().unwrap()),
        ];
        make_volume(&name, labels, contents);
    }
    let facts = fs::read(mesh.dir.join("facts.json")).unwrap();
    (mesh, serde_json::from_slice(&facts).unwrap())
}

fn archives(dir: &Path) -> impl Iterator<Item = (String, Vec<u8>)> + use<> {
    fs::read_dir(dir).unwrap().map(|entry| {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().display().to_string();
        (name, fs::read(path).unwrap())
    })
}

fn make_volume(name: &str, [first, second]: [String; 2], contents: Vec<u8>) {
    docker(&["volume", "create", name])
        .args(&["--label", &first, "--label", &second])
        .ok();
    docker(&["run", "--rm", "--interactive", "--network", "none"])
        .args(&["--volume", &format!("{name}:/volume"), BUSYBOX])
        .args(&["tar", "-x", "--numeric-owner", "-C", "/volume"])
        .stdin(contents)
        .ok();
}

/// When each service started, and the name and time of each file in the home.
fn services_and_home(mesh: &Deployment) -> String {
    let script = r#"
        docker inspect --format '{{.Id}} {{.State.StartedAt}} {{.State.Running}}' "$@"
        find "$BULKHEAD_HOME" -printf '%p %T@\n' | sort"#;
    let ids = ["gateway", "isolator", "keyvault", "egress-proxy"].map(|it| mesh.container(it));
    let run = mesh.command("sh", &["-c", script, "sh"]);
    run.args(&ids.each_ref().map(String::as_str)).ok()
}

fn set_version(mesh: &Deployment, from: u32, to: u32) {
    let settings = mesh.read(SETTINGS);
    assert!(settings.contains(&version_line(from)));
    let settings = settings.replace(&version_line(from), &version_line(to));
    fs::write(mesh.home.join(SETTINGS), settings).unwrap();
}

fn version() -> u32 {
    bulkhead_grants::Deployment::VERSION
}

fn version_line(version: u32) -> String {
    format!("version = {version}\n")
}

fn fixtures() -> PathBuf {
    repository().join("tests/state")
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
