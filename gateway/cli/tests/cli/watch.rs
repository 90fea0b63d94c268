use std::sync::Mutex;

use bulkhead_proto::gateway::v1 as pb;
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedSender, unbounded};

use crate::host::{Host, approved_by, pending};

const PROMPT: &str = "[q]uit? ";

fn announcer(host: &Host) -> UnboundedSender<pb::Change> {
    let (sender, receiver) = unbounded();
    let receiver = Mutex::new(Some(receiver));
    host.gateway.streams("WatchChanges", move |(): ()| {
        let changes = receiver.lock().unwrap().take().unwrap();
        changes.map(|change| {
            Ok(pb::WatchChangesResponse {
                change: Some(change),
            })
        })
    });
    sender
}

#[test]
fn a_key_decides_the_change_on_screen_whatever_has_arrived_since() {
    let host = Host::new();
    let (first, second) = (
        host.request_for("first.test"),
        host.request_for("second.test"),
    );
    let (held, announce) = (
        host.hold([pending(&first), pending(&second)]),
        announcer(&host),
    );
    let mut pty = host.terminal("change watch");

    announce.unbounded_send(pending(&first)).unwrap();
    pty.expect("first.test").expect(PROMPT);
    announce
        .unbounded_send(approved_by(&first, &["bob"]))
        .unwrap();
    announce.unbounded_send(pending(&second)).unwrap();
    pty.press("\x1b[a").expect(PROMPT);
    assert!(!pty.screen().contains("second.test"));

    pty.press("a")
        .expect("second.test")
        .expect(PROMPT)
        .press("r")
        .expect("Rejected");
    assert_eq!(held.signed(&host).id(), first.id());
    assert_eq!(held.rejections.only().id, second.id().as_str());
    pty.press("\x03").exits(130);
}

#[test]
fn keys_typed_ahead_decide_nothing() {
    let host = Host::new();
    let change = host.request_for("first.test");
    let (held, announce) = (host.hold([pending(&change)]), announcer(&host));
    let mut pty = host.terminal("change watch");

    pty.expect("quits.").press("a").expect("a");
    announce.unbounded_send(pending(&change)).unwrap();
    pty.expect(PROMPT).press("s").expect("Skipped");
    assert!(held.approvals.all().is_empty());
}

#[test]
fn once_signs_a_copy_and_an_interrupt_restores_the_terminal() {
    let host = Host::new();
    let (first, second) = (
        host.request_for("first.test"),
        host.request_for("second.test"),
    );
    let (held, announce) = (
        host.hold([pending(&first), pending(&second)]),
        announcer(&host),
    );
    announce.unbounded_send(pending(&first)).unwrap();
    announce.unbounded_send(pending(&second)).unwrap();

    let mut pty = host.terminal("change watch");
    pty.expect(PROMPT)
        .press("o")
        .expect("second.test")
        .expect(PROMPT);
    assert!(!pty.is_cooked());
    pty.press("\x03").exits(130);
    assert_eq!(held.signed(&host).proposal().grants[0].uses, Some(1));
    host.run("change watch").fails(1, "for a terminal");
}
