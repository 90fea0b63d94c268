//! `run`, `exec` and `session`.

use std::io::{BufRead, BufReader, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bulkhead_tests::{BUSYBOX, RUNTIMES, Run, demo, docker, eventually, hardened};

fn busybox() -> String {
    demo().group(&format!("image = \"{BUSYBOX}\""))
}

fn containers_of(session: &str) -> String {
    docker(&[
        "ps",
        "--all",
        "--quiet",
        "--filter",
        &format!("label=dev.bulkhead.session={session}"),
    ])
    .ok()
}

#[test]
fn run_keeps_the_streams_apart_and_gives_the_true_status() {
    let group = busybox();
    for runtime in RUNTIMES {
        let ran = demo()
            .shell(&group, runtime, "cat; echo oops >&2; exit 42")
            .stdin("hello")
            .run();
        assert_eq!(
            (ran.code, &*ran.text(), &*ran.stderr),
            (42, "hello", "oops\n"),
            "{runtime}"
        );
        assert_eq!(
            demo().shell(&group, runtime, "kill -TERM $$").run().code,
            128 + 15
        );

        let missing = demo()
            .bulkhead(&[
                "run",
                "--group",
                &group,
                "--runtime",
                runtime,
                "--",
                "no-such-program",
            ])
            .run();
        assert_eq!(missing.code, 127);
        assert!(missing.stderr.contains("no-such-program"), "{missing:?}");
    }
}

#[test]
fn piped_bytes_come_back_exactly() {
    let group = busybox();
    let input: Vec<u8> = (0..8_000_000_u32)
        .map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect();
    for runtime in RUNTIMES {
        let ran = demo()
            .shell(&group, runtime, "cat")
            .stdin(input.clone())
            .run();
        assert!(
            ran.code == 0 && ran.stdout == input,
            "{runtime}: {} bytes, {}",
            ran.stdout.len(),
            ran.stderr
        );
    }
}

#[test]
fn output_arrives_while_the_command_still_runs() {
    let mut child = demo()
        .shell(
            &busybox(),
            "runsc",
            "read line; echo got $line; read line; exit $line",
        )
        .spawn();
    let (mut stdin, mut stdout) = (
        child.stdin.take().unwrap(),
        BufReader::new(child.stdout.take().unwrap()).lines(),
    );
    writeln!(stdin, "one").unwrap();
    assert_eq!(stdout.next().unwrap().unwrap(), "got one");
    writeln!(stdin, "7").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

#[test]
fn a_session_is_listed_used_stopped_and_removed() {
    let (mesh, group) = (demo(), busybox());
    for runtime in RUNTIMES {
        let id = mesh.session(&group, runtime);
        let shown = mesh.json(&["session", "show", &id[..8]]);
        assert_eq!(
            [&shown["id"], &shown["state"], &shown["runtime"]],
            [&*id, "running", runtime]
        );
        assert!(mesh.bulkhead(&["session", "list"]).ok().contains(&id));

        let exec = |script| mesh.bulkhead(&["exec", &id, "--", "sh", "-c", script]);
        exec("cat >note").stdin("kept").ok();
        assert_eq!(exec("cat note").ok(), "kept");
        assert_eq!(exec("exit 3").run().code, 3);
        assert_eq!(
            exec("id -u; whoami >/dev/null; pwd").ok(),
            "65532\n/sandbox/workspace"
        );

        mesh.bulkhead(&["session", "stop", &id]).ok();
        assert_eq!(mesh.json(&["session", "show", &id])["state"], "stopped");
        assert_eq!(
            docker(&[
                "ps",
                "--quiet",
                "--filter",
                &format!("label=dev.bulkhead.session={id}")
            ])
            .ok(),
            ""
        );
        exec("true").fails(&["stopped"]);

        mesh.bulkhead(&["session", "rm", &id]).ok();
        mesh.bulkhead(&["session", "show", &id])
            .fails(&["session list"]);
        assert_eq!(containers_of(&id), "");
    }
}

#[test]
fn a_command_dies_with_its_client_however_much_stdin_is_unread() {
    let id = demo().session(&busybox(), "runsc");
    // The shell prints its process id, which the client then takes over.
    let client = r#"echo $$; exec bulkhead exec "$0" -- sh -c 'echo $$; exec sleep 600'"#;
    let mut client = demo().command("sh", &["-c", client, &id]).spawn();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
    let [client_pid, pid] = [(); 2].map(|()| lines.next().unwrap().unwrap());

    let (mut stdin, (wrote, writes)) = (client.stdin.take().unwrap(), mpsc::channel());
    thread::spawn(
        move || while stdin.write_all(&[0; 1 << 16]).is_ok() && wrote.send(()).is_ok() {},
    );
    // Past the 4 MiB that the guest reads ahead, and on until every buffer is full.
    writes.iter().nth(64).unwrap();
    while writes.recv_timeout(Duration::from_millis(500)).is_ok() {}
    Run::new("sh", &["-c", "kill -KILL $0", &client_pid]).ok();
    client.wait().unwrap();
    eventually("the command is gone", || {
        let probe = ["exec", &id, "--", "test", "-e", &format!("/proc/{pid}")];
        (demo().bulkhead(&probe).run().code == 1).then_some(())
    });
    demo().bulkhead(&["session", "rm", &id]).ok();
}

#[test]
fn a_finished_scratch_run_leaves_nothing() {
    let id = demo()
        .shell(&busybox(), "runsc", "echo $BULKHEAD_SESSION")
        .ok();
    assert!(!demo().bulkhead(&["session", "list"]).ok().contains(&id));
    eventually("its container is gone", || {
        containers_of(&id).is_empty().then_some(())
    });
}

#[test]
fn the_hardened_posture_runs_only_gvisor() {
    let group = hardened().group(&format!("image = \"{BUSYBOX}\""));
    assert!(
        hardened()
            .bulkhead(&["run", "--group", &group, "--", "dmesg"])
            .ok()
            .contains("gVisor")
    );
    hardened()
        .shell(&group, "runc", "true")
        .fails(&["hardened"]);
}
