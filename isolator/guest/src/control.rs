//! Dials the gateway, and serves it `GuestService` on that connection.

use std::convert::Infallible;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bulkhead_proto::gateway::v1::{Command, ProcessOutput};
use bulkhead_proto::guest::v1::guest_service_server::{GuestService, GuestServiceServer};
use bulkhead_proto::guest::v1::run_request::Frame;
use bulkhead_proto::guest::v1::{
    ConfigureRequest, ConfigureResponse, ExchangeRequest, ExchangeResponse, LeaveRequest,
    LeaveResponse, RunRequest, RunResponse, StartMainRequest, StartMainResponse, WaitMainRequest,
    WaitMainResponse,
};
use bulkhead_proto::sandbox::{CA_BUNDLE, CONTROL_DIR, CONTROL_SOCKET, GREETING, SESSION_KEY};
use bulkhead_seal::SessionKey;
use futures::StreamExt;
use futures::stream::BoxStream;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::sync::broadcast;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

use crate::endpoint::Endpoint;
use crate::environment::{self, Environment};
use crate::error::Error;
use crate::process::{Client, Input, Launcher, MainCommand};
use crate::queues::Queues;

const FIRST_REDIAL: Duration = Duration::from_millis(1);
const LONGEST_REDIAL: Duration = Duration::from_millis(250);
const FIRST_FRAME_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CALLS: u32 = 256;
const CALL_WINDOW_BYTES: u32 = 1 << 20;
const FRAME_BYTES: u32 = 256 << 10;

pub async fn serve(launcher: Launcher, queues: Arc<Queues>) -> Infallible {
    let server = GuestServiceServer::new(Guest {
        launcher,
        queues,
        main: MainCommand::default(),
        session: OnceLock::new(),
        left: broadcast::Sender::new(MAX_CALLS as usize),
    });
    let mut pause = FIRST_REDIAL;
    loop {
        let dialled = Instant::now();
        // Whatever ended the connection, the remedy is another.
        let _ = serve_once(server.clone()).await;
        if dialled.elapsed() > LONGEST_REDIAL {
            pause = FIRST_REDIAL;
        }
        sleep(pause).await;
        pause = LONGEST_REDIAL.min(pause * 3 / 2);
    }
}

async fn serve_once(server: GuestServiceServer<Guest>) -> anyhow::Result<()> {
    let mut stream = Endpoint::connect(&Path::new(CONTROL_DIR).join(CONTROL_SOCKET)).await?;
    stream.write_all(GREETING).await?;
    http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(MAX_CALLS)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(CALL_WINDOW_BYTES)
        // Room for every call's window, so that one unread stdin holds up no other call.
        .initial_connection_window_size(2 * MAX_CALLS * CALL_WINDOW_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(server))
        .await?;
    Ok(())
}

/// Everything here outlives a connection.
struct Guest {
    launcher: Launcher,
    queues: Arc<Queues>,
    main: MainCommand,
    session: OnceLock<Session>,
    /// The id of each call whose client has gone.
    left: broadcast::Sender<u64>,
}

struct Session {
    id: String,
    key: SessionKey,
    environment: Environment,
}

type Reply<T> = Result<Response<T>, Status>;
type Frames<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl GuestService for Guest {
    type RunStream = Frames<RunResponse>;
    type ExchangeStream = Frames<ExchangeResponse>;

    async fn configure(&self, request: Request<ConfigureRequest>) -> Reply<ConfigureResponse> {
        let request = request.into_inner();
        let key = SessionKey::from_bytes(&request.session_key).map_err(Error::from)?;
        let session = self.session.get_or_init(|| Session {
            id: request.session_id.clone(),
            key: key.clone(),
            environment: environment::for_session(&request.session_id),
        });
        if session.id != request.session_id || session.key.expose() != key.expose() {
            return Err(Error::OtherSession.into());
        }
        publish(SESSION_KEY, &hex::encode(key.expose()), 0o400)?;
        publish(CA_BUNDLE, &request.ca_certificate_pem, 0o444)?;
        Ok(Response::new(ConfigureResponse {}))
    }

    async fn run(&self, request: Request<Streaming<RunRequest>>) -> Reply<Self::RunStream> {
        let mut frames = request.into_inner();
        let left = self.left.subscribe();
        let RunRequest { frame, call_id } = first_frame(&mut frames).await?;
        let client = match frame {
            Some(Frame::Start(command)) => self.launch(command).await?,
            Some(Frame::StartMain(command)) => self.main.start(self.launch(command)).await?,
            Some(Frame::AttachMain(_)) => self.main.attach()?,
            Some(Frame::Input(_)) | None => {
                return Err(Error::Malformed("the first frame must name a command").into());
            }
        };
        let feeding = feed(frames, client.input, until_left(left, call_id));
        let feeding = AbortOnDropHandle::new(tokio::spawn(feeding));
        let output = client.output.map(move |event| {
            let _until_the_call_ends = &feeding;
            let output = Some(ProcessOutput { event: Some(event) });
            Ok(RunResponse { output })
        });
        Ok(Response::new(output.boxed()))
    }

    async fn leave(&self, request: Request<LeaveRequest>) -> Reply<LeaveResponse> {
        // The call may have ended.
        let _ = self.left.send(request.into_inner().call_id);
        Ok(Response::new(LeaveResponse {}))
    }

    async fn start_main(&self, request: Request<StartMainRequest>) -> Reply<StartMainResponse> {
        let command = request.into_inner().command.unwrap_or_default();
        self.main.start(self.launch(command)).await?;
        Ok(Response::new(StartMainResponse {}))
    }

    async fn wait_main(&self, _: Request<WaitMainRequest>) -> Reply<WaitMainResponse> {
        let exit = self.main.wait().await;
        Ok(Response::new(WaitMainResponse { exit }))
    }

    async fn exchange(
        &self,
        request: Request<Streaming<ExchangeRequest>>,
    ) -> Reply<Self::ExchangeStream> {
        let key = self.session()?.key.clone();
        let frames = Arc::clone(&self.queues).exchange(key, request.into_inner());
        Ok(Response::new(frames.boxed()))
    }
}

impl Guest {
    fn session(&self) -> Result<&Session, Error> {
        self.session.get().ok_or(Error::NotConfigured)
    }

    async fn launch(&self, command: Command) -> Result<Client, Error> {
        let environment = &self.session()?.environment;
        self.launcher.launch(&command, environment).await
    }
}

async fn first_frame(frames: &mut Streaming<RunRequest>) -> Result<RunRequest, Status> {
    let first = timeout(FIRST_FRAME_TIMEOUT, frames.message()).await;
    let first = first.unwrap_or(Ok(None))?;
    Ok(first.ok_or(Error::Malformed("no command was sent"))?)
}

async fn feed(mut frames: Streaming<RunRequest>, input: Input, left: impl Future<Output = ()>) {
    let mut left = pin!(left);
    while let Ok(Some(request)) = frames.message().await {
        if let Some(Frame::Input(frame)) = request.frame {
            tokio::select! {
                biased;
                () = input.send(frame) => {}
                () = &mut left => break,
            }
        }
    }
    // The end of the call is behind whatever is left.
    while let Ok(Some(_)) = frames.message().await {}
}

async fn until_left(mut left: broadcast::Receiver<u64>, call_id: u64) {
    while left.recv().await != Ok(call_id) {}
}

/// Replaces a file in one step, as a running command may be reading it.
fn publish(path: &'static str, text: &str, mode: u32) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        let staged = Path::new(path).with_extension("new");
        let _ = fs::remove_file(&staged);
        let mut options = OpenOptions::new();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&staged)?;
        file.write_all(text.as_bytes())?;
        fs::rename(staged, path)
    };
    write().map_err(|source| Error::Write { path, source })
}
