//! Carrying a session's queues to and from its guest.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bulkhead_grants::{Change, ChangeId};
use bulkhead_proto::gateway::v1::{ChangeState, Message, MessageKind, SessionState};
use bulkhead_proto::guest::v1::exchange_request::{Frame, Resume};
use bulkhead_proto::guest::v1::inbound::{self, ChangeOutcome};
use bulkhead_proto::guest::v1::outbound::{ChangeRequest, Item, Reply};
use bulkhead_proto::guest::v1::{Envelope, ExchangeRequest, Inbound, Outbound};
use bulkhead_seal::Queue;
use prost::Message as _;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::live::{Guest, Live};
use super::queues::{Queues, Standing};
use super::{Sessions, chat, rows};
use crate::changes::{Raised, plan_for_agent};
use crate::error::{Result, cut};
use crate::store::signed;

const MAX_AWAITED_REQUESTS: u32 = 64;
const WAITING_FRAMES: usize = 4;

type Frames = mpsc::Sender<ExchangeRequest>;

impl Sessions {
    /// Runs until the connection ends or the guest breaks the protocol.
    pub(super) async fn exchange(
        self: &Arc<Self>,
        live: &Arc<Live>,
        guest: Guest,
    ) -> anyhow::Result<Infallible> {
        let standing = Standing::of(self.store.readers(), &live.id).await?;
        let (frames, to_guest) = mpsc::channel(WAITING_FRAMES);
        frames.try_send(request(Frame::Resume(Resume {
            outbound_stored: standing.outbound,
            inbound_stored: standing.inbound,
        })))?;
        // Only now, or a new guest could take the session's first message for history.
        live.guest.send_replace(Some(guest.clone()));
        tokio::select! {
            result = self.receive(live, guest, to_guest, &frames) => result,
            result = self.deliver(live, &frames) => result,
            result = self.report_decisions(live) => result,
        }
    }

    async fn deliver(&self, live: &Live, frames: &Frames) -> anyhow::Result<Infallible> {
        let (mut queued, mut sent) = (live.queued.subscribe(), 0);
        loop {
            let items = self.items_after(&live.id, Queue::Inbound, sent).await?;
            if items.is_empty() {
                queued.changed().await?;
            }
            for (sequence, sealed) in items {
                frames
                    .send(request(Frame::Inbound(Envelope { sequence, sealed })))
                    .await?;
                sent = sequence;
            }
        }
    }

    async fn receive(
        self: &Arc<Self>,
        live: &Arc<Live>,
        mut guest: Guest,
        to_guest: mpsc::Receiver<ExchangeRequest>,
        frames: &Frames,
    ) -> anyhow::Result<Infallible> {
        let requests = ReceiverStream::new(to_guest);
        let mut from_guest = guest.exchange(requests).await?.into_inner();
        loop {
            let frame = from_guest
                .message()
                .await?
                .context("the guest closed its queues")?;
            live.admit_item().await;
            let Envelope { sequence, sealed } = frame.outbound.unwrap_or_default();
            let plain = self
                .key(live)
                .await?
                .open(Queue::Outbound, sequence, &sealed)?;
            let item = Outbound::decode(&plain[..])
                .ok()
                .and_then(|outbound| outbound.item);
            let storing = self.clone().store_outbound(live.clone(), sequence, item);
            let stored = self.tasks.finish(storing).await?;
            ensure!(sequence <= stored, "the guest skipped an item");
            frames.send(request(Frame::OutboundStored(stored))).await?;
        }
    }

    /// Acts on an item if it is the next, in the transaction that counts it. Returns the last
    /// item that is stored.
    async fn store_outbound(
        self: Arc<Self>,
        live: Arc<Live>,
        sequence: u64,
        item: Option<Item>,
    ) -> Result<u64> {
        let key = self.key(&live).await?;
        let proposed = match &item {
            Some(Item::ChangeRequest(request)) => {
                Some((request, self.propose(&live, request).await))
            }
            _ => None,
        };
        let mut write = self.store.durable().await?;
        // A stop has ended every open turn, and none may end twice.
        let state = rows::get(write.sql(), &live.id).await?.session.state();
        let mut queues = Queues::open(&mut write, &live.id, key).await?;
        if state == SessionState::Stopped || sequence != queues.standing.outbound + 1 {
            return Ok(queues.standing.outbound);
        }
        queues.standing.outbound = sequence;

        let mut raised = None;
        if queues.standing.is_full() {
            queues.fail_open_turns(&chat::full()).await?;
        } else if let Some((request, change)) = proposed {
            raised = self.answer(&mut queues, request.reply_to, change).await?;
        } else if let Some(Item::Reply(reply)) = &item {
            queues.say(from_agent(reply)).await?;
        }
        queues.close().await?;
        write.commit().await?;

        live.touch();
        live.queued.send_replace(());
        if let Some(raised) = raised {
            live.asked.notify_one();
            self.changes.publish(&raised.into_new());
        }
        Ok(sequence)
    }

    async fn propose(&self, live: &Live, request: &ChangeRequest) -> Result<Change> {
        let in_force = self.changes.in_force(&live.group);
        let proposal = plan_for_agent(&live.id, &live.group, request, &in_force)?;
        Ok(Change::new(
            self.changes.trust().await?.deployment.id,
            proposal,
        )?)
    }

    /// Raises the change that the latest outbound item asks for, and says what came of it.
    async fn answer(
        &self,
        queues: &mut Queues<'_>,
        reply_to: u64,
        change: Result<Change>,
    ) -> Result<Option<Raised>> {
        let request = queues.standing.outbound;
        let awaited =
            sqlx::query_scalar("SELECT count(*) FROM awaited_changes WHERE session_id = ?");
        let awaited: u32 = awaited
            .bind(queues.id.as_str())
            .fetch_one(queues.write.sql())
            .await?;
        let (raised, summary) = match change {
            Err(problem) => {
                return queues
                    .refuse(request, problem.to_string())
                    .await
                    .map(|()| None);
            }
            Ok(_) if awaited >= MAX_AWAITED_REQUESTS => (Raised::TooMany, String::new()),
            Ok(change) => {
                let summary = self.changes.summary(&change).join("; ");
                (
                    self.changes
                        .raise(queues.write, queues.id, change, "")
                        .await?,
                    summary,
                )
            }
        };
        let (id, state) = match &raised {
            Raised::New(change) => (change.id(), ChangeState::Pending),
            Raised::Repeated(id) => (id, ChangeState::Pending),
            Raised::InForce(id) => (id, ChangeState::Approved),
            Raised::Rejected(id) => (id, ChangeState::Rejected),
            Raised::TooMany => {
                return queues
                    .refuse(request, Raised::TOO_MANY.into())
                    .await
                    .map(|()| None);
            }
        };
        queues.report(request, id, state).await?;
        if state == ChangeState::Pending {
            sqlx::query("INSERT INTO awaited_changes VALUES (?, ?, ?)")
                .bind(queues.id.as_str())
                .bind(signed(request))
                .bind(id.as_str())
                .execute(queues.write.sql())
                .await?;
            let asked = chat::message(MessageKind::Change, summary);
            queues
                .say(Message {
                    reply_to,
                    change_id: id.to_string(),
                    ..asked
                })
                .await?;
        }
        Ok(Some(raised))
    }

    async fn report_decisions(self: &Arc<Self>, live: &Arc<Live>) -> anyhow::Result<Infallible> {
        let mut changed = self.changes.subscribe();
        loop {
            let awaited = sqlx::query_as(
                "SELECT request, change_id FROM awaited_changes WHERE session_id = ?",
            );
            let awaited: Vec<(u64, String)> = awaited
                .bind(live.id.as_str())
                .fetch_all(self.store.readers())
                .await?;
            // So that a decision costs nothing for each session that awaits none.
            if awaited.is_empty() {
                live.asked.notified().await;
                continue;
            }
            for (request, id) in awaited {
                if let Some((id, state)) = self.changes.outcome(&id.parse()?).await? {
                    self.tasks
                        .finish(
                            self.clone()
                                .report_decision(live.clone(), request, id, state),
                        )
                        .await?;
                }
            }
            changed.changed().await?;
        }
    }

    async fn report_decision(
        self: Arc<Self>,
        live: Arc<Live>,
        request: u64,
        id: ChangeId,
        state: ChangeState,
    ) -> Result<()> {
        let key = self.key(&live).await?;
        let mut write = self.store.durable().await?;
        let delete =
            sqlx::query("DELETE FROM awaited_changes WHERE session_id = ? AND request = ?");
        let delete = delete.bind(live.id.as_str()).bind(signed(request));
        if delete.execute(write.sql()).await?.rows_affected() == 0 {
            return Ok(());
        }
        let mut queues = Queues::open(&mut write, &live.id, key).await?;
        queues.report(request, &id, state).await?;
        queues.close().await?;
        write.commit().await?;
        live.queued.send_replace(());
        Ok(())
    }
}

impl Queues<'_> {
    async fn report(
        &mut self,
        request_sequence: u64,
        id: &ChangeId,
        state: ChangeState,
    ) -> Result<()> {
        let (change_id, state) = (id.to_string(), state.into());
        self.tell(ChangeOutcome {
            request_sequence,
            change_id,
            state,
            ..Default::default()
        })
        .await
    }

    async fn refuse(&mut self, request_sequence: u64, problem: String) -> Result<()> {
        self.tell(ChangeOutcome {
            request_sequence,
            problem,
            ..Default::default()
        })
        .await
    }

    async fn tell(&mut self, outcome: ChangeOutcome) -> Result<()> {
        let item = Some(inbound::Item::ChangeOutcome(outcome));
        self.push(Queue::Inbound, &Inbound { item }).await
    }
}

fn request(frame: Frame) -> ExchangeRequest {
    ExchangeRequest { frame: Some(frame) }
}

/// A sandbox can never speak as the user, nor claim that a change is waiting.
fn from_agent(reply: &Reply) -> Message {
    let kind = match reply.kind() {
        kind @ (MessageKind::Tool | MessageKind::Error) => kind,
        _ => MessageKind::Agent,
    };
    Message {
        reply_to: reply.reply_to,
        ends_turn: reply.ends_turn,
        ..chat::message(kind, cut(&reply.text, chat::MAX_TEXT_BYTES).to_owned())
    }
}
