//! A guest that does as a test says. Its one program copies stdin to stdout and exits with 7.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_stream::stream;
use bulkhead_mesh::Layout;
use bulkhead_proto::gateway::v1::process_output::{Event, Started};
use bulkhead_proto::gateway::v1::{ExitStatus, ProcessOutput, process_input};
use bulkhead_proto::guest::v1::guest_service_server::{GuestService, GuestServiceServer};
use bulkhead_proto::guest::v1::*;
use bulkhead_proto::sandbox::{CONTROL_SOCKET, GREETING};
use bulkhead_seal::{Queue, SessionKey};
use futures::StreamExt;
use futures::stream::BoxStream;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

pub const EXIT: ExitStatus = ExitStatus {
    code: 7,
    signal: 0,
    out_of_memory: false,
};

#[derive(Clone, Default)]
pub struct Guest {
    key: Arc<Mutex<Option<SessionKey>>>,
    outbound: watch::Sender<Vec<Outbound>>,
    pub seen: watch::Sender<Seen>,
}

#[derive(Default)]
pub struct Seen {
    pub inbound: Vec<inbound::Item>,
    pub stdin_closed: bool,
    /// How many commands' inputs have ended, in any way.
    pub inputs_ended: usize,
    main_exited: bool,
}

impl Guest {
    pub fn start(layout: &Layout, session: &str) -> (Self, AbortOnDropHandle<()>) {
        let (guest, socket) = (
            Self::default(),
            layout.control().join(session).join(CONTROL_SOCKET),
        );
        let server = TowerToHyperService::new(GuestServiceServer::new(guest.clone()));
        let dialling = tokio::spawn(async move {
            loop {
                if let Ok(mut stream) = UnixStream::connect(&socket).await {
                    let _ = stream.write_all(GREETING).await;
                    let http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                    let _ = http
                        .serve_connection(TokioIo::new(stream), server.clone())
                        .await;
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        });
        (guest, AbortOnDropHandle::new(dialling))
    }

    pub fn has_key(&self) -> bool {
        self.key.lock().unwrap().is_some()
    }

    pub fn send(&self, item: outbound::Item) {
        self.outbound
            .send_modify(|items| items.push(Outbound { item: Some(item) }));
    }

    pub async fn until(&self, condition: impl FnMut(&Seen) -> bool) {
        let mut seen = self.seen.subscribe();
        let wait = tokio::time::timeout(Duration::from_secs(60), seen.wait_for(condition));
        wait.await.unwrap().unwrap();
    }

    /// The inbound item at this index, once it has come.
    pub async fn inbound(&self, index: usize) -> inbound::Item {
        self.until(|seen| seen.inbound.len() > index).await;
        self.seen.borrow().inbound[index].clone()
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Frames<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl GuestService for Guest {
    type RunStream = Frames<RunResponse>;
    type ExchangeStream = Frames<ExchangeResponse>;

    async fn configure(&self, request: Request<ConfigureRequest>) -> Reply<ConfigureResponse> {
        *self.key.lock().unwrap() = SessionKey::from_bytes(&request.get_ref().session_key).ok();
        Ok(Response::new(ConfigureResponse {}))
    }

    async fn run(&self, request: Request<Streaming<RunRequest>>) -> Reply<Self::RunStream> {
        let mut frames = request.into_inner();
        let main = match frames.message().await?.unwrap().frame.unwrap() {
            run_request::Frame::AttachMain(_) => {
                return Err(Status::failed_precondition("\x1b[2Jno main\r\n"));
            }
            frame => matches!(frame, run_request::Frame::StartMain(_)),
        };
        let (events, output) = futures::channel::mpsc::unbounded();
        let seen = self.seen.clone();
        tokio::spawn(async move {
            let _ = events.unbounded_send(Event::Started(Started::default()));
            while let Ok(Some(RunRequest {
                frame: Some(run_request::Frame::Input(input)),
                ..
            })) = frames.message().await
            {
                if let Some(process_input::Event::Stdin(bytes)) = input.event {
                    let _ = events.unbounded_send(Event::Stdout(bytes));
                    continue;
                }
                let _ = events.unbounded_send(Event::Exit(EXIT));
                seen.send_modify(|seen| (seen.stdin_closed, seen.main_exited) = (true, main));
                break;
            }
            seen.send_modify(|seen| seen.inputs_ended += 1);
        });
        let frame = |event| {
            Ok(RunResponse {
                output: Some(ProcessOutput { event: Some(event) }),
            })
        };
        Ok(Response::new(output.map(frame).boxed()))
    }

    async fn leave(&self, _: Request<LeaveRequest>) -> Reply<LeaveResponse> {
        Ok(Response::new(LeaveResponse {}))
    }

    async fn start_main(&self, _: Request<StartMainRequest>) -> Reply<StartMainResponse> {
        self.seen.send_modify(|seen| seen.main_exited = true);
        Ok(Response::new(StartMainResponse {}))
    }

    async fn wait_main(&self, _: Request<WaitMainRequest>) -> Reply<WaitMainResponse> {
        self.until(|seen| seen.main_exited).await;
        Ok(Response::new(WaitMainResponse { exit: Some(EXIT) }))
    }

    /// Resends its whole outbound queue on each connection, which the gateway must see through.
    async fn exchange(
        &self,
        request: Request<Streaming<ExchangeRequest>>,
    ) -> Reply<Self::ExchangeStream> {
        let key = self.key.lock().unwrap().clone().unwrap();
        let (mut frames, seen, inbound_key) =
            (request.into_inner(), self.seen.clone(), key.clone());
        tokio::spawn(async move {
            while let Ok(Some(ExchangeRequest { frame })) = frames.message().await {
                if let Some(exchange_request::Frame::Inbound(Envelope { sequence, sealed })) = frame
                    && sequence > seen.borrow().inbound.len() as u64
                {
                    let plain = inbound_key.open(Queue::Inbound, sequence, &sealed).unwrap();
                    let item = Inbound::decode(&plain[..]).unwrap().item.unwrap();
                    seen.send_modify(|seen| seen.inbound.push(item));
                }
            }
        });
        let mut outbound = self.outbound.subscribe();
        let frames = stream! {
            for (index, sequence) in (0..).zip(1..) {
                let item = outbound.wait_for(|items| items.len() > index).await.map(|items| items[index].clone());
                let Ok(item) = item else { break };
                let sealed = key.seal(Queue::Outbound, sequence, &item.encode_to_vec());
                yield Ok(ExchangeResponse { outbound: Some(Envelope { sequence, sealed }) });
            }
        };
        Ok(Response::new(frames.boxed()))
    }
}
