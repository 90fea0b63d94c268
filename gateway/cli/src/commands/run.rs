//! `bulkhead run`, `exec` and `attach`

use std::collections::BTreeMap;
use std::io::{IsTerminal, stderr, stdin, stdout};

use anyhow::{Result, anyhow};
use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::gateway::v1 as pb;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use jiff::Timestamp;
use pb::{attach_request, exec_request};

use super::App;
use super::files::{CopyIn, Source};
use super::session::{self, Runtime};
use crate::client::Client;
use crate::lookup::Prefix;
use crate::process::{Blocked, Ending, Relay, Streams};
use crate::signals::{self, Interrupted, Signals};
use crate::{exit, json, output, terminal};

const KILL: u32 = 9;

/// Run a command in a new sandbox
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead run --group dev-agent -- python3 -V
  bulkhead run --group dev-agent --rm -e LANG=C -- sort < names.txt
  bulkhead run --group claude -C . -- claude
  bulkhead run --group claude --detach --tty -- claude

It exits with the command's status, or with 125 if Bulkhead failed. On a terminal, Ctrl-] then d
detaches and leaves the command running.")]
pub struct Run {
    /// The group whose grants the sandbox gets
    #[arg(long, short)]
    group: GroupName,
    /// Print the session's id, and leave the command running
    #[arg(long, short)]
    detach: bool,
    /// Delete the session when the command ends, even if it has a disk workspace
    #[arg(long, conflicts_with = "detach")]
    rm: bool,
    /// What the sandbox runs under [default: the deployment's]
    #[arg(long)]
    runtime: Option<Runtime>,
    #[command(flatten)]
    copy: CopyIn,
    #[command(flatten)]
    options: CommandOptions,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    argv: Vec<String>,
}

/// Run another command in a running session
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead exec 3fa9 -- git status
  bulkhead exec 3fa9 --workdir /tmp -- sh

It exits with the command's status, or with 125 if Bulkhead failed.")]
pub struct Exec {
    /// A session's id, or its start
    id: Prefix,
    #[command(flatten)]
    options: CommandOptions,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    argv: Vec<String>,
}

/// Join a session's main command, beginning with its recent output
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  bulkhead attach 3fa9

It exits with the command's status, or with 125 if Bulkhead failed. On a terminal, Ctrl-] then d
detaches and leaves the command running.")]
pub struct Attach {
    /// A session's id, or its start
    id: Prefix,
    /// Close the command's stdin when ours ends
    #[arg(long)]
    close_stdin: bool,
}

#[derive(clap::Args)]
pub struct CommandOptions {
    /// Set a variable. The agent can read it, so use `bulkhead secret` for keys
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// The directory to start in [default: the workspace]
    #[arg(long, short, value_name = "DIR")]
    workdir: Option<String>,
    /// Give the command a terminal [default: if stdin and stdout are terminals]
    #[arg(long, short, overrides_with = "no_tty")]
    tty: bool,
    /// Give it plain pipes
    #[arg(long)]
    no_tty: bool,
}

impl Run {
    pub async fn run(self, app: &App) -> Result<u8> {
        let client = app.connect().await?;
        if let Some(source) = self.copy.source(&app.home)? {
            return self.run_on(&source, app, &client).await;
        }
        let mut signals = Signals::catch()?;
        let command = self.options.command(self.argv);
        let detached = self.detach.then(|| command.clone());
        let (id, session) =
            session::create(&client, &mut signals, &self.group, self.runtime, detached).await?;
        if self.detach {
            app.report(id, json::session(&session))?;
            return Ok(0);
        }

        let stream_client = connect_for_stream(app, &client, &id).await?;
        let disposable = self.rm || session.workspace() == pb::Workspace::Scratch;
        let start = exec_request::Start {
            session_id: id.to_string(),
            command: Some(command),
            main: true,
            delete_session_on_exit: disposable,
        };
        let mut relay = Relay::new(&mut signals, Blocked::new(&client, &id, None));
        let ending = exec(&stream_client, &mut relay, start).await;
        let unused = !relay.has_started();
        let abandoned = matches!(ending, Ok(Ending::Abandoned(_)));
        let exited = matches!(ending, Ok(Ending::Exited(_)));
        let status = conclude(&client, &id, &relay, ending, true).await;

        let tidied = if unused || (abandoned && disposable) {
            signals.or_interrupt(session::delete(&client, &id)).await
        } else if abandoned {
            signals
                .or_interrupt(session::stop(&client, &id))
                .await
                .map(drop)
        } else {
            Ok(())
        };
        if let Err(error) = tidied {
            let why = exit::message(&error);
            output::warning(format!("session {id} is left behind: {why}"));
        } else if exited && !disposable && stderr().is_terminal() {
            output::note(format!(
                "Session {id} keeps its workspace until `bulkhead session rm {id}`."
            ));
        }
        status
    }

    /// With `-C` the command starts after the copy, and the session outlives it.
    async fn run_on(self, source: &Source, app: &App, client: &Client) -> Result<u8> {
        let mut signals = Signals::catch()?;
        let (id, session) =
            session::create(client, &mut signals, &self.group, self.runtime, None).await?;
        let stream_client = &connect_for_stream(app, client, &id).await?;
        let start = exec_request::Start {
            session_id: id.to_string(),
            command: Some(self.options.command(self.argv)),
            // The end of a main command would take a scratch workspace with it.
            main: self.detach || session.workspace() == pb::Workspace::Disk,
            delete_session_on_exit: false,
        };
        let copying = source.copy(stream_client, &session, self.detach);
        if let Err(error) = signals.or_interrupt(copying).await {
            let _ = signals.or_interrupt(source.discard(client, &id)).await;
            return Err(error);
        }
        if self.detach {
            signals.or_interrupt(start_and_leave(client, start)).await?;
            app.report(&id, json::session(&session::get(client, &id).await?))?;
            Source::say_what_next(&id);
            return Ok(0);
        }

        let is_main = start.main;
        let mut relay = Relay::new(&mut signals, Blocked::new(client, &id, None));
        let ending = exec(stream_client, &mut relay, start).await;
        let abandoned = matches!(ending, Ok(Ending::Abandoned(_)));
        let runs_on = is_main && matches!(ending, Ok(Ending::Detached) | Err(_));
        let status = conclude(client, &id, &relay, ending, is_main).await;
        let finishing = async {
            if abandoned && is_main {
                session::stop(client, &id).await?;
            }
            source.finish(client, &session, self.rm && !runs_on).await
        };
        if let Err(error) = signals.or_interrupt(finishing).await {
            let why = exit::message(&error);
            output::warning(format!("session {id} is left as it is: {why}"));
        }
        status
    }
}

impl Exec {
    pub async fn run(self, app: &App) -> Result<u8> {
        let (client, stream_client) = connect_twice(app).await?;
        let id = self.id.session(&client).await?;
        let start = exec_request::Start {
            session_id: id.to_string(),
            command: Some(self.options.command(self.argv)),
            ..Default::default()
        };
        let blocked = Blocked::new(&client, &id, Some(Timestamp::now()));
        let mut signals = Signals::catch()?;
        let mut relay = Relay::new(&mut signals, blocked);
        let ending = exec(&stream_client, &mut relay, start).await;
        conclude(&client, &id, &relay, ending, false).await
    }
}

impl Attach {
    pub async fn run(self, app: &App) -> Result<u8> {
        let (client, stream_client) = connect_twice(app).await?;
        let id = self.id.session(&client).await?;
        let streams = Streams {
            terminal: stdin().is_terminal() && stdout().is_terminal(),
            close_stdin: self.close_stdin,
        };
        let blocked = Blocked::new(&client, &id, Some(Timestamp::now()));
        let (mut sessions, first) = (stream_client.sessions(), id.to_string());
        let mut signals = Signals::catch()?;
        let mut relay = Relay::new(&mut signals, blocked);
        let ending = relay
            .run(streams, |inputs| {
                let frames = stream::iter([attach_request::Frame::SessionId(first)])
                    .chain(inputs.map(attach_request::Frame::Input))
                    .map(|frame| pb::AttachRequest { frame: Some(frame) });
                let replies = sessions.attach(frames).map_ok(tonic::Response::into_inner);
                replies.try_flatten_stream().map_ok(|reply| reply.output)
            })
            .await;
        conclude(&client, &id, &relay, ending, true).await
    }
}

impl CommandOptions {
    pub fn command(self, argv: Vec<String>) -> pb::Command {
        let interactive = stdin().is_terminal() && stdout().is_terminal();
        let on_terminal = self.tty || (interactive && !self.no_tty);
        let mut env = BTreeMap::new();
        if on_terminal {
            let term = std::env::var("TERM").unwrap_or_else(|_| "xterm".to_owned());
            env.insert("TERM".to_owned(), term);
        }
        env.extend(self.env);
        pb::Command {
            argv,
            env,
            working_directory: self.workdir.unwrap_or_default(),
            terminal: on_terminal.then(terminal::size),
        }
    }
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, value) = pair.ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// A command's stream gets a connection to itself. Stdin that it leaves unread fills the
/// connection's flow-control window, and would hold up every other call, even the one to stop it.
async fn connect_twice(app: &App) -> Result<(Client, Client)> {
    tokio::try_join!(app.connect(), app.connect())
}

/// As [`connect_twice`], but only once the new session is there: the gateway closes a connection
/// that shows no token for as long as a slow start can take.
async fn connect_for_stream(app: &App, client: &Client, id: &SessionId) -> Result<Client> {
    let connected = app.connect().await;
    if connected.is_err() {
        let _ = session::delete(client, id).await;
    }
    connected
}

async fn exec(
    client: &Client,
    relay: &mut Relay<'_>,
    start: exec_request::Start,
) -> Result<Ending> {
    let command = start.command.as_ref();
    let streams = Streams {
        terminal: command.is_some_and(|command| command.terminal.is_some()),
        close_stdin: true,
    };
    let mut sessions = client.sessions();
    relay
        .run(streams, |inputs| {
            let frames = stream::iter([exec_request::Frame::Start(start)])
                .chain(inputs.map(exec_request::Frame::Input))
                .map(|frame| pb::ExecRequest { frame: Some(frame) });
            let replies = sessions.exec(frames).map_ok(tonic::Response::into_inner);
            replies.try_flatten_stream().map_ok(|reply| reply.output)
        })
        .await
}

/// The request stream is left open, as its end would close the command's stdin.
async fn start_and_leave(client: &Client, start: exec_request::Start) -> Result<()> {
    let frame = Some(exec_request::Frame::Start(start));
    let frames = stream::iter([pb::ExecRequest { frame }]).chain(stream::pending());
    let mut replies = client.sessions().exec(frames).await?.into_inner();
    super::required(replies.message().await?).map(drop)
}

/// Says what the command's own output cannot, and returns the exit status.
async fn conclude(
    client: &Client,
    id: &SessionId,
    relay: &Relay<'_>,
    ending: Result<Ending>,
    is_main: bool,
) -> Result<u8> {
    match ending {
        Ok(Ending::Exited(status)) => {
            // The sandbox has already said so if it ran out of memory.
            if status.signal == KILL
                && !status.out_of_memory
                && let Some(why) = session::why_stopped(client, id).await
            {
                output::warning(why);
            }
            // Out of range, a cast could turn a failure into 0.
            Ok(u8::try_from(status.code).unwrap_or(u8::MAX))
        }
        Ok(Ending::Detached) if is_main => {
            output::note(format!("Detached. Return with `bulkhead attach {id}`."));
            Ok(0)
        }
        Ok(Ending::Detached) => Err(Interrupted(signals::HANG_UP).into()),
        Ok(Ending::Abandoned(signal)) => Err(Interrupted(signal).into()),
        Err(error) if error.is::<Interrupted>() || !relay.has_started() => Err(error),
        Err(error) => {
            let why = session::why_stopped(client, id).await;
            Err(why.map_or(error, |why| anyhow!(why)))
        }
    }
}
