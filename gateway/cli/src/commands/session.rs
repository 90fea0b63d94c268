//! `bulkhead session`, and the steps in a session's life that `run` and `chat` take too.

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use bulkhead_grants::{GroupName, SessionId};
use bulkhead_policy::units::{format_duration, format_size};
use bulkhead_proto::gateway::v1 as pb;
use clap::ArgGroup;
use serde_json::json;

use super::run::CommandOptions;
use super::{App, required, when};
use crate::client::Client;
use crate::json::{self, Word};
use crate::lookup::{self, Prefix};
use crate::output::{self, Text, with_progress};
use crate::signals::{Interrupted, Signals};

/// List, stop, resume and delete sessions
#[derive(clap::Subcommand)]
pub enum Command {
    /// List sessions, newest first
    #[command(after_help = "Example:\n  bulkhead session list --group dev-agent --running")]
    List {
        /// Only this group's
        #[arg(long, short)]
        group: Option<GroupName>,
        /// Only those that are running
        #[arg(long)]
        running: bool,
    },
    /// Show a session's state, image and limits
    #[command(after_help = "Example:\n  bulkhead session show 3fa9")]
    Show {
        /// A session's id, or its start
        id: Prefix,
    },
    /// End a session's sandbox, and keep its disk workspace and its chat
    #[command(after_help = "Example:\n  bulkhead session stop 3fa9")]
    Stop {
        /// A session's id, or its start
        id: Prefix,
    },
    /// Start a new sandbox for a stopped session, under the grants now in force
    #[command(after_help = "\
Examples:
  bulkhead session resume 3fa9
  bulkhead session resume 3fa9 -- claude --continue")]
    #[command(group = ArgGroup::new("for_command")
        .args(["env", "workdir", "tty", "no_tty"])
        .multiple(true)
        .requires("argv"))]
    Resume {
        /// A session's id, or its start
        id: Prefix,
        #[command(flatten)]
        options: CommandOptions,
        /// A main command to start, which `bulkhead attach` joins
        #[arg(value_name = "CMD", trailing_var_arg = true)]
        argv: Vec<String>,
    },
    /// Delete a session with its workspace, and destroy the key to its chat
    #[command(after_help = "Example:\n  bulkhead session rm 3fa9")]
    Rm {
        /// A session's id, or its start
        id: Prefix,
    },
}

impl Command {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect().await?;
        match self {
            Self::List { group, running } => list(app, &client, group, running).await,
            Self::Show { id } => {
                let session = get(&client, &id.session(&client).await?).await?;
                if app.json {
                    return output::json(&json::session(&session));
                }
                describe(&session).print()
            }
            Self::Stop { id } => {
                let id = id.session(&client).await?;
                let session = stop(&client, &id).await?;
                app.report(format!("Stopped session {id}."), json::session(&session))
            }
            Self::Resume { id, options, argv } => {
                let id = id.session(&client).await?;
                let command = (!argv.is_empty()).then(|| options.command(argv));
                let verb = if command.is_some() { "attach" } else { "exec" };
                let session = resume(&client, &id, command).await?;
                let sentence = format!("Resumed session {id}. Use it with `bulkhead {verb} {id}`.");
                app.report(sentence, json::session(&session))
            }
            Self::Rm { id } => {
                let id = id.session(&client).await?;
                delete(&client, &id).await?;
                super::files::forget(&app.home, &id);
                app.report(format!("Deleted session {id}."), json!({ "id": id }))
            }
        }
    }
}

/// What a sandbox runs under, as `--runtime` names it.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Runtime {
    /// The host's kernel; only the demo posture allows it
    Runc,
    /// gVisor
    Runsc,
}

/// Starts a session. A signal meanwhile deletes it again, rather than leave it unclaimed.
pub async fn create(
    client: &Client,
    signals: &mut Signals,
    group: &GroupName,
    runtime: Option<Runtime>,
    command: Option<pb::Command>,
) -> Result<(SessionId, pb::Session)> {
    let runtime = match runtime {
        None => pb::Runtime::Unspecified,
        Some(Runtime::Runc) => pb::Runtime::Runc,
        Some(Runtime::Runsc) => pb::Runtime::Runsc,
    };
    let request = pb::CreateSessionRequest {
        group: group.to_string(),
        runtime: runtime.into(),
        command,
    };
    let mut creation = pin!(with_progress("Starting the sandbox", async {
        let reply = client.sessions().create_session(request).await?;
        let session = required(reply.into_inner().session)?;
        anyhow::Ok((session.id.parse()?, session))
    }));
    let signal = tokio::select! {
        created = &mut creation => return created,
        signal = signals.next() => signal,
    };
    output::note("Removing the new session. Interrupt again to leave it.");
    let undo = async { delete(client, &creation.await?.0).await };
    signals.or_interrupt(undo).await?;
    Err(Interrupted(signal).into())
}

pub async fn get(client: &Client, id: &SessionId) -> Result<pb::Session> {
    let request = pb::GetSessionRequest { id: id.to_string() };
    let reply = client.sessions().get_session(request).await?;
    required(reply.into_inner().session)
}

pub async fn stop(client: &Client, id: &SessionId) -> Result<pb::Session> {
    let request = pb::StopSessionRequest { id: id.to_string() };
    let reply = with_progress("Stopping", client.sessions().stop_session(request)).await?;
    required(reply.into_inner().session)
}

pub async fn resume(
    client: &Client,
    id: &SessionId,
    command: Option<pb::Command>,
) -> Result<pb::Session> {
    let id = id.to_string();
    let request = pb::ResumeSessionRequest { id, command };
    let reply = with_progress("Resuming", client.sessions().resume_session(request)).await?;
    required(reply.into_inner().session)
}

pub async fn delete(client: &Client, id: &SessionId) -> Result<()> {
    let request = pb::DeleteSessionRequest { id: id.to_string() };
    with_progress("Deleting", client.sessions().delete_session(request)).await?;
    Ok(())
}

/// Why a session has stopped, if it has and the reason is news.
pub async fn why_stopped(client: &Client, id: &SessionId) -> Option<String> {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let session = tokio::time::timeout(TIMEOUT, get(client, id))
        .await
        .ok()?
        .ok()?;
    let raise = |what: &str, key: &str| {
        format!(
            "{what}; raise `{key}` with `bulkhead change submit --kind limits --group {}`",
            session.group
        )
    };
    let why = match session.stop_reason() {
        pb::StopReason::Unspecified | pb::StopReason::Exited => return None,
        pb::StopReason::Requested => "was stopped by an operator".to_owned(),
        pb::StopReason::OutOfMemory => raise("ran out of memory", "memory"),
        pb::StopReason::Lifetime => raise("reached the end of its lifetime", "lifetime"),
        pb::StopReason::Idle => raise("was idle for too long", "idle"),
        pb::StopReason::DiskLimit => raise("went past its disk limit", "disk"),
        pb::StopReason::Revoked => {
            "lost a grant that it was built from; see `bulkhead grant list --all`".to_owned()
        }
        pb::StopReason::Lost => {
            format!("lost its sandbox; start another with `bulkhead session resume {id}`")
        }
    };
    Some(format!("session {id} {why}"))
}

pub fn runtime_name(runtime: pb::Runtime) -> &'static str {
    match runtime {
        pb::Runtime::Runsc => "runsc (gVisor)",
        pb::Runtime::Runc => "runc (the host's kernel)",
        pb::Runtime::Unspecified => "no known runtime",
    }
}

async fn list(app: &App, client: &Client, group: Option<GroupName>, running: bool) -> Result<()> {
    let mut filter = pb::ListSessionsRequest {
        group: lookup::filter(group.as_ref()),
        ..Default::default()
    };
    if running {
        filter.set_state(pb::SessionState::Running);
    }
    let sessions = lookup::sessions(client, filter).await?;
    if app.json {
        return output::json(&sessions.iter().map(json::session).collect());
    }
    let header = [
        "ID",
        "GROUP",
        "STATE",
        "RUNTIME",
        "WORKSPACE",
        "CREATED",
        "COMMAND",
    ];
    let rows = sessions.iter().map(|session| {
        [
            session.id.clone(),
            session.group.clone(),
            state(session),
            session.runtime().text(),
            session.workspace().text(),
            when::roughly(session.create_time),
            session.program.clone(),
        ]
    });
    output::table(header, rows, "No sessions.")
}

fn state(session: &pb::Session) -> String {
    let state = session.state().text();
    match (session.stop_reason(), session.exit) {
        (pb::StopReason::Unspecified, _) => state,
        (pb::StopReason::Exited, Some(exit)) => format!("{state} (exited {})", exit.code),
        (reason, _) => format!("{state} ({})", reason.text().replace('_', " ")),
    }
}

fn describe(session: &pb::Session) -> Text {
    let mut text = Text::default();
    text.field("Session", &session.id)
        .field("Group", &session.group)
        .field("State", state(session))
        .field("Runtime", runtime_name(session.runtime()))
        .field("Workspace", session.workspace().text())
        .field("Image", &session.image)
        .field("Image id", &session.image_id)
        .field("Command", &session.program)
        .field("Started by", &session.created_by)
        .field("Created", when::exact(session.create_time))
        .field("Stopped", when::exact(session.stop_time));
    if let Some(limits) = session.limits {
        let span = |span: Option<prost_types::Duration>| {
            let span = span.and_then(|span| span.try_into().ok());
            span.map(format_duration).unwrap_or_default()
        };
        text.field("Memory", format_size(limits.memory_bytes))
            .field("Disk", format_size(limits.disk_bytes))
            .field("CPUs", f64::from(limits.millicpus) / 1000.0)
            .field("Processes", limits.processes)
            .field("Lifetime", span(limits.lifetime))
            .field("Idle limit", span(limits.idle));
    }
    text
}
