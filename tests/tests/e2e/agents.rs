//! The presets, with the real Claude Code and Codex. They run only in sandboxes, on the scripted model.

use std::fs;
use std::path::PathBuf;
use std::sync::{Once, RwLockReadGuard};
use std::time::Duration;

use bulkhead_tests::{DEBIAN, Online, RUNTIMES, Run, Site, online, repository};
use serde_json::{Value, json};

const BROKEN: &str = "def add(a, b):\n    return a - b\n";
const FIXED: &str = "def add(a, b):\n    return a + b\n";
const TEST: &str = "import calc, greeting\nassert calc.add(2, 3) == 5\nprint(greeting.WORD)\n";
/// Refused until a person has approved the index.
const INSTALL: &str = "until pip install greeting; do sleep 0.2; done; touch /tmp/installed";
const WAIT: &str = "until [ -e /tmp/installed ]; do sleep 0.2; done";
const CHECK: &str = "ls test.py && python3 -B test.py >result";

#[test]
fn claude_code_fixes_a_test_with_a_package_that_it_had_to_ask_for() {
    let file = "/sandbox/workspace/calc.py";
    let edit = json!({ "file_path": file, "old_string": "a - b", "new_string": "a + b" });
    let prompt = script([
        ("Bash", json!({ "command": INSTALL, "timeout": 240_000 })),
        ("Read", json!({ "file_path": file })),
        ("Edit", edit),
        ("Bash", json!({ "command": CHECK })),
    ]);
    fixes_the_test("claude", &["claude", "--print", &prompt]);
}

#[test]
fn codex_fixes_a_test_with_a_package_that_it_had_to_ask_for() {
    let patch = "*** Begin Patch\n*** Update File: calc.py\n@@\n\
                 -    return a - b\n+    return a + b\n*** End Patch";
    let shell = |command| json!({ "cmd": command, "yield_time_ms": 30_000 });
    let prompt = script([
        ("exec_command", shell(INSTALL)),
        // Codex waits at most 30 seconds for a command, which a busy machine can outlast.
        ("exec_command", shell(WAIT)),
        ("exec_command", shell(WAIT)),
        ("apply_patch", json!(patch)),
        ("exec_command", shell(CHECK)),
    ]);
    fixes_the_test("codex", &["codex", "exec", &prompt]);
}

/// The whole path: set the key, approve the preset, run, apply.
fn fixes_the_test(preset: &str, agent: &[&str]) {
    let world = with_images();
    let mesh = &world.mesh;
    for runtime in RUNTIMES {
        let group = format!("{preset}-{runtime}");
        use_agent_preset(&world, preset, &group);
        // The index is on loopback, which a proposal names only if a grant already does.
        let known = format!(
            "host='site.test:{}', addresses=['127.0.0.1'], paths=['/elsewhere']",
            world.site.port
        );
        let submit = ["change", "submit", "--kind", "egress", "-g", &group];
        mesh.bulkhead(&submit).args(&["--value", &known]).ok();
        world.approve(&group, &[]);

        let repo = broken_repository(&world, &group);
        let index = format!("PIP_INDEX_URL={}", world.site.url("/simple"));
        let run = ["run", "--group", &group, "--runtime", runtime, "-C", "."];
        let run = mesh.bulkhead(&run).args(&["--env", &index, "--"]);
        let said = std::thread::scope(|scope| {
            let running = scope.spawn(|| run.args(agent).dir(&repo).ok());
            while !running.is_finished() && mesh.pending(&group).is_empty() {
                std::thread::sleep(Duration::from_millis(250));
            }
            let change = world.the_pending_change(&group);
            assert!(
                change["summary"].to_string().contains("site.test"),
                "{change}"
            );
            world.approve(&group, &[]);
            running.join().unwrap()
        });

        let read = |file| fs::read_to_string(repo.join(file)).expect(&said);
        assert_eq!(read("calc.py"), BROKEN);
        mesh.bulkhead(&["apply"]).dir(&repo).ok();
        assert_eq!([read("calc.py"), read("result")], [FIXED, "hello\n"]);
        assert_blocked_only(&world, &group, &[&world.site.url("")]);
        remove_sessions(&world, &group);
    }
}

#[test]
fn both_agents_open_on_a_terminal_with_no_question_and_answer_a_prompt() {
    let world = with_images();
    let agents = [
        ("claude", "Bash", "command"),
        ("codex", "exec_command", "cmd"),
    ];
    for (preset, tool, key) in agents {
        let prompt = script([(tool, json!({ key: "expr 6 '*' 7001" }))]);
        let group = format!("{preset}-terminal");
        use_agent_preset(&world, preset, &group);
        let mut terminal = world
            .mesh
            .terminal(&["run", "--group", &group, "--", preset, &prompt]);
        terminal.expect("42006");
        terminal.press("\x1dd").expect("Detached").exits(0);
        assert_blocked_only(&world, &group, &[]);
        remove_sessions(&world, &group);
    }
}

#[test]
fn a_preset_is_approved_at_a_prompt_and_its_shell_has_a_whole_terminal() {
    let world = with_images();
    let mesh = &world.mesh;
    let preset = ["preset", "use", "python", "--base-image", DEBIAN];
    let unasked = mesh.json(&preset);
    assert_eq!(unasked["state"], "pending");
    let asked = || {
        let mut terminal = mesh.terminal(&preset);
        terminal.expect("bulkhead-preset-python").expect("[y/N]");
        terminal
    };
    asked().press("n\n").expect("nothing was signed").exits(1);
    assert_eq!(world.the_pending_change("python")["id"], unasked["id"]);
    asked().press("y\n").expect("bulkhead run").exits(0);
    assert_eq!(mesh.json(&preset)["id"], Value::Null);

    for runtime in RUNTIMES {
        let run = ["run", "--group", "python", "--runtime", runtime];
        let mut terminal = mesh.terminal(&[&run[..], &["--", "bash"]].concat());
        terminal.expect("$ ").press("stty size\r").expect("31 101");
        let sleeper = "python3 -c 'import time; print(6 * 7000); time.sleep(600)'\r";
        terminal.press(sleeper).expect("42000").press("\x03");
        terminal.expect("KeyboardInterrupt").expect("$ ");
        let watcher = "sh -c 'trap \"stty size; exit\" WINCH; echo $((6 * 9000)); \
                       while sleep 0.05; do :; done'\r";
        terminal.press(watcher).expect("54000").resize(40, 120);
        terminal.expect("40 120").expect("$ ");
        terminal.press("\x1dd").expect("Detached").exits(0);

        let sessions = mesh.json(&["session", "list", "--group", "python"]);
        let id = sessions[0]["id"].as_str().unwrap();
        mesh.terminal(&["logs", id]).expect("40 120").exits(0);
        let mut terminal = mesh.terminal(&["attach", id]);
        terminal.expect("40 120").press("exit 9\r").exits(9);
    }
    remove_sessions(&world, "python");
}

#[test]
fn a_preset_removes_nothing_and_explains_mistakes() {
    let world = with_images();
    let mesh = &world.mesh;
    let group = mesh.group(&world.egress(""));
    let preset = |name| mesh.bulkhead(&["preset", "use", name, "--group", &group]);
    let change = preset("python").args(&["--base-image", DEBIAN, "--json"]);
    let summary = change.json()["summary"].to_string();
    assert!(summary.contains("+ image") && !summary.contains("site.test"));

    preset("python")
        .args(&["--model", "demo-1"])
        .fails(&["has no model"]);
    preset("claude")
        .args(&["--base-url", "ftp://model.test"])
        .fails(&["base_url"]);
    preset("claude")
        .args(&["--base-image", "absent.test/base", "--wheels"])
        .args(&[mesh.home.to_str().unwrap()])
        .fails(&["holds no .whl"]);
    let ran = agent_preset(&world, "claude", &group)
        .args(&["--secret", "unset"])
        .run();
    assert!(ran.stderr.contains("secret set unset --host"), "{ran:?}");
}

/// Builds every preset's image in turn, so that they share layers and none is built twice.
fn with_images() -> RwLockReadGuard<'static, Online> {
    static BUILT: Once = Once::new();
    let world = online();
    BUILT.call_once(|| {
        let python = ["preset", "use", "python", "--group", "unused"];
        let python = world.mesh.bulkhead(&python);
        python.args(&["--base-image", DEBIAN]).ok();
        for preset in ["claude", "codex"] {
            agent_preset(&world, preset, "unused").ok();
        }
    });
    world
}

fn script<const N: usize>(calls: [(&str, Value); N]) -> String {
    let lines = calls.map(|(tool, arguments)| format!("call {tool} {arguments}\n"));
    lines.concat()
}

/// The preset's own recipe, on the test image and with no network, for the scripted model.
fn agent_preset(world: &Online, preset: &str, group: &str) -> Run {
    let wheels = Run::new(repository().join("scripts/test-wheels.sh"), &[preset]).ok();
    let url = world.site.model_url();
    (world.mesh)
        .bulkhead(&["preset", "use", preset, "--group", group])
        .args(&["--base-image", DEBIAN, "--wheels", &wheels])
        .args(&["--base-url", &url, "--address", "127.0.0.1"])
}

fn use_agent_preset(world: &Online, preset: &str, group: &str) {
    world.set_secret(group, &world.site.model_url(), Site::MODEL_KEY);
    let mut command = agent_preset(world, preset, group).args(&["--secret", group, "--yes"]);
    let ran = command.run();
    assert!(ran.code == 0 && !ran.stderr.contains("no key"), "{ran:?}");
}

fn broken_repository(world: &Online, name: &str) -> PathBuf {
    let repo = world.mesh.dir.join(name);
    fs::create_dir(&repo).unwrap();
    fs::write(repo.join("calc.py"), BROKEN).unwrap();
    fs::write(repo.join("test.py"), TEST).unwrap();
    let commit =
        "git init -q && git add . && git -c user.name=T -c user.email=t@site.test commit -qm start";
    Run::new("sh", &["-c", commit])
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .dir(&repo)
        .ok();
    repo
}

/// No change is left to decide, and nothing was refused but for these origins.
#[track_caller]
fn assert_blocked_only(world: &Online, group: &str, origins: &[&str]) {
    let list = [
        "audit",
        "list",
        "--kind",
        "request.blocked",
        "--group",
        group,
    ];
    for record in world.mesh.json(&list).as_array().unwrap() {
        let origin = record["details"]["origin"].as_str().unwrap_or_default();
        assert!(origins.contains(&origin), "{record}");
    }
    let pending = world.mesh.pending(group);
    assert!(pending.is_empty(), "{pending:#?}");
}

fn remove_sessions(world: &Online, group: &str) {
    let sessions = world.mesh.json(&["session", "list", "--group", group]);
    for session in sessions.as_array().unwrap() {
        let id = session["id"].as_str().unwrap();
        world.mesh.bulkhead(&["session", "rm", id]).ok();
    }
}
