//! The chat with the built-in agent, as operators write and read it.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_stream::try_stream;
use bulkhead_grants::{Kind, Rule, SessionId};
use bulkhead_proto::gateway::v1::{Message, MessageKind};
use bulkhead_proto::guest::v1::{Inbound, ModelAccess, inbound};
use bulkhead_seal::{Queue, SessionKey};
use futures::Stream;
use prost::Message as _;

use super::live::Live;
use super::queues::{MAX_QUEUED_BYTES, Queues};
use super::{Sessions, rows};
use crate::error::{Error, Result};
use crate::store::{Write, now, signed, time_to_proto};

pub const MAX_TEXT_BYTES: usize = 256 << 10;
const MAX_MODEL_BYTES: usize = 255;

impl Sessions {
    pub async fn send_message(
        self: Arc<Self>,
        id: SessionId,
        text: String,
        model: String,
    ) -> Result<Message> {
        if text.trim().is_empty() || text.len() > MAX_TEXT_BYTES {
            return Err(Error::invalid(
                "a message has some text, and at most 256 KiB; put more in a file",
            ));
        }
        if model.len() > MAX_MODEL_BYTES {
            return Err(Error::invalid(format!(
                "a model's name is at most {MAX_MODEL_BYTES} bytes"
            )));
        }
        let live = self.running(&id).await?;
        let key = self.key(&live).await?;

        let mut write = self.store.durable().await?;
        // A turn that opened after the session's stop would never be closed.
        rows::get(write.sql(), &id).await?.require_running()?;
        let mut queues = Queues::open(&mut write, &id, key).await?;
        if queues.standing.is_full() {
            return Err(Error::Exhausted(full()));
        }
        let message = queues.say(message(MessageKind::User, text.clone())).await?;
        let chat = inbound::Chat {
            message_sequence: message.sequence,
            text,
            model,
            ..self.shape_turn(&live)
        };
        let item = Some(inbound::Item::Chat(chat));
        queues.push(Queue::Inbound, &Inbound { item }).await?;
        queues.close().await?;
        let open = sqlx::query("INSERT INTO open_turns VALUES (?, ?)").bind(id.as_str());
        open.bind(signed(message.sequence))
            .execute(write.sql())
            .await?;
        write.commit().await?;

        live.touch();
        live.queued.send_replace(());
        Ok(message)
    }

    pub async fn read_messages(
        self: Arc<Self>,
        id: SessionId,
        mut after: u64,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<Message>>> {
        let live = self.live(&id);
        rows::get(self.store.readers(), &id).await?;
        let key = match &live {
            Some(live) => self.key(live).await?.clone(),
            None => self.fetch_key(&id).await?,
        };
        let mut followed = live
            .filter(|_| follow)
            .map(|live| (live.queued.subscribe(), live));
        Ok(try_stream! {
            loop {
                let items = self.items_after(&id, Queue::Transcript, after).await?;
                for (sequence, sealed) in &items {
                    after = *sequence;
                    yield open(&key, after, sealed)?;
                }
                if !items.is_empty() {
                    continue;
                }
                let Some((queued, live)) = &mut followed else { break };
                // A stop writes its last messages first, so one more pass finds them.
                if live.ended.run_until_cancelled(queued.changed()).await.is_none() {
                    followed = None;
                }
            }
        })
    }

    /// For a session that stopped while the gateway did not have its key.
    pub(super) async fn fail_turns_left_open(&self, id: &SessionId) -> Result<()> {
        let open = sqlx::query("SELECT 1 FROM open_turns WHERE session_id = ?").bind(id.as_str());
        if open.fetch_optional(self.store.readers()).await?.is_none() {
            return Ok(());
        }
        let key = self.fetch_key(id).await?;
        let mut write = self.store.quick().await?;
        fail_open_turns(&mut write, id, &key, "the session stopped").await?;
        write.commit().await
    }

    /// The persona, tools and models that the session has now.
    fn shape_turn(&self, live: &Live) -> inbound::Chat {
        let (grants, session) = (self.changes.grants(), Some(&live.id));
        let persona = match grants
            .setting(&live.group, session, Kind::Persona)
            .map(|held| held.rule())
        {
            Some(Rule::Persona(text)) => text,
            _ => Rule::DEFAULT_PERSONA,
        };
        let (mut tools, mut model_access) = (BTreeSet::new(), Vec::new());
        for held in grants.active(&live.group, session) {
            match held.rule() {
                Rule::EnabledTools(enabled) => tools.extend(enabled.iter().copied()),
                Rule::Model(rule) => model_access.push(ModelAccess {
                    api: rule.api.to_string(),
                    models: rule.models.clone(),
                }),
                _ => {}
            }
        }
        inbound::Chat {
            persona: persona.to_owned(),
            enabled_tools: tools.iter().map(ToString::to_string).collect(),
            model_access,
            ..Default::default()
        }
    }
}

impl Queues<'_> {
    /// Adds a message to the transcript, and returns it with its number and time.
    pub async fn say(&mut self, message: Message) -> Result<Message> {
        let message = Message {
            sequence: self.standing.transcript + 1,
            create_time: time_to_proto(now()),
            ..message
        };
        self.push(Queue::Transcript, &message).await?;
        if message.ends_turn {
            sqlx::query("DELETE FROM open_turns WHERE session_id = ? AND message = ?")
                .bind(self.id.as_str())
                .bind(signed(message.reply_to))
                .execute(self.write.sql())
                .await?;
        }
        Ok(message)
    }

    /// Ends each turn that the agent has not, so that no client waits on it.
    pub async fn fail_open_turns(&mut self, why: &str) -> Result<()> {
        let open =
            sqlx::query_scalar("SELECT message FROM open_turns WHERE session_id = ? ORDER BY 1");
        for reply_to in open
            .bind(self.id.as_str())
            .fetch_all(self.write.sql())
            .await?
        {
            let failure = message(MessageKind::Error, why.to_owned());
            self.say(Message {
                reply_to,
                ends_turn: true,
                ..failure
            })
            .await?;
        }
        Ok(())
    }
}

pub async fn fail_open_turns(
    write: &mut Write,
    id: &SessionId,
    key: &SessionKey,
    why: &str,
) -> Result<()> {
    let mut queues = Queues::open(write, id, key).await?;
    queues.fail_open_turns(why).await?;
    queues.close().await
}

pub fn message(kind: MessageKind, text: String) -> Message {
    Message {
        kind: kind.into(),
        text,
        ..Default::default()
    }
}

pub fn full() -> String {
    let limit = MAX_QUEUED_BYTES >> 20;
    format!("this session's chat has reached {limit} MiB; start a new one with `bulkhead chat`")
}

fn open(key: &SessionKey, sequence: u64, sealed: &[u8]) -> Result<Message> {
    let plain = key.open(Queue::Transcript, sequence, sealed).ok();
    let message = plain.and_then(|plain| Message::decode(&plain[..]).ok());
    message.ok_or(Error::Damaged("this chat"))
}
