//! `SessionService`.

use std::time::{Duration, Instant};

use async_stream::try_stream;
use bulkhead_proto::gateway::v1::session_service_server::SessionService;
use bulkhead_proto::gateway::v1::{self as pb, attach_request, exec_request, process_input};
use futures::Stream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Status, Streaming};

use super::{Api, Frames, Reply, choice, id_prefix, open, optional, parse, reply, stream};
use crate::error::{Error, Result};
use crate::metrics;
use crate::page::Page;
use crate::port::Caller;
use crate::sessions::{Filter, Launch, Run};

const FIRST_FRAME_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STDIN_BYTES: usize = 1 << 20;

#[tonic::async_trait]
impl SessionService for Api {
    type ExecStream = Frames<pb::ExecResponse>;
    type AttachStream = Frames<pb::AttachResponse>;
    type ReadMessagesStream = Frames<pb::ReadMessagesResponse>;

    async fn create_session(
        &self,
        request: Request<pb::CreateSessionRequest>,
    ) -> Reply<pb::CreateSessionResponse> {
        let (caller, request) = open(request)?;
        let runtime = choice("runtime", request.runtime)?.unwrap_or_default();
        let (launch, _on_hang_up) = launch(caller, request.command)?;
        let began = Instant::now();
        let create = self
            .sessions
            .clone()
            .create(parse(&request.group)?, runtime, launch);
        let session = self.tasks.finish(create).await?;
        metrics::note_start(&session, began.elapsed());
        let session = Some(session);
        reply(pb::CreateSessionResponse { session })
    }

    async fn get_session(
        &self,
        request: Request<pb::GetSessionRequest>,
    ) -> Reply<pb::GetSessionResponse> {
        let session = Some(self.sessions.get(&parse(&request.get_ref().id)?).await?);
        reply(pb::GetSessionResponse { session })
    }

    async fn list_sessions(
        &self,
        request: Request<pb::ListSessionsRequest>,
    ) -> Reply<pb::ListSessionsResponse> {
        let request = request.into_inner();
        let filter = Filter {
            group: optional(&request.group)?,
            state: choice("state", request.state)?,
            id_prefix: id_prefix(&request.id_prefix)?,
        };
        let page = Page::parse(request.page_size, &request.page_token)?;
        let (sessions, next_page_token) = self.sessions.list(&filter, &page).await?;
        reply(pb::ListSessionsResponse {
            sessions,
            next_page_token,
        })
    }

    async fn stop_session(
        &self,
        request: Request<pb::StopSessionRequest>,
    ) -> Reply<pb::StopSessionResponse> {
        let (caller, request) = open(request)?;
        let stop = self.sessions.clone().stop(caller.name, parse(&request.id)?);
        let session = Some(self.tasks.finish(stop).await?);
        reply(pb::StopSessionResponse { session })
    }

    async fn resume_session(
        &self,
        request: Request<pb::ResumeSessionRequest>,
    ) -> Reply<pb::ResumeSessionResponse> {
        let (caller, request) = open(request)?;
        let (launch, _on_hang_up) = launch(caller, request.command)?;
        let resume = self.sessions.clone().resume(parse(&request.id)?, launch);
        let session = Some(self.tasks.finish(resume).await?);
        reply(pb::ResumeSessionResponse { session })
    }

    async fn delete_session(
        &self,
        request: Request<pb::DeleteSessionRequest>,
    ) -> Reply<pb::DeleteSessionResponse> {
        let (caller, request) = open(request)?;
        let delete = self
            .sessions
            .clone()
            .delete(caller.name, parse(&request.id)?);
        self.tasks.finish(delete).await?;
        reply(pb::DeleteSessionResponse {})
    }

    async fn exec(&self, request: Request<Streaming<pb::ExecRequest>>) -> Reply<Self::ExecStream> {
        let (caller, mut frames) = open(request)?;
        let Some(exec_request::Frame::Start(start)) = first(&mut frames).await?.frame else {
            return Err(Error::invalid("the first frame must be `start`").into());
        };
        let command = check(start.command.unwrap_or_default())?;
        let run = match (start.main, start.delete_session_on_exit) {
            (true, delete_session_on_exit) => Run::Main {
                command,
                delete_session_on_exit,
            },
            (false, false) => Run::Command(command),
            (false, true) => {
                return Err(Error::invalid("`delete_session_on_exit` needs `main`").into());
            }
        };
        let input = input(frames, true, |request| match request.frame? {
            exec_request::Frame::Input(input) => Some(input),
            exec_request::Frame::Start(_) => None,
        });
        let output = self
            .sessions
            .clone()
            .run(caller.name, parse(&start.session_id)?, run, input);
        stream(output.await?, |output| pb::ExecResponse {
            output: Some(output),
        })
    }

    async fn attach(
        &self,
        request: Request<Streaming<pb::AttachRequest>>,
    ) -> Reply<Self::AttachStream> {
        let (caller, mut frames) = open(request)?;
        let Some(attach_request::Frame::SessionId(id)) = first(&mut frames).await?.frame else {
            return Err(Error::invalid("the first frame must be `session_id`").into());
        };
        let input = input(frames, false, |request| match request.frame? {
            attach_request::Frame::Input(input) => Some(input),
            attach_request::Frame::SessionId(_) => None,
        });
        let output = self
            .sessions
            .clone()
            .run(caller.name, parse(&id)?, Run::Attach, input);
        stream(output.await?, |output| pb::AttachResponse {
            output: Some(output),
        })
    }

    async fn send_message(
        &self,
        request: Request<pb::SendMessageRequest>,
    ) -> Reply<pb::SendMessageResponse> {
        let pb::SendMessageRequest {
            session_id,
            text,
            model,
        } = request.into_inner();
        let send = self
            .sessions
            .clone()
            .send_message(parse(&session_id)?, text, model);
        let message = Some(self.tasks.finish(send).await?);
        reply(pb::SendMessageResponse { message })
    }

    async fn read_messages(
        &self,
        request: Request<pb::ReadMessagesRequest>,
    ) -> Reply<Self::ReadMessagesStream> {
        let pb::ReadMessagesRequest {
            session_id,
            after_sequence,
            follow,
        } = request.into_inner();
        let messages =
            self.sessions
                .clone()
                .read_messages(parse(&session_id)?, after_sequence, follow);
        stream(messages.await?, |message| pb::ReadMessagesResponse {
            message: Some(message),
        })
    }
}

/// A caller who hangs up drops the guard, and the start is undone.
fn launch(caller: Caller, command: Option<pb::Command>) -> Result<(Launch, DropGuard)> {
    let launch = Launch {
        by: caller.name,
        command: command.map(check).transpose()?,
        hung_up: CancellationToken::new(),
    };
    let guard = launch.hung_up.clone().drop_guard();
    Ok((launch, guard))
}

fn check(command: pb::Command) -> Result<pb::Command> {
    if command
        .argv
        .first()
        .is_none_or(|program| program.trim().is_empty())
    {
        return Err(Error::invalid(
            "a command needs a program; put it first in `argv`",
        ));
    }
    Ok(command)
}

pub(super) async fn first<T: Default>(frames: &mut Streaming<T>) -> Result<T, Status> {
    let frame = tokio::time::timeout(FIRST_FRAME_TIMEOUT, frames.message()).await;
    Ok(frame.unwrap_or(Ok(None))?.unwrap_or_default())
}

/// The input in a client's later frames.
fn input<T>(
    mut frames: Streaming<T>,
    end_closes_stdin: bool,
    input_of: fn(T) -> Option<pb::ProcessInput>,
) -> impl Stream<Item = Result<pb::ProcessInput>> {
    let broken = |status: Status| Error::Refused(status.code(), status.message().to_owned());
    try_stream! {
        while let Some(frame) = frames.message().await.map_err(broken)? {
            yield check_input(input_of(frame))?;
        }
        if end_closes_stdin {
            yield pb::ProcessInput { event: Some(process_input::Event::CloseStdin(true)) };
        }
    }
}

fn check_input(input: Option<pb::ProcessInput>) -> Result<pb::ProcessInput> {
    let input =
        input.ok_or_else(|| Error::invalid("every frame after the first must be `input`"))?;
    match &input.event {
        Some(process_input::Event::Stdin(bytes)) if bytes.len() > MAX_STDIN_BYTES => Err(
            Error::invalid("a frame carries at most 1 MiB of stdin; split it"),
        ),
        _ => Ok(input),
    }
}
