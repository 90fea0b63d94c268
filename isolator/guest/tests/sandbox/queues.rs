//! The gateway's side of `Exchange`, and what the queues promise.

use bulkhead_proto::gateway::v1::{ChangeState, MessageKind};
use bulkhead_proto::guest::v1::exchange_request::{Frame, Resume};
use bulkhead_proto::guest::v1::inbound::{self, ChangeOutcome, Chat};
use bulkhead_proto::guest::v1::outbound::{self, ChangeRequest, Reply};
use bulkhead_proto::guest::v1::{Envelope, ExchangeRequest, ExchangeResponse, Inbound, Outbound};
use bulkhead_proto::sandbox::GUEST;
use bulkhead_seal::{Queue, SessionKey};
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Streaming};

use crate::call::command;
use crate::harness::{KEY, Sandbox};

in_a_sandbox!(the_queues_lose_and_repeat_nothing("scratch"): across_reconnections);
in_a_sandbox!(any_program_can_ask_for_a_change("scratch"): ask_reports_the_outcome);

pub struct Exchange {
    requests: mpsc::UnboundedSender<ExchangeRequest>,
    responses: Streaming<ExchangeResponse>,
    /// The last item of each queue.
    pub inbound: u64,
    outbound: u64,
}

impl Exchange {
    pub async fn open(sandbox: &Sandbox, inbound: u64, outbound: u64) -> Self {
        let (requests, stream) = mpsc::unbounded_channel();
        let stream = UnboundedReceiverStream::new(stream);
        let responses = sandbox
            .client
            .clone()
            .exchange(stream)
            .await
            .unwrap()
            .into_inner();
        let exchange = Self {
            requests,
            responses,
            inbound,
            outbound,
        };
        exchange.send(Frame::Resume(Resume {
            outbound_stored: outbound,
            inbound_stored: inbound,
        }));
        exchange
    }

    /// Numbers the message as its queue item.
    pub fn chat(&mut self, chat: Chat) {
        self.inbound += 1;
        self.chat_at(self.inbound, chat);
    }

    pub fn chat_at(&self, sequence: u64, chat: Chat) {
        self.put(
            sequence,
            inbound::Item::Chat(Chat {
                message_sequence: sequence,
                ..chat
            }),
        );
    }

    pub fn decide(&mut self, request_sequence: u64, state: ChangeState) {
        self.inbound += 1;
        let outcome = ChangeOutcome {
            request_sequence,
            change_id: "c1".into(),
            state: state.into(),
            problem: "no such kind".into(),
        };
        self.put(self.inbound, inbound::Item::ChangeOutcome(outcome));
    }

    pub async fn reply(&mut self) -> Reply {
        match self.store_next().await {
            outbound::Item::Reply(reply) => reply,
            other => panic!("{other:?} is no reply"),
        }
    }

    pub async fn change_request(&mut self) -> (u64, ChangeRequest) {
        match self.store_next().await {
            outbound::Item::ChangeRequest(request) => (self.outbound, request),
            other => panic!("{other:?} is no change request"),
        }
    }

    async fn store_next(&mut self) -> outbound::Item {
        let item = self.next().await;
        self.send(Frame::OutboundStored(self.outbound));
        item
    }

    async fn next(&mut self) -> outbound::Item {
        let envelope = self
            .responses
            .message()
            .await
            .unwrap()
            .unwrap()
            .outbound
            .unwrap();
        self.outbound += 1;
        assert_eq!(envelope.sequence, self.outbound);
        let plain = key()
            .open(Queue::Outbound, self.outbound, &envelope.sealed)
            .unwrap();
        Outbound::decode(&plain[..]).unwrap().item.unwrap()
    }

    fn put(&self, sequence: u64, item: inbound::Item) {
        let plain = Inbound { item: Some(item) }.encode_to_vec();
        let sealed = key().seal(Queue::Inbound, sequence, &plain);
        self.send(Frame::Inbound(Envelope { sequence, sealed }));
    }

    fn send(&self, frame: Frame) {
        self.requests
            .send(ExchangeRequest { frame: Some(frame) })
            .unwrap();
    }
}

fn key() -> SessionKey {
    SessionKey::from_bytes(&KEY).unwrap()
}

async fn across_reconnections(sandbox: &mut Sandbox) {
    // A new guest counts on from the store, and does not act on history.
    let mut exchange = Exchange::open(sandbox, 100, 40).await;
    (1..=100).for_each(|sequence| exchange.chat_at(sequence, Chat::default()));
    exchange.chat(Chat::default());
    let unstored = exchange.next().await;

    // What was not stored comes again, and a message that came while away is new.
    sandbox.reconnect().await;
    let mut exchange = Exchange::open(sandbox, 102, 40).await;
    (100..=102).for_each(|sequence| exchange.chat_at(sequence, Chat::default()));
    let resent = exchange.reply().await;
    assert_eq!(outbound::Item::Reply(resent.clone()), unstored);
    assert_eq!(
        (resent.reply_to, resent.kind(), resent.ends_turn),
        (101, MessageKind::Error, true)
    );
    assert!(resent.text.contains("--kind model"), "{}", resent.text);
    assert_eq!(exchange.reply().await.reply_to, 102);

    // However many come at once, each has one ending.
    sandbox.reconnect().await;
    let mut exchange = Exchange::open(sandbox, 102, 42).await;
    (0..300).for_each(|_| exchange.chat(Chat::default()));
    let mut answered = Vec::new();
    for _ in 0..300 {
        answered.push(exchange.reply().await.reply_to);
    }
    answered.sort_unstable();
    assert_eq!(answered, Vec::from_iter(103..=402));

    let sealed = key().seal(Queue::Outbound, 403, b"");
    exchange.send(Frame::Inbound(Envelope {
        sequence: 403,
        sealed,
    }));
    assert_eq!(
        exchange.responses.message().await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

async fn ask_reports_the_outcome(sandbox: &mut Sandbox) {
    use ChangeState::{Approved, Pending, Rejected, Unspecified};
    let mut exchange = Exchange::open(sandbox, 0, 0).await;
    let ask = [
        GUEST,
        "ask",
        "egress",
        "a.test",
        "--reason",
        "to\ninstall",
        "--wait",
    ];

    let call = sandbox.spawn(command(&ask[..6])).await;
    let (sequence, request) = exchange.change_request().await;
    assert_eq!(
        [request.kind, request.value, request.reason],
        ["egress", "a.test", "to\ninstall"]
    );
    exchange.decide(sequence, Pending);
    let finished = call.finish().await;
    assert_eq!(
        (finished.exit.code, finished.text()),
        (0, "change c1 is pending\n".into())
    );

    for (state, word, code) in [(Approved, "approved", 0), (Rejected, "rejected", 1)] {
        let mut call = sandbox.spawn(command(&ask)).await;
        let (sequence, _) = exchange.change_request().await;
        exchange.decide(sequence, Pending);
        call.expect("change c1 is pending\n").await;
        exchange.decide(sequence, state);
        let finished = call.finish().await;
        assert_eq!(
            (finished.exit.code, finished.text()),
            (code, format!("change c1 is {word}\n"))
        );
    }

    let long = sandbox
        .run(command(&[GUEST, "ask", "persona", &"a".repeat(20_000)]))
        .await;
    assert!(
        long.exit.code == 1 && long.stderr.contains("at most"),
        "{long:?}"
    );

    let call = sandbox.spawn(command(&ask[..3])).await;
    let (sequence, _) = exchange.change_request().await;
    exchange.decide(sequence, Unspecified);
    let finished = call.finish().await;
    assert!(
        finished.exit.code == 1 && finished.stderr.contains("no such kind"),
        "{finished:?}"
    );
}
