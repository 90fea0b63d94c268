//! Relaying commands between a client and the guest.

use std::sync::Arc;

use async_stream::{stream, try_stream};
use bulkhead_grants::{OperatorName, SessionId};
use bulkhead_proto::gateway::v1::process_output::Event;
use bulkhead_proto::gateway::v1::{Command, ExitStatus, ProcessInput, ProcessOutput};
use bulkhead_proto::guest::v1::run_request::Frame;
use bulkhead_proto::guest::v1::{LeaveRequest, RunRequest, RunResponse};
use futures::{Stream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::Sessions;
use super::control::{REPLY_TIMEOUT, blame};
use super::live::{Live, MAX_COMMANDS};
use super::rows::{self, Row};
use crate::audit::Record;
use crate::error::{Error, Result, cut};
use crate::store::Write;

const MAX_PROGRAM_BYTES: usize = 128;

/// What a client wants to be connected to.
pub enum Run {
    /// A command that is killed if its client goes.
    Command(Command),
    Main {
        command: Command,
        delete_session_on_exit: bool,
    },
    Attach,
}

/// One client's place in a session, until it has the exit status or goes.
struct Client {
    sessions: Arc<Sessions>,
    live: Arc<Live>,
    role: Role,
    /// What the guest knows its call by, until it has the exit status.
    call_id: Option<u64>,
    gone: CancellationToken,
    _place: OwnedSemaphorePermit,
}

enum Role {
    /// Holds the record of the command's end, until that is written.
    Command(Option<Box<Record>>),
    Main {
        deletes: bool,
    },
}

impl Sessions {
    /// Connects a client to a command. The output ends with the exit status, or with an error.
    pub async fn run(
        self: Arc<Self>,
        by: OperatorName,
        id: SessionId,
        run: Run,
        input: impl Stream<Item = Result<ProcessInput>> + Send + 'static,
    ) -> Result<impl Stream<Item = Result<ProcessOutput>>> {
        let live = self.running(&id).await?;
        live.touch();
        let (client, first) = self.admit(&by, &live, run).await?;

        let (refuse, refused) = mpsc::channel(1);
        let requests = forward(live.clone(), first, input, refuse);
        let requests = requests.take_until(client.gone.clone().cancelled_owned());
        let call = async { live.connected().await.run(requests).await };
        let output = self.guest_reply(&live, call).await?;
        Ok(relay(client, output, refused))
    }

    /// Records a command before it starts.
    async fn admit(
        self: &Arc<Self>,
        by: &OperatorName,
        live: &Arc<Live>,
        run: Run,
    ) -> Result<(Client, RunRequest)> {
        let place = live.commands.clone().try_acquire_owned().map_err(|_| {
            Error::Exhausted(format!(
                "a session has at most {MAX_COMMANDS} commands at once; let one end"
            ))
        })?;
        let started = async |command: &Command, main: bool| {
            let mut write = self.store.quick().await?;
            let mut row = rows::get(write.sql(), &live.id).await?;
            row.require_running()?;
            note_start(&mut write, &mut row, by, command, main).await?;
            row.save(&mut write).await?;
            write.commit().await.map(|()| row)
        };
        let (role, first) = match run {
            Run::Command(command) => {
                let end = started(&command, false)
                    .await?
                    .record("command.exited")
                    .by(by);
                let end = end
                    .detail("program", program(&command))
                    .detail("main", false);
                (Role::Command(Some(end.into())), Frame::Start(command))
            }
            Run::Main {
                command,
                delete_session_on_exit: deletes,
            } => {
                started(&command, true).await?;
                (Role::Main { deletes }, Frame::StartMain(command))
            }
            Run::Attach => (Role::Main { deletes: false }, Frame::AttachMain(true)),
        };
        if let Role::Main { .. } = role {
            live.main.send_modify(|main| main.clients += 1);
        }
        let call_id = u64::from_le_bytes(bulkhead_grants::random());
        let client = Client {
            sessions: self.clone(),
            live: live.clone(),
            role,
            call_id: Some(call_id),
            gone: CancellationToken::new(),
            _place: place,
        };
        let frame = Some(first);
        Ok((client, RunRequest { frame, call_id }))
    }

    async fn note_end(self: Arc<Self>, mut record: Record) -> Result<()> {
        record.time = jiff::Timestamp::now();
        let mut write = self.store.quick().await?;
        write.audit(record).await?;
        write.commit().await
    }
}

/// The guest's connection drives this, so input flows even while the client reads nothing.
fn forward(
    live: Arc<Live>,
    first: RunRequest,
    input: impl Stream<Item = Result<ProcessInput>>,
    refuse: mpsc::Sender<Error>,
) -> impl Stream<Item = RunRequest> {
    stream! {
        yield first;
        for await input in input {
            live.touch();
            match input {
                Ok(input) => yield RunRequest { frame: Some(Frame::Input(input)), call_id: 0 },
                Err(error) => {
                    let _ = refuse.try_send(error);
                    break;
                }
            }
        }
    }
}

fn relay(
    client: Client,
    mut output: Streaming<RunResponse>,
    mut refused: mpsc::Receiver<Error>,
) -> impl Stream<Item = Result<ProcessOutput>> {
    try_stream! {
        let live = client.live.clone();
        let exit = loop {
            let frame = tokio::select! {
                biased;
                Some(error) = refused.recv() => Err(error),
                frame = next_event(&live, &mut output) => frame,
            };
            live.touch();
            match frame? {
                Event::Exit(exit) => break exit,
                event => yield ProcessOutput { event: Some(event) },
            }
        };
        client.finish(exit).await;
        yield ProcessOutput { event: Some(Event::Exit(exit)) };
    }
}

/// The end of a session closes its connection, so this never waits past that.
async fn next_event(live: &Live, output: &mut Streaming<RunResponse>) -> Result<Event> {
    match output.message().await {
        Ok(Some(RunResponse {
            output: Some(ProcessOutput { event: Some(event) }),
        })) => Ok(event),
        Ok(_) => Err(blame(live, None).await),
        Err(status) => Err(blame(live, Some(status)).await),
    }
}

impl Client {
    /// Returns once the command's end is on record: for the main one, once the session's is.
    async fn finish(mut self, exit: ExitStatus) {
        self.call_id = None;
        match &mut self.role {
            Role::Command(end) => {
                let Some(end) = end.take() else { return };
                let noting = self.sessions.clone().note_end(exited(*end, exit));
                if let Err(error) = self.sessions.tasks.finish(noting).await {
                    tracing::warn!(?error, "cannot record a command's end");
                }
            }
            Role::Main { deletes } => {
                let live = self.live.clone();
                live.main.send_modify(|main| {
                    main.exit = Some(exit);
                    main.delivered = true;
                    main.delete |= *deletes;
                });
                drop(self);
                live.ended.cancelled().await;
            }
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.gone.cancel();
        if let Some((call_id, mut guest)) = self.call_id.zip(self.live.guest.borrow().clone()) {
            self.sessions.tasks.background(async move {
                let _ = tokio::time::timeout(REPLY_TIMEOUT, guest.leave(LeaveRequest { call_id }))
                    .await;
            });
        }
        match &mut self.role {
            Role::Main { .. } => self.live.main.send_modify(|main| main.clients -= 1),
            Role::Command(end) => {
                if let Some(end) = end.take() {
                    let noting = self.sessions.clone().note_end(end.detail("cut_off", true));
                    drop(self.sessions.tasks.finish(noting));
                }
            }
        }
    }
}

/// Audits a command's start, and notes a main command in `row`, which the caller saves.
pub(super) async fn note_start(
    write: &mut Write,
    row: &mut Row,
    by: &OperatorName,
    command: &Command,
    main: bool,
) -> Result<()> {
    if main && row.session.program.is_empty() {
        row.session.program = program(command).to_owned();
    }
    let record = row.record("command.started").by(by);
    write
        .audit(
            record
                .detail("program", program(command))
                .detail("main", main),
        )
        .await
}

pub(super) fn exited(record: Record, exit: ExitStatus) -> Record {
    record
        .detail("code", exit.code)
        .detail("signal", exit.signal)
}

/// All that is kept of a command. Its arguments may hold a prompt, and so may its first word's
/// tail, when a whole command line was quoted by mistake.
fn program(command: &Command) -> &str {
    let first = command
        .argv
        .first()
        .and_then(|first| first.split_whitespace().next());
    cut(first.unwrap_or_default(), MAX_PROGRAM_BYTES)
}
