use bulkhead_proto::gateway::v1::process_input::Event;
use bulkhead_proto::gateway::v1::{Command, TerminalSize};

use crate::call::{Call, command, noise, shell};
use crate::harness::Sandbox;

in_a_sandbox!(a_terminal_behaves_as_one("disk"):
    the_size_is_right_from_the_start_and_follows_resizes,
    each_key_sends_its_signal_once,
    keys_reach_the_foreground_job_of_a_shell,
    a_command_with_no_shell_is_not_left_suspended,
    raw_mode_carries_every_byte,
    all_output_precedes_the_exit,
    closing_stdin_types_ctrl_d,
    nothing_outlives_the_call,
);

async fn on_terminal(sandbox: &Sandbox, command: Command) -> Call {
    let terminal = Some(TerminalSize {
        rows: 37,
        columns: 113,
    });
    let call = sandbox
        .spawn(Command {
            terminal,
            ..command
        })
        .await;
    assert!(call.terminal);
    call
}

async fn the_size_is_right_from_the_start_and_follows_resizes(sandbox: &mut Sandbox) {
    let script = "trap 'stty size; exit' WINCH; stty size; while :; do sleep 0.02; done";
    let mut call = on_terminal(sandbox, shell(script)).await;
    assert_eq!(call.expect("\n").await, "37 113\r\n");
    call.send(Event::Resize(TerminalSize {
        rows: 50,
        columns: 132,
    }));
    assert_eq!(call.finish().await.text(), "50 132\r\n");
}

async fn each_key_sends_its_signal_once(sandbox: &mut Sandbox) {
    let script = r#"for s in INT QUIT TSTP; do trap "echo got-$s" $s; done; echo ready
        until [ "$line" = end ]; do read line; done"#;
    let mut call = on_terminal(sandbox, shell(script)).await;
    let mut seen = call.expect("ready").await;
    for (key, name) in [
        ("\x03", "got-INT"),
        ("\x1c", "got-QUIT"),
        ("\x1a", "got-TSTP"),
    ] {
        // The line wakes a shell that had not yet begun to read.
        call.write(format!("{key}\n"));
        seen += &call.expect(name).await;
    }
    call.write("end\n");
    seen += &call.finish().await.text();
    assert_eq!(seen.matches("got-").count(), 3, "{seen:?}");
}

async fn keys_reach_the_foreground_job_of_a_shell(sandbox: &mut Sandbox) {
    let mut interactive = command(&["sh", "-i"]);
    interactive.env.insert("PS1".into(), "prompt>".into());
    let mut call = on_terminal(sandbox, interactive).await;
    for (key, status) in [("\x03", "status=130"), ("\x1a", "status=148")] {
        call.expect("prompt>").await;
        call.write("sh -c 'echo job=$((1+1)); exec sleep 1000'\n");
        call.expect("job=2").await;
        call.write(key);
        call.expect("prompt>").await;
        call.write("echo status=$?\n");
        call.expect(status).await;
    }
    call.expect("prompt>").await;
    call.write("kill -KILL %1; exec sh -c 'exit 7'\n");
    assert_eq!(call.finish().await.exit.code, 7);
}

async fn a_command_with_no_shell_is_not_left_suspended(sandbox: &mut Sandbox) {
    let mut call = on_terminal(sandbox, shell("echo ready; read line; echo got-$line")).await;
    call.expect("ready").await;
    call.write("\x1aon\n");
    assert!(call.finish().await.text().contains("got-on"));
}

async fn raw_mode_carries_every_byte(sandbox: &mut Sandbox) {
    let bytes = noise(100_000);
    let mut call = on_terminal(
        sandbox,
        shell("stty raw -echo; printf ready; head -c 100000"),
    )
    .await;
    call.expect("ready").await;
    call.write(&bytes);
    assert!(call.finish().await.stdout == bytes);
}

async fn all_output_precedes_the_exit(sandbox: &mut Sandbox) {
    let call = on_terminal(sandbox, shell("trap '' HUP; sleep 1000 & seq 20000 >&2")).await;
    let expected: String = (1..=20000).map(|n| format!("{n}\r\n")).collect();
    let text = call.finish().await.text();
    assert!(
        text == expected,
        "{} of {} bytes",
        text.len(),
        expected.len()
    );
    sandbox.sh("killall sleep").await;

    let finished = on_terminal(sandbox, command(&["absent"]))
        .await
        .finish()
        .await;
    assert_eq!(finished.exit.code, 127);
    assert!(finished.text().contains("not found"));
}

async fn closing_stdin_types_ctrl_d(sandbox: &mut Sandbox) {
    let mut call = on_terminal(sandbox, shell("stty raw; printf ready; head -c 1 > typed")).await;
    call.expect("ready").await;
    call.send(Event::CloseStdin(true));
    call.finish().await;
    assert_eq!(sandbox.sh("cat typed").await, "\x04");

    // In line mode, gVisor's terminal may never report an end.
    if sandbox.runtime == "runsc" {
        return;
    }
    for text in ["a line\n", "no newline"] {
        let call = on_terminal(sandbox, shell("cat > typed")).await;
        call.write(text);
        call.send(Event::CloseStdin(true));
        assert_eq!(call.finish().await.exit.code, 0);
        assert_eq!(sandbox.sh("cat typed").await, text);
    }
}

async fn nothing_outlives_the_call(sandbox: &mut Sandbox) {
    let mut call = on_terminal(sandbox, command(&["sh", "-i"])).await;
    call.write("sh -c 'echo job=$((1+1)); exec sleep 1000'\n");
    call.expect("job=2").await;
    drop(call);
    sandbox
        .wait_until(r#"set -- /proc/[0-9]*; [ $# = 2 ]"#)
        .await;
}
