//! The queues between operators and a session's agent.

use std::fs;

use bulkhead_grants::{Change, Rule, Tool};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::*;
use bulkhead_proto::guest::v1::inbound::{self, ChangeOutcome};
use bulkhead_proto::guest::v1::outbound::{ChangeRequest, Item, Reply};
use futures::TryStreamExt;
use tonic::Streaming;

use crate::guest::Guest;
use crate::world::{GROUP, World};

async fn say(world: &World, id: &str, text: &str) -> u64 {
    let request = SendMessageRequest {
        session_id: id.into(),
        text: text.into(),
        ..Default::default()
    };
    let reply = world
        .alice()
        .sessions()
        .send_message(request)
        .await
        .unwrap();
    reply.into_inner().message.unwrap().sequence
}

async fn follow(world: &World, id: &str, after_sequence: u64) -> Streaming<ReadMessagesResponse> {
    let request = ReadMessagesRequest {
        session_id: id.into(),
        after_sequence,
        follow: true,
    };
    world
        .alice()
        .sessions()
        .read_messages(request)
        .await
        .unwrap()
        .into_inner()
}

async fn next(messages: &mut Streaming<ReadMessagesResponse>) -> Message {
    messages.message().await.unwrap().unwrap().message.unwrap()
}

fn ask(guest: &Guest, kind: &str, value: &str) {
    guest.send(Item::ChangeRequest(ChangeRequest {
        kind: kind.into(),
        value: value.into(),
        ..Default::default()
    }));
}

async fn outcome(guest: &Guest, index: usize) -> ChangeOutcome {
    match guest.inbound(index).await {
        inbound::Item::ChangeOutcome(outcome) => outcome,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_chat_is_sealed_survives_a_restart_and_never_leaves_a_turn_open() {
    let mut world = World::with_group().await;
    world.grant(Rule::EnabledTools(vec![Tool::Read])).await;
    let id = world.create(GROUP).await.unwrap();
    let (guest, reply_to) = (world.guest(&id), say(&world, &id, "canary question").await);
    let inbound::Item::Chat(chat) = guest.inbound(0).await else {
        panic!("not a chat")
    };
    assert_eq!(
        (&*chat.persona, chat.enabled_tools),
        ("Be brief.", vec!["read".to_owned()])
    );

    let kind = MessageKind::User.into();
    guest.send(Item::Reply(Reply {
        reply_to,
        kind,
        text: "canary answer".into(),
        ends_turn: true,
    }));
    next(&mut follow(&world, &id, reply_to).await).await;
    world.restart(Service::Gateway).await;
    let unanswered = say(&world, &id, "canary again").await;
    guest.inbound(1).await;
    guest.send(Item::Reply(Reply {
        reply_to: unanswered,
        kind: MessageKind::Tool.into(),
        ..Default::default()
    }));
    next(&mut follow(&world, &id, unanswered).await).await;

    let messages = follow(&world, &id, 0).await;
    world.books.open().end_sandbox(&id, StopReason::DiskLimit);
    let messages: Vec<_> = messages
        .map_ok(|frame| frame.message.unwrap())
        .try_collect()
        .await
        .unwrap();
    let kinds: Vec<_> = messages.iter().map(Message::kind).collect();
    use MessageKind::{Agent, Error, Tool as ToolLine, User};
    assert_eq!(kinds, [User, Agent, User, ToolLine, Error]);
    let last = &messages[4];
    assert!(
        last.ends_turn && last.reply_to == unanswered && last.text.contains("disk limit"),
        "{last:?}"
    );

    for file in fs::read_dir(world.fixture.layout.state(Service::Gateway)).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!bytes.windows(6).any(|window| window == b"canary"));
    }
    world
        .alice()
        .sessions()
        .delete_session(DeleteSessionRequest { id })
        .await
        .unwrap();
    let left = sqlx::query("SELECT 1 FROM queue_items")
        .fetch_optional(world.database().await.readers())
        .await;
    assert!(left.unwrap().is_none() && world.books.open().keys.is_empty());
}

#[tokio::test]
async fn an_agent_learns_what_became_of_its_request() {
    let world = World::with_group().await;
    let (alice, id) = (world.alice(), world.create(GROUP).await.unwrap());
    let guest = world.guest(&id);

    ask(&guest, "image", "anything");
    assert!(
        outcome(&guest, 0)
            .await
            .problem
            .contains("only an operator")
    );
    ask(&guest, "egress", "docs.example.test");
    let asked = outcome(&guest, 1).await;
    assert_eq!(
        (asked.request_sequence, asked.state()),
        (2, ChangeState::Pending)
    );
    assert_eq!(
        next(&mut follow(&world, &id, 0).await).await.change_id,
        asked.change_id
    );
    assert_eq!(
        alice.pending(&id).await[0].requester_kind(),
        RequesterKind::Agent
    );

    let narrow = NarrowChangeRequest {
        id: asked.change_id,
        session_id: id.clone(),
        ..Default::default()
    };
    let copy = alice
        .changes()
        .narrow_change(narrow)
        .await
        .unwrap()
        .into_inner()
        .change
        .unwrap();
    world
        .approve(&Change::parse(copy.document).unwrap())
        .await
        .unwrap();
    let decided = outcome(&guest, 2).await;
    assert_eq!(
        (decided.state(), decided.request_sequence, decided.change_id),
        (ChangeState::Approved, 2, copy.id)
    );

    ask(&guest, "egress", "evil.example.test");
    alice
        .reject(outcome(&guest, 3).await.change_id)
        .await
        .unwrap();
    assert_eq!(outcome(&guest, 4).await.state(), ChangeState::Rejected);
    ask(&guest, "egress", "evil.example.test");
    assert_eq!(outcome(&guest, 5).await.state(), ChangeState::Rejected);
}

#[tokio::test]
async fn a_full_chat_ends_its_turns_and_takes_no_more() {
    let world = World::with_group().await;
    let id = world.create(GROUP).await.unwrap();
    let reply_to = say(&world, &id, "hello").await;
    world
        .sql("UPDATE sessions SET queued_bytes = 64 << 20")
        .await;
    world.guest(&id).send(Item::Reply(Reply {
        reply_to,
        text: "more".into(),
        ..Default::default()
    }));
    assert!(
        next(&mut follow(&world, &id, reply_to).await)
            .await
            .text
            .contains("64 MiB")
    );

    let request = SendMessageRequest {
        session_id: id,
        text: "again".into(),
        ..Default::default()
    };
    assert_refused!(
        world.alice().sessions().send_message(request).await,
        ResourceExhausted,
        "64 MiB"
    );
}
