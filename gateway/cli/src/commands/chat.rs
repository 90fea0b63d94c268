//! `bulkhead chat`

use std::io::{BufRead, IsTerminal, Read, stdin};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bulkhead_grants::text::excerpt;
use bulkhead_grants::{ChangeId, GroupName, SessionId};
use bulkhead_proto::gateway::v1 as pb;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::session::{self, Runtime, runtime_name};
use super::{App, required};
use crate::client::Client;
use crate::json::{self, Word};
use crate::lookup::Prefix;
use crate::output::{self, BOLD, DIM, PLAIN, Text, YELLOW};
use crate::process::Blocked;
use crate::signals::Signals;
use crate::{exit, terminal};

const MAX_MESSAGE_BYTES: usize = 256 * 1024;
const MAX_ASIDE_CHARS: usize = 400;
/// How much text `--json` holds until the chat ends.
const MAX_TRANSCRIPT_BYTES: usize = 64 << 20;

/// Talk to the built-in agent
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead chat --group dev-agent 'Write a haiku to haiku.txt'
  bulkhead chat --group dev-agent
  bulkhead chat --session 3fa9 'And another'

Replies go to stdout; tools and requests for changes go to stderr. A session that chat started or
resumed is stopped at the end.")]
pub struct Chat {
    /// Start a session of this group
    #[arg(long, short, required_unless_present = "session")]
    group: Option<GroupName>,
    /// Continue this session, resuming it if it has stopped
    #[arg(long, value_name = "ID", conflicts_with = "runtime")]
    session: Option<Prefix>,
    /// Which of the granted models answers
    #[arg(long)]
    model: Option<String>,
    /// What the sandbox runs under [default: the deployment's]
    #[arg(long)]
    runtime: Option<Runtime>,
    /// One message. Without it, each line of stdin is one
    message: Option<String>,
}

impl Chat {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect().await?;
        let mut signals = Signals::catch()?;
        let (id, session, ours) = self.open(&client, &mut signals).await?;
        let runtime = runtime_name(session.runtime());
        let mut banner = Text::default();
        banner
            .line(DIM, format!("Session {id}, under {runtime}."))
            .note();

        let mut blocked = Blocked::new(&client, &id, self.session.map(|_| Timestamp::now()));
        let mut conversation = Conversation {
            client: &client,
            session: &id,
            model: self.model.unwrap_or_default(),
            transcript: app.json.then(Transcript::default),
        };
        let outcome = tokio::select! {
            outcome = signals.or_interrupt(conversation.hold(self.message)) => outcome,
            never = blocked.follow(true) => match never {},
        };
        blocked.finish().await;
        if ours && let Err(error) = signals.or_interrupt(session::stop(&client, &id)).await {
            let why = exit::message(&error);
            output::warning(format!("session {id} may still be running: {why}"));
        }
        let printed = conversation.transcript.map_or(Ok(()), |transcript| {
            output::json(&json!({
                "id": id,
                "runtime": session.runtime().word(),
                "reply": transcript.replies.join("\n"),
                "messages": transcript.messages,
            }))
        });
        outcome.and(printed)
    }

    /// A running session, and whether it is running because of us.
    async fn open(
        &self,
        client: &Client,
        signals: &mut Signals,
    ) -> Result<(SessionId, pb::Session, bool)> {
        let Some(prefix) = &self.session else {
            let group = self.group.as_ref().context("give --group or --session")?;
            let (id, session) = session::create(client, signals, group, self.runtime, None).await?;
            return Ok((id, session, true));
        };
        let reopen = async {
            let id = prefix.session(client).await?;
            let session = session::get(client, &id).await?;
            ensure!(
                self.group
                    .as_ref()
                    .is_none_or(|group| group.as_str() == session.group),
                "session {id} belongs to the group {}; leave out --group",
                session.group
            );
            if session.state() != pb::SessionState::Stopped {
                return Ok((id, session, false));
            }
            let session = session::resume(client, &id, None).await?;
            Ok((id, session, true))
        };
        signals.or_interrupt(reopen).await
    }
}

struct Conversation<'a> {
    client: &'a Client,
    session: &'a SessionId,
    model: String,
    /// Under `--json`, what would have been printed.
    transcript: Option<Transcript>,
}

#[derive(Default)]
struct Transcript {
    messages: Vec<Value>,
    replies: Vec<String>,
    bytes: usize,
}

/// The agent could not answer. The session is still good for another message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct TurnFailed(String);

impl Conversation<'_> {
    async fn hold(&mut self, message: Option<String>) -> Result<()> {
        if let Some(message) = message {
            return self.turn(message).await;
        }
        let (interactive, mut last_failed) = (terminal::can_prompt(), false);
        while let Some(line) = read_line(interactive).await? {
            if line.is_empty() {
                continue;
            }
            last_failed = match self.turn(line).await {
                Err(error) if interactive && error.is::<TurnFailed>() => {
                    output::error(exit::message(&error));
                    true
                }
                outcome => outcome.map(|()| false)?,
            };
        }
        ensure!(!last_failed, "the last message got no answer");
        Ok(())
    }

    async fn turn(&mut self, text: String) -> Result<()> {
        let (mut sessions, session_id) = (self.client.sessions(), self.session.to_string());
        let request = pb::SendMessageRequest {
            session_id: session_id.clone(),
            text,
            model: self.model.clone(),
        };
        let sent = required(sessions.send_message(request).await?.into_inner().message)?;
        self.show(&sent)?;
        let request = pb::ReadMessagesRequest {
            session_id,
            after_sequence: sent.sequence,
            follow: true,
        };
        let mut frames = sessions.read_messages(request).await?.into_inner();
        let mut failure = None;
        while let Some(frame) = frames.message().await? {
            let message = required(frame.message)?;
            if message.reply_to != sent.sequence && message.kind() != pb::MessageKind::Change {
                continue;
            }
            self.show(&message)?;
            let ends_turn = message.ends_turn && message.reply_to == sent.sequence;
            if message.kind() == pb::MessageKind::Error {
                failure = Some(TurnFailed(message.text));
            }
            if ends_turn {
                return failure.map_or(Ok(()), |failure| Err(failure.into()));
            }
        }
        match session::why_stopped(self.client, self.session).await {
            Some(why) => Err(anyhow!(why)),
            None => {
                bail!("the session stopped before the agent answered; see `bulkhead session list`")
            }
        }
    }

    fn show(&mut self, message: &pb::Message) -> Result<()> {
        let is_reply = message.kind() == pb::MessageKind::Agent && !message.text.is_empty();
        if let Some(transcript) = &mut self.transcript {
            let value = json::message(message);
            transcript.bytes += value.to_string().len();
            ensure!(
                transcript.bytes <= MAX_TRANSCRIPT_BYTES,
                "the chat is too long to hold for --json; leave that flag out"
            );
            transcript.messages.push(value);
            transcript
                .replies
                .extend(is_reply.then(|| message.text.clone()));
        } else if is_reply {
            output::prose(message.text.trim_end_matches('\n'))?;
        }

        let (mut aside, text) = (Text::default(), excerpt(&message.text, MAX_ASIDE_CHARS));
        if message.kind() == pb::MessageKind::Tool {
            aside.line(DIM, format!("tool: {text}"));
        } else if message.kind() == pb::MessageKind::Change {
            aside
                .span(YELLOW, "The agent asks for a change: ")
                .line(PLAIN, text);
            if let Ok(id) = message.change_id.parse::<ChangeId>() {
                aside.line(
                    PLAIN,
                    format!("  to review it: bulkhead change approve {id}"),
                );
            }
        }
        aside.note();
        Ok(())
    }
}

/// One trimmed line, or `None` at the end of stdin.
async fn read_line(prompt: bool) -> Result<Option<String>> {
    if prompt {
        Text::default().span(BOLD, "> ").note();
    }
    let line = spawn_blocking(|| {
        let (mut line, limit) = (Vec::new(), MAX_MESSAGE_BYTES as u64 + 1);
        let read = stdin().lock().take(limit).read_until(b'\n', &mut line);
        read.map(|_| line).context("cannot read stdin")
    });
    let line = line.await??;
    if line.is_empty() {
        if stdin().is_terminal() {
            output::note("");
        }
        return Ok(None);
    }
    ensure!(
        line.len() <= MAX_MESSAGE_BYTES,
        "a message is at most {MAX_MESSAGE_BYTES} bytes; shorten it"
    );
    let line = str::from_utf8(&line).context("a message must be UTF-8 text")?;
    Ok(Some(line.trim_start_matches('\u{feff}').trim().to_owned()))
}
