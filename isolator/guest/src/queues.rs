//! The guest's ends of the session's two sealed queues.
//!
//! An outbound item is kept until the gateway says that it is stored, and an inbound item is
//! acted on once, so a reconnection neither loses nor repeats anything.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulkhead_proto::gateway::v1::{ChangeState, MessageKind};
use bulkhead_proto::guest::v1::exchange_request::{Frame, Resume};
use bulkhead_proto::guest::v1::inbound::{self, ChangeOutcome, Chat};
use bulkhead_proto::guest::v1::outbound::{self, ChangeRequest, Reply};
use bulkhead_proto::guest::v1::{Envelope, ExchangeRequest, ExchangeResponse, Inbound, Outbound};
use bulkhead_seal::{Queue, SessionKey};
use futures::Stream;
use prost::Message;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use crate::error::Error;

/// With this many outbound items not yet stored, senders wait.
const MAX_UNSTORED: usize = 64;
/// With this many messages waiting for the agent, further ones are answered with an error.
const MAX_WAITING_CHATS: usize = 64;
pub const MAX_CHANGE_REQUEST_BYTES: usize = 16 << 10;
/// How long the gateway may take to say that it has a change request.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(30);

/// A message for the built-in agent.
pub enum Delivery {
    /// It was sent to an earlier sandbox of this session.
    History(Chat),
    New(Chat),
}

pub struct Queues {
    state: watch::Sender<State>,
    agent: mpsc::Sender<Delivery>,
}

#[derive(Default)]
struct State {
    /// Where history ends in the inbound queue. Unknown until the gateway's first `Resume`.
    history_end: Option<u64>,
    inbound_seen: u64,
    outbound_stored: u64,
    /// The items that follow `outbound_stored`, in order.
    unstored: VecDeque<outbound::Item>,
    /// Who awaits the outcome of each change request.
    askers: BTreeMap<u64, watch::Sender<ChangeOutcome>>,
}

/// A change that an operator has been asked for.
pub struct Asked(watch::Receiver<ChangeOutcome>);

impl Queues {
    pub fn new() -> (Arc<Self>, mpsc::Receiver<Delivery>) {
        let (agent, deliveries) = mpsc::channel(MAX_WAITING_CHATS);
        let state = watch::Sender::default();
        (Arc::new(Self { state, agent }), deliveries)
    }

    pub async fn reply(&self, reply: Reply) {
        self.until(State::has_room).await;
        self.state.send_modify(|state| {
            state.push(outbound::Item::Reply(reply));
        });
    }

    /// Returns once the gateway has made a change of the request.
    pub async fn request_change(&self, request: ChangeRequest) -> Result<Asked> {
        ensure!(
            request.encoded_len() <= MAX_CHANGE_REQUEST_BYTES,
            "a change request may have at most {MAX_CHANGE_REQUEST_BYTES} bytes"
        );
        let (asker, mut outcomes) = watch::channel(ChangeOutcome::default());
        let receipt = async {
            self.until(State::has_room).await;
            self.state.send_modify(|state| {
                let sequence = state.push(outbound::Item::ChangeRequest(request));
                state.askers.retain(|_, asker| !asker.is_closed());
                state.askers.insert(sequence, asker);
            });
            outcomes.changed().await
        };
        timeout(RECEIPT_TIMEOUT, receipt)
            .await
            .context("the gateway has not answered; the request may still reach it")??;
        let asked = Asked(outcomes);
        let outcome = asked.outcome();
        ensure!(
            outcome.state() != ChangeState::Unspecified,
            "no change was made: {}",
            outcome.problem
        );
        Ok(asked)
    }

    /// Carries both queues for as long as the gateway keeps the call open.
    pub fn exchange(
        self: Arc<Self>,
        key: SessionKey,
        mut frames: Streaming<ExchangeRequest>,
    ) -> impl Stream<Item = Result<ExchangeResponse, Status>> {
        async_stream::try_stream! {
            let mut sent = match frames.message().await?.and_then(|first| first.frame) {
                Some(Frame::Resume(resume)) => self.resume(resume),
                _ => Err(Error::Malformed("the first frame must be `resume`"))?,
            };
            // A task of its own, as this stream is not polled while the gateway is slow to read.
            let receiving = tokio::spawn(Arc::clone(&self).receive(key.clone(), frames));
            let mut receiving = AbortOnDropHandle::new(receiving);
            let ended = loop {
                let (sequence, item) = tokio::select! {
                    ended = &mut receiving => break ended,
                    next = self.outbound_after(sent) => next,
                };
                sent = sequence;
                let plain = Outbound { item: Some(item) }.encode_to_vec();
                let sealed = key.seal(Queue::Outbound, sequence, &plain);
                yield ExchangeResponse { outbound: Some(Envelope { sequence, sealed }) };
            };
            ended.unwrap_or(Ok(()))?;
        }
    }

    /// Returns the last outbound item that need not be sent.
    fn resume(&self, resume: Resume) -> u64 {
        self.state.send_modify(|state| {
            state.history_end.get_or_insert(resume.inbound_stored);
            state.acknowledge(resume.outbound_stored);
        });
        resume.outbound_stored
    }

    async fn outbound_after(&self, sent: u64) -> (u64, outbound::Item) {
        self.until(|state| state.outbound_after(sent).is_some())
            .await;
        let state = self.state.borrow();
        let (sequence, item) = state.outbound_after(sent).expect("it was just seen");
        (sequence, item.clone())
    }

    async fn receive(
        self: Arc<Self>,
        key: SessionKey,
        mut frames: Streaming<ExchangeRequest>,
    ) -> Result<(), Status> {
        while let Some(request) = frames.message().await? {
            match request.frame {
                Some(Frame::Inbound(envelope)) => self.take(&key, envelope).await?,
                Some(Frame::OutboundStored(stored)) => {
                    self.state.send_modify(|state| state.acknowledge(stored));
                }
                Some(Frame::Resume(_)) => Err(Error::Malformed("`resume` came twice"))?,
                None => {}
            }
        }
        Ok(())
    }

    async fn take(&self, key: &SessionKey, envelope: Envelope) -> Result<(), Error> {
        let Envelope { sequence, sealed } = envelope;
        if sequence <= self.state.borrow().inbound_seen {
            return Ok(());
        }
        let inbound = Inbound::decode(&key.open(Queue::Inbound, sequence, &sealed)?[..])
            .map_err(|_| Error::Malformed("an inbound item cannot be decoded"))?;
        self.state
            .send_modify(|state| state.inbound_seen = sequence);
        let is_history = Some(sequence) <= self.state.borrow().history_end;

        match inbound.item {
            // History precedes every turn, so the agent is free to take it.
            Some(inbound::Item::Chat(chat)) if is_history => {
                let _ = self.agent.send(Delivery::History(chat)).await;
            }
            Some(inbound::Item::Chat(chat)) => self.deliver(chat),
            Some(inbound::Item::ChangeOutcome(outcome)) => {
                if let Some(asker) = self.state.borrow().askers.get(&outcome.request_sequence) {
                    asker.send_replace(outcome);
                }
            }
            None => {}
        }
        Ok(())
    }

    /// Never waits: the running turn may need an outcome that is queued behind this message.
    fn deliver(&self, chat: Chat) {
        let reply_to = chat.message_sequence;
        if self.agent.try_send(Delivery::New(chat)).is_ok() {
            return;
        }
        let busy = Reply {
            reply_to,
            kind: MessageKind::Error.into(),
            text: format!("{MAX_WAITING_CHATS} messages are waiting; send this one again later"),
            ends_turn: true,
        };
        self.state.send_modify(|state| {
            state.push(outbound::Item::Reply(busy));
        });
    }

    /// The condition still holds on return, as no other task runs before the caller's next wait.
    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(condition).await;
    }
}

impl State {
    fn has_room(&self) -> bool {
        self.history_end.is_some() && self.unstored.len() < MAX_UNSTORED
    }

    fn push(&mut self, item: outbound::Item) -> u64 {
        self.unstored.push_back(item);
        self.outbound_stored + self.unstored.len() as u64
    }

    fn acknowledge(&mut self, stored: u64) {
        let newly_stored = stored.saturating_sub(self.outbound_stored);
        self.unstored
            .drain(..newly_stored.min(self.unstored.len() as u64) as usize);
        self.outbound_stored += newly_stored;
    }

    fn outbound_after(&self, sent: u64) -> Option<(u64, &outbound::Item)> {
        let index = sent.saturating_sub(self.outbound_stored);
        let item = self.unstored.get(index as usize)?;
        Some((self.outbound_stored + index + 1, item))
    }
}

impl Asked {
    pub fn outcome(&self) -> ChangeOutcome {
        self.0.borrow().clone()
    }

    /// Returns when the change is no longer pending.
    pub async fn decided(&mut self) {
        let is_decided = |outcome: &ChangeOutcome| outcome.state() != ChangeState::Pending;
        let _ = self.0.wait_for(is_decided).await;
    }

    /// Such as `change 3f9a… is pending`.
    pub fn summary(&self) -> String {
        let outcome = self.outcome();
        let state = outcome
            .state()
            .as_str_name()
            .trim_start_matches("CHANGE_STATE_");
        format!("change {} is {}", outcome.change_id, state.to_lowercase())
    }
}
