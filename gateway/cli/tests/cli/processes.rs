use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use bulkhead_proto::gateway::v1 as pb;
use futures::{Stream, StreamExt, stream};
use pb::process_input::Event as Input;
use pb::process_output::{Event as Output, Started};
use rustix::process::{Pid, Signal, kill_process};
use tonic::{Status, Streaming};

use crate::host::{Host, Ran, SESSION};

const RUN: &str = "run --group dev -- cat";

fn exit(code: i32) -> Output {
    Output::Exit(pb::ExitStatus {
        code,
        ..Default::default()
    })
}

fn stdout(text: impl Into<Vec<u8>>) -> Output {
    Output::Stdout(text.into().into())
}

fn reply(event: Output) -> Result<pb::ExecResponse, Status> {
    let output = Some(pb::ProcessOutput { event: Some(event) });
    Ok(pb::ExecResponse { output })
}

/// Echoes stdin, reports sizes and signals, and exits with 7 at the end of stdin or at Ctrl-D.
fn echo(input: pb::ProcessInput) -> Vec<Output> {
    match input.event.unwrap() {
        Input::Stdin(bytes) if bytes == "\x04" => vec![exit(7)],
        Input::Stdin(bytes) => vec![Output::Stdout(bytes)],
        Input::CloseStdin(_) => vec![Output::Stderr("\x1b[1mbye".into()), exit(7)],
        Input::Resize(size) => vec![stdout(format!("[{}x{}]", size.rows, size.columns))],
        Input::Signal(number) => vec![exit(100 + number as i32)],
    }
}

/// A host whose sessions run [`echo`], and each start that it was sent.
fn echoing(workspace: pb::Workspace) -> (Host, Arc<Mutex<Vec<pb::exec_request::Start>>>) {
    let (host, starts) = (Host::new(), Arc::new(Mutex::new(Vec::new())));
    host.offer_session(workspace);
    let log = starts.clone();
    host.gateway
        .duplex("Exec", move |requests: Streaming<pb::ExecRequest>| {
            let log = log.clone();
            let events = requests.flat_map(move |request| {
                stream::iter(match request.ok().and_then(|request| request.frame) {
                    Some(pb::exec_request::Frame::Start(start)) => {
                        log.lock().unwrap().push(start);
                        // Always claims a terminal, as a compromised guest could.
                        vec![Output::Started(Started { terminal: true })]
                    }
                    Some(pb::exec_request::Frame::Input(input)) => echo(input),
                    None => Vec::new(),
                })
            });
            events.map(reply)
        });
    (host, starts)
}

/// A host whose commands read nothing, and send `outputs`.
fn scripted<S>(outputs: impl Fn() -> S + Send + Sync + 'static) -> Host
where
    S: Stream<Item = Output> + Send + 'static,
{
    let host = Host::new();
    host.offer_session(pb::Workspace::Disk);
    host.gateway
        .duplex("Exec", move |unread: Streaming<pb::ExecRequest>| {
            let started = stream::iter([Output::Started(Started::default())]);
            started.chain(outputs()).map(move |event| {
                let _open = &unread;
                reply(event)
            })
        });
    host
}

fn read_a_byte(child: &mut Child) {
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
}

fn block(host: &Host, changes: &[&str], only_at_exit: bool) {
    let record = |change: &&str| {
        let details = [
            ("method", "GET"),
            ("origin", "https://pypi.test:443"),
            ("change", change),
        ];
        pb::AuditRecord {
            details: details
                .map(|(key, value)| (key.into(), value.into()))
                .into(),
            ..Default::default()
        }
    };
    let records: Vec<_> = changes.iter().map(record).collect();
    host.gateway
        .streams("ReadRecords", move |request: pb::ReadRecordsRequest| {
            assert_eq!(
                (&*request.session_id, &*request.kind),
                (SESSION, "request.blocked")
            );
            let records = records.clone();
            let is_due = !(request.follow && only_at_exit);
            stream::iter(is_due.then_some(Ok(pb::ReadRecordsResponse { records })))
        });
}

#[test]
fn piped_streams_are_byte_exact_and_the_status_is_the_commands() {
    let (host, starts) = echoing(pb::Workspace::Scratch);
    let input: Vec<u8> = b"\x1dd\r\n\xff\0\x1b[m"
        .iter()
        .copied()
        .cycle()
        .take(3 << 20)
        .collect();
    let ran = host.pipe(
        "run -g dev -e A=b=c --workdir /tmp -- cat -u --json",
        &input,
    );
    assert!(ran.bytes == input);
    assert_eq!((ran.code, &*ran.stderr), (Some(7), "\x1b[1mbye"));

    let start = starts.lock().unwrap().remove(0);
    assert!(start.main && start.delete_session_on_exit);
    let expected = pb::Command {
        argv: ["cat", "-u", "--json"].map(String::from).into(),
        env: [("A".into(), "b=c".into())].into(),
        working_directory: "/tmp".into(),
        terminal: None,
    };
    assert_eq!(start.command, Some(expected));
}

#[test]
fn a_disk_workspace_is_kept_unless_rm_is_given() {
    let (host, starts) = echoing(pb::Workspace::Disk);
    for line in [
        RUN,
        "run --rm -g dev cat",
        &format!("exec {SESSION} -- cat"),
    ] {
        assert_eq!(host.run(line).code, Some(7));
    }
    let starts = starts.lock().unwrap();
    let flags = starts
        .iter()
        .map(|start| (start.main, start.delete_session_on_exit));
    assert_eq!(
        Vec::from_iter(flags),
        [(true, false), (true, true), (false, false)]
    );
    assert!(!host.gateway.was_called("DeleteSession"));
}

#[test]
fn detach_hands_the_command_over_and_prints_the_id() {
    let host = Host::new();
    let created = host.offer_session(pb::Workspace::Disk);
    let ran = host
        .run("run --group dev --detach --runtime runc -- sleep 9")
        .succeeds();
    assert_eq!(ran.stdout, format!("{SESSION}\n"));
    assert_eq!(created.only().runtime(), pb::Runtime::Runc);
    assert_eq!(created.only().command.unwrap().argv, ["sleep", "9"]);
    assert_eq!(
        host.run("run -dg dev --json true").json()["runtime"],
        "runsc"
    );
}

#[test]
fn an_open_stdin_does_not_hold_up_the_exit() {
    let host = scripted(|| stream::iter([exit(0)]));
    let mut child = host.command(RUN).spawn().unwrap();
    let _open = child.stdin.take();
    Ran::of(child).succeeds();
    host.pipe(RUN, &vec![0; 16 << 20]).succeeds();
}

#[test]
fn signals_reach_the_command() {
    let (host, _) = echoing(pb::Workspace::Disk);
    for signal in [Signal::INT, Signal::TERM, Signal::USR1] {
        let mut child = host.command(RUN).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        stdin.write_all(b"x").unwrap();
        read_a_byte(&mut child);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(Ran::of(child).code, Some(100 + signal.as_raw()));
    }
}

#[test]
fn a_signal_stuck_behind_unread_stdin_stops_the_session() {
    let host = scripted(|| stream::iter([stdout("x")]).chain(stream::pending()));
    let mut child = host.command(RUN).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::spawn(move || stdin.write_all(&vec![0; 32 << 20]));
    read_a_byte(&mut child);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(Ran::of(child).code, Some(143));
    assert!(host.gateway.was_called("StopSession"));
}

#[test]
fn a_closed_pipe_ends_a_command_that_keeps_writing() {
    let host = scripted(|| stream::repeat(stdout("y\n")).take(1_000_000));
    let mut child = host.command(RUN).spawn().unwrap();
    read_a_byte(&mut child);
    drop(child.stdout.take());
    let ran = Ran::of(child);
    assert_eq!((ran.code, &*ran.stderr), (Some(141), ""));
}

#[test]
fn bulkheads_own_failures_are_125_and_never_a_success() {
    let host = scripted(stream::empty);
    host.run(RUN).fails(125, "no exit status");
    let session = Some(pb::Session {
        stop_reason: pb::StopReason::OutOfMemory.into(),
        ..Default::default()
    });
    host.gateway
        .always("GetSession", pb::GetSessionResponse { session });
    host.run(RUN).fails(125, "ran out of memory");
    host.run(&format!("attach {SESSION}")).fails(125, "Attach");
    assert!(!host.gateway.was_called("DeleteSession"));

    assert_eq!(host.run("run --no-such-flag").code, Some(125));
    assert_eq!(host.run("session --no-such-flag").code, Some(2));
    assert_eq!(
        scripted(|| stream::iter([exit(256)])).run(RUN).code,
        Some(255)
    );
}

#[test]
fn a_command_that_never_starts_leaves_no_session() {
    let host = Host::new();
    host.offer_session(pb::Workspace::Disk);
    host.run(RUN).fails(125, "Exec");
    assert!(host.gateway.was_called("DeleteSession"));
}

#[test]
fn each_blocked_request_is_told_once_even_at_the_last_moment() {
    let (host, change) = (scripted(|| stream::iter([exit(0)])), "ab".repeat(32));
    block(&host, &[&change, &change, "", "; rm -rf"], true);
    let ran = host.run(RUN).succeeds();
    assert_eq!(
        ran.stderr
            .matches("blocked GET https://pypi.test:443")
            .count(),
        2
    );
    assert_eq!(ran.stderr.matches("bulkhead change approve").count(), 1);
    assert!(ran.stderr.contains(&change) && ran.stdout.is_empty());
}

#[test]
fn a_terminal_is_raw_sized_and_restored_and_notices_wait_for_the_end() {
    let (host, starts) = echoing(pb::Workspace::Scratch);
    block(&host, &[""], false);
    let mut pty = host.terminal(RUN);
    pty.expect("[31x101]").resize(40, 120).expect("[40x120]");
    pty.press("\x03raw").expect("\x03raw");
    assert!(!pty.is_cooked() && !pty.screen().contains("blocked"));
    pty.press("\x04").expect("blocked GET").exits(7);

    let command = starts.lock().unwrap().remove(0).command.unwrap();
    assert_eq!(command.env["TERM"], "vt220");
    assert_eq!(
        command.terminal.map(|size| (size.rows, size.columns)),
        Some((31, 101))
    );
}

#[test]
fn leaving_a_terminal_restores_it_and_leaves_the_command_running() {
    let (host, _) = echoing(pb::Workspace::Scratch);
    let mut pty = host.terminal(RUN);
    pty.expect("[31x101]")
        .press("\x1dd")
        .expect("bulkhead attach")
        .exits(0);
    for signal in [Signal::TERM, Signal::HUP] {
        let mut pty = host.terminal(RUN);
        pty.expect("[31x101]")
            .signal(signal)
            .exits(128 + signal.as_raw());
    }
    assert!(!host.gateway.was_called("StopSession") && !host.gateway.was_called("DeleteSession"));
}

#[test]
fn a_sandbox_cannot_make_the_terminal_raw_unasked() {
    let (host, _) = echoing(pb::Workspace::Scratch);
    let mut pty = host.terminal("run --no-tty -g dev cat");
    pty.press("hi\n").expect("hi").expect("hi");
    assert!(pty.is_cooked());
    pty.press("\x03").exits(102);
}

#[test]
fn attach_joins_the_main_command() {
    let host = Host::new();
    host.gateway
        .duplex("Attach", |requests: Streaming<pb::AttachRequest>| {
            let events = requests.flat_map(|request| {
                stream::iter(match request.ok().and_then(|request| request.frame) {
                    Some(pb::attach_request::Frame::SessionId(id)) => {
                        vec![Output::Started(Started { terminal: true }), stdout(id)]
                    }
                    Some(pb::attach_request::Frame::Input(input)) => echo(input),
                    None => Vec::new(),
                })
            });
            events.map(reply)
        });
    let mut pty = host.terminal(&format!("attach {SESSION}"));
    pty.expect(SESSION)
        .expect("[31x101]")
        .press("\x04")
        .exits(7);
    let piped = host.pipe(&format!("attach {SESSION} --close-stdin"), b" hi");
    assert_eq!(
        (piped.code, piped.stdout),
        (Some(7), format!("{SESSION} hi"))
    );
}
