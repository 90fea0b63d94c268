use bulkhead_proto::gateway::v1 as pb;
use futures::{StreamExt, stream};
use pb::MessageKind::{self, Agent, Change, Error, Tool};

use crate::gateway::Seen;
use crate::host::{HOSTILE, Host, SESSION};
use crate::views::assert_inert;

/// The agent answers each message with `turn`, whose last part ends the turn if `ends`.
fn agent(host: &Host, turn: &[(MessageKind, &str)], ends: bool) -> Seen<pb::SendMessageRequest> {
    host.offer_session(pb::Workspace::Scratch);
    let part = |(index, &(kind, text)): (usize, &(MessageKind, &str))| pb::Message {
        kind: kind.into(),
        text: text.into(),
        reply_to: 1,
        ends_turn: ends && index + 1 == turn.len(),
        change_id: "ab".repeat(32),
        ..Default::default()
    };
    let turn: Vec<_> = turn.iter().enumerate().map(part).collect();
    host.gateway.streams("ReadMessages", move |(): ()| {
        let parts = stream::iter(turn.clone()).map(Some);
        parts
            .map(|message| Ok(pb::ReadMessagesResponse { message }))
            .chain(stream::pending())
    });
    host.gateway.on("SendMessage", |_| {
        let message = Some(pb::Message {
            sequence: 1,
            ..Default::default()
        });
        Ok(pb::SendMessageResponse { message })
    })
}

#[test]
fn the_reply_goes_to_stdout_and_the_rest_to_stderr() {
    let host = Host::new();
    let sent = agent(
        &host,
        &[
            (Tool, "read_file a"),
            (Change, "egress"),
            (Agent, "one\ntwo"),
        ],
        true,
    );
    let ran = host.run("chat --group dev --model demo-1 hello").succeeds();
    assert_eq!(ran.stdout, "one\ntwo\n");
    for aside in [
        "runsc (gVisor)",
        "tool: read_file a",
        "bulkhead change approve abab",
    ] {
        assert!(ran.stderr.contains(aside), "{}", ran.stderr);
    }
    assert_eq!(
        (&*sent.only().text, &*sent.only().model),
        ("hello", "demo-1")
    );
    assert!(host.gateway.was_called("StopSession"));

    let chat = host.pipe("chat --group dev --json", b"a\n\nb\r\n").json();
    assert_eq!(chat["id"], SESSION);
    assert_eq!(chat["reply"], "one\ntwo\none\ntwo");
    assert_eq!(sent.all()[2].text, "b");
}

#[test]
fn a_failed_turn_fails_the_command_and_its_text_stays_text() {
    let host = Host::new();
    agent(
        &host,
        &[Tool, Change, Agent, Error].map(|kind| (kind, HOSTILE)),
        true,
    );
    let ran = host.run("chat --group dev hello").fails(1, "evil");
    assert_inert(&ran.stderr);
    assert_inert(&ran.stdout.replace("\nforged", ""));
    assert!(host.gateway.was_called("StopSession"));
}

#[test]
fn an_interrupt_stops_the_session_that_chat_made() {
    let host = Host::new();
    agent(&host, &[(Tool, "thinking")], false);
    let mut pty = host.terminal("chat --group dev");
    pty.expect("> ")
        .press("hello\n")
        .expect("thinking")
        .press("\x03")
        .exits(130);
    assert!(host.gateway.was_called("StopSession"));
}

#[test]
fn a_continued_session_is_left_as_it_was_found() {
    for state in [pb::SessionState::Running, pb::SessionState::Stopped] {
        let host = Host::new();
        agent(&host, &[(Agent, "hi")], true);
        let session = Some(pb::Session {
            state: state.into(),
            ..Default::default()
        });
        host.gateway.always(
            "GetSession",
            pb::GetSessionResponse {
                session: session.clone(),
            },
        );
        host.gateway
            .always("ResumeSession", pb::ResumeSessionResponse { session });
        host.run(&format!("chat --session {SESSION} hello"))
            .succeeds();
        for rpc in ["ResumeSession", "StopSession"] {
            assert_eq!(
                host.gateway.was_called(rpc),
                state == pb::SessionState::Stopped
            );
        }
    }
}
