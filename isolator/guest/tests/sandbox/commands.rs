use bulkhead_proto::gateway::v1::process_input::Event;
use bulkhead_proto::gateway::v1::{Command, ExitStatus};
use bulkhead_proto::guest::v1::ConfigureRequest;
use bulkhead_proto::guest::v1::run_request::Frame;
use bulkhead_proto::sandbox::{SESSION_KEY, WORKSPACE};
use tonic::Code;

use crate::call::{command, noise, shell};
use crate::harness::{CA, KEY, Sandbox, configuration};

in_a_sandbox!(piped_commands_behave_as_in_a_shell("disk"):
    the_environment_is_layered,
    the_key_and_the_ca_are_published_for_one_session,
    streams_are_byte_exact,
    the_exit_status_is_the_true_one,
    a_program_is_found_on_its_own_path,
    a_bad_command_is_refused,
    unread_stdin_holds_up_no_signal_and_no_other_call,
    a_background_child_neither_hangs_the_call_nor_dies,
    a_command_dies_with_its_call,
    orphans_are_reaped_and_no_status_is_lost,
);

async fn the_environment_is_layered(sandbox: &mut Sandbox) {
    let mut env = command(&["env"]);
    env.env.insert("USER".into(), "chosen".into());
    let listed = sandbox.run(env).await.text();
    for line in [
        "FROM_IMAGE=yes",
        "USER=chosen",
        "HOME=/sandbox/home",
        "LANG=C.UTF-8",
        "BULKHEAD_SESSION=s-test",
        "HTTPS_PROXY=http://127.0.0.1:17878",
        "ANTHROPIC_BASE_URL=http://127.0.0.1:17878/anthropic",
        "OPENAI_BASE_URL=http://127.0.0.1:17878/openai/v1",
        "OPENAI_API_KEY=bulkhead-dummy-key",
    ] {
        assert!(
            listed.lines().any(|listed| listed == line),
            "no {line} in {listed}"
        );
    }
    assert_eq!(
        sandbox.sh("touch ~/a $TMPDIR/a; pwd").await.trim(),
        WORKSPACE
    );
    // `ls` itself holds the fourth.
    assert_eq!(sandbox.sh("ls /proc/self/fd").await, "0\n1\n2\n3\n");
}

async fn the_key_and_the_ca_are_published_for_one_session(sandbox: &mut Sandbox) {
    let other = ConfigureRequest {
        session_key: vec![8; 32],
        ..configuration()
    };
    let refusal = sandbox.client.configure(other).await.unwrap_err();
    assert_eq!(refusal.code(), Code::FailedPrecondition);

    let script = format!("stat -c %a {SESSION_KEY}; cat $SSL_CERT_FILE {SESSION_KEY}");
    assert_eq!(
        sandbox.sh(&script).await,
        format!("400\n{CA}{}", hex::encode(KEY))
    );
}

async fn streams_are_byte_exact(sandbox: &mut Sandbox) {
    let bytes = noise(16 << 20);
    let call = sandbox.spawn(shell("cat; echo done >&2")).await;
    assert!(!call.terminal);
    call.write(&bytes);
    call.send(Event::CloseStdin(true));
    let finished = call.finish().await;
    assert!(
        finished.stdout == bytes,
        "{} bytes came back",
        finished.stdout.len()
    );
    assert_eq!(finished.stderr, "done\n");
}

async fn the_exit_status_is_the_true_one(sandbox: &mut Sandbox) {
    let elsewhere = Command {
        working_directory: "absent".into(),
        ..shell("true")
    };
    for (command, code, signal, complaint) in [
        (shell("exit 42"), 42, 0, ""),
        (shell("kill -KILL $$"), 137, 9, ""),
        (shell("kill -PIPE $$"), 141, 13, ""),
        (
            command(&["absent\x1b"]),
            127,
            0,
            r#""absent\u{1b}": not found"#,
        ),
        (command(&["/sandbox/home/a"]), 126, 0, "Permission denied"),
        (command(&["true", "a\0b"]), 126, 0, "nul byte"),
        (elsewhere, 126, 0, "cannot enter"),
    ] {
        let finished = sandbox.run(command).await;
        let exit = ExitStatus {
            code,
            signal,
            out_of_memory: false,
        };
        assert_eq!(finished.exit, exit, "{finished:?}");
        assert!(finished.stderr.contains(complaint), "{finished:?}");
    }
}

async fn a_program_is_found_on_its_own_path(sandbox: &mut Sandbox) {
    let scripts = "mkdir off on; echo 'echo $0 $#' | tee off/tool >on/tool; chmod +x on/tool";
    sandbox.sh(scripts).await;
    for (path, code, said) in [
        ("/absent:/sandbox/home/a:off:on", 0, "./on/tool 20000\n"),
        ("off:/absent", 126, ""),
        ("/bin", 127, ""),
    ] {
        let mut tool = command(&["tool"; 20_001]);
        tool.env.insert("PATH".into(), path.into());
        let finished = sandbox.run(tool).await;
        assert_eq!(
            (finished.exit.code, &*finished.text()),
            (code, said),
            "{path}"
        );
    }
}

async fn a_bad_command_is_refused(sandbox: &mut Sandbox) {
    let mut bad_name = shell("true");
    bad_name.env.insert("A=B".into(), "C".into());
    for frame in [
        Frame::Start(command(&[])),
        Frame::Start(bad_name),
        Frame::Input(Default::default()),
    ] {
        assert_eq!(
            sandbox.open(frame).await.err().unwrap().code(),
            Code::InvalidArgument
        );
    }
}

async fn unread_stdin_holds_up_no_signal_and_no_other_call(sandbox: &mut Sandbox) {
    let flooded = sandbox
        .spawn(shell("until [ -e go ]; do sleep 0.02; done; wc -c"))
        .await;
    flooded.write(vec![0; 12 << 20]);
    flooded.send(Event::CloseStdin(true));

    let deaf = sandbox.spawn(command(&["sleep", "1000"])).await;
    deaf.write(vec![0; 3 << 20]);
    deaf.send(Event::Signal(u32::MAX));
    deaf.send(Event::Signal(15));
    assert_eq!(deaf.finish().await.exit.signal, 15);

    sandbox.sh("touch go").await;
    assert_eq!(flooded.finish().await.text().trim(), (12 << 20).to_string());
}

async fn a_background_child_neither_hangs_the_call_nor_dies(sandbox: &mut Sandbox) {
    let script = "(until [ -e speak ]; do sleep 0.02; done; echo late; touch spoke) & seq 30000";
    assert_eq!(sandbox.sh(script).await.lines().count(), 30000);
    sandbox.sh("touch speak").await;
    sandbox.wait_until("[ -e spoke ]").await;

    sandbox.sh("yes & echo $! > noisy").await;
    sandbox.sh("kill $(cat noisy)").await;
}

async fn a_command_dies_with_its_call(sandbox: &mut Sandbox) {
    for cut_the_connection in [false, true] {
        let mut call = sandbox.spawn(shell("sleep 1000 & echo $!; wait")).await;
        let pid = call.expect("\n").await;
        call.write(vec![0; 3 << 20]);
        if cut_the_connection {
            sandbox.reconnect().await;
        } else {
            drop(call);
        }
        sandbox
            .wait_until(&format!("[ ! -e /proc/{} ]", pid.trim()))
            .await;
    }
}

async fn orphans_are_reaped_and_no_status_is_lost(sandbox: &mut Sandbox) {
    let runs = (0..20).map(|code| sandbox.run(shell(&format!("(true & echo $!); exit {code}"))));
    for (code, finished) in (0..).zip(futures::future::join_all(runs).await) {
        assert_eq!(finished.exit.code, code);
        sandbox
            .wait_until(&format!("! kill -0 {}", finished.text().trim()))
            .await;
    }
}
