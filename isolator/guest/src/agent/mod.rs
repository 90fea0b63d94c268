//! The built-in agent: a tool loop that answers one chat message at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bulkhead_proto::gateway::v1::MessageKind;
use bulkhead_proto::guest::v1::inbound::Chat;
use bulkhead_proto::guest::v1::outbound::Reply;
use tokio::sync::mpsc;

use self::conversation::Conversation;
use self::model::Chooser;
use self::tools::Toolbox;
use crate::queues::{Delivery, Queues};

mod conversation;
mod files;
mod http;
mod model;
mod tools;

/// How many times one turn may call the model.
const MAX_STEPS: usize = 32;
/// How many tools the model may call at once.
const MAX_CALLS: usize = 32;
const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_TOOL_LINE_BYTES: usize = 300;
/// How much of the earlier turns the model is shown. The oldest go first.
const MAX_HISTORY_BYTES: usize = 128 << 10;

const EARLIER_ANSWER: &str = "(This was handled before the sandbox restarted.)";

pub async fn run(mut deliveries: mpsc::Receiver<Delivery>, queues: Arc<Queues>) {
    let mut agent = Agent {
        queues,
        history: VecDeque::new(),
        chooser: Chooser::default(),
    };
    while let Some(delivery) = deliveries.recv().await {
        match delivery {
            Delivery::History(chat) => agent.remember(chat.text, EARLIER_ANSWER.into()),
            Delivery::New(chat) => agent.take_turn(chat).await,
        }
    }
}

struct Agent {
    queues: Arc<Queues>,
    history: VecDeque<PastTurn>,
    chooser: Chooser,
}

/// Only the words are kept, so that the next turn may use another API or other tools.
struct PastTurn {
    question: String,
    answer: String,
}

impl Agent {
    /// The one place that ends a turn, however it went.
    async fn take_turn(&mut self, chat: Chat) {
        let (kind, text, remembered) = match self.answer(&chat).await {
            Ok(text) => (MessageKind::Agent, text.clone(), text),
            Err(error) => {
                self.chooser = Chooser::default();
                let remembered = format!("(This turn failed: {error:#})");
                (MessageKind::Error, format!("{error:#}"), remembered)
            }
        };
        let last = Reply {
            ends_turn: true,
            ..reply(&chat, kind, text)
        };
        self.queues.reply(last).await;
        self.remember(chat.text, clip(remembered, MAX_REPLY_BYTES));
    }

    async fn answer(&mut self, chat: &Chat) -> Result<String> {
        let model = self.chooser.choose(chat).await?;
        let toolbox = Toolbox::new(chat, &self.queues);
        let mut conversation = Conversation::new(model, &chat.persona, toolbox.offered());
        for turn in &self.history {
            conversation.say("user", &turn.question);
            conversation.say("assistant", &turn.answer);
        }
        conversation.say("user", &chat.text);

        for _ in 0..MAX_STEPS {
            let step = conversation.step().await?;
            let has_text = !step.text.trim().is_empty();
            if step.calls.is_empty() {
                return Ok(if has_text {
                    step.text
                } else {
                    "(The model said nothing.)".into()
                });
            }
            ensure!(
                step.calls.len() <= MAX_CALLS,
                "the model called more than {MAX_CALLS} tools at once"
            );
            if has_text {
                self.queues
                    .reply(reply(chat, MessageKind::Agent, step.text))
                    .await;
            }
            let mut results = Vec::new();
            for call in step.calls {
                let result = toolbox.run(&call).await;
                let line = clip(tools::describe(&call, &result), MAX_TOOL_LINE_BYTES);
                self.queues
                    .reply(reply(chat, MessageKind::Tool, line))
                    .await;
                results.push((call, result));
            }
            conversation.report(results);
        }
        bail!("the agent stopped after {MAX_STEPS} steps; send another message to go on")
    }

    fn remember(&mut self, question: String, answer: String) {
        self.history.push_back(PastTurn { question, answer });
        let size = |turn: &PastTurn| turn.question.len() + turn.answer.len();
        let mut total: usize = self.history.iter().map(size).sum();
        while total > MAX_HISTORY_BYTES
            && let Some(oldest) = self.history.pop_front()
        {
            total -= size(&oldest);
        }
    }
}

fn reply(chat: &Chat, kind: MessageKind, text: String) -> Reply {
    Reply {
        reply_to: chat.message_sequence,
        kind: kind.into(),
        text: clip(text, MAX_REPLY_BYTES),
        ends_turn: false,
    }
}

/// Cuts text to at most `limit` bytes, and says so.
fn clip(mut text: String, limit: usize) -> String {
    const MARK: &str = "… [cut]";
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - MARK.len()));
        text.push_str(MARK);
    }
    text
}
