//! What the user's shell sees: completions, colour, progress and usage errors.

use std::sync::{Mutex, mpsc};

use bulkhead_proto::gateway::v1 as pb;
use bulkhead_testkit::Terminal;

use crate::host::{BINARY, Host, Ran, SESSION};

#[test]
fn bash_completes_commands_flags_and_values() {
    let host = Host::new();
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(bulkhead "$@") COMP_CWORD=$#
        _bulkhead bulkhead "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [
        ("sess", "session"),
        ("change app", "approve"),
        ("change approve --on", "--once"),
        ("change submit --kind eg", "egress"),
        ("operator add bob --role v", "viewer"),
    ] {
        let mut bash = host.program("bash");
        let ran = bash
            .args(["-c", script, BINARY])
            .args(typed.split(' '))
            .output();
        assert_eq!(
            String::from_utf8(ran.unwrap().stdout).unwrap().trim(),
            offered
        );
    }
}

#[test]
fn colour_needs_a_terminal_and_no_color_turns_it_off() {
    let host = Host::new();
    let is_styled = |no_color: &str| {
        let mut command = host.program("setsid");
        command.args(["--ctty", BINARY, "preset", "list"]);
        command.env("TERM", "xterm").env("NO_COLOR", no_color);
        let mut terminal = Terminal::spawn(command, "");
        terminal.expect("python").exits(0);
        terminal.screen().contains('\x1b')
    };
    assert!(is_styled("") && !is_styled("1"));
    let piped = host.command("preset list").env("TERM", "xterm").spawn();
    assert!(!Ran::of(piped.unwrap()).succeeds().stdout.contains('\x1b'));
}

#[test]
fn slow_work_shows_progress_on_a_terminal() {
    let host = Host::new();
    let (finish, finished) = mpsc::channel::<()>();
    let finished = Mutex::new(finished);
    host.gateway
        .on("DeleteSecret", move |_: pb::DeleteSecretRequest| {
            let _ = finished.lock().unwrap().recv();
            Ok(())
        });
    let mut terminal = host.terminal("secret rm github");
    terminal.expect("Destroying");
    drop(finish);
    terminal.expect("Destroyed the secret").exits(0);
}

#[test]
fn bad_usage_has_its_own_status() {
    let host = Host::new();
    for (line, status, words) in [
        ("--json run -g dev true", 125, "add --detach"),
        ("exec --json ID true", 125, "leave out --json"),
        ("attach ID --json", 125, "leave out --json"),
        ("logs ID --follow --json", 2, "stream"),
        ("--json audit list --follow", 2, "--jsonl"),
        ("audit list --jsonl --json", 2, "--jsonl"),
        ("change watch --json", 2, "change pending"),
        ("audit list --since 1h --until 2h", 2, "swap"),
        ("cp here there", 2, "ID:PATH"),
    ] {
        let ran = host.run(&line.replace("ID", SESSION)).fails(status, words);
        assert_eq!(ran.stdout, "", "{line}");
    }
    for line in [
        "change history --last 0",
        "session show xyz",
        "session resume 3f -e A=b",
        "sesion list",
    ] {
        let ran = host.run(line);
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(2), ""), "{line}");
    }
}
