//! The gateway's API, for threads that block. Unlike the CLI, it tells one failure from another.

use std::time::{Duration, Instant};

use bulkhead_proto::gateway::v1::audit_service_client::AuditServiceClient;
use bulkhead_proto::gateway::v1::change_service_client::ChangeServiceClient;
use bulkhead_proto::gateway::v1::session_service_client::SessionServiceClient;
use bulkhead_proto::gateway::v1::status_service_client::StatusServiceClient;
use bulkhead_proto::gateway::v1::{self as pb, exec_request, process_output};
use bulkhead_tests::Deployment;
use tokio::runtime::Runtime;
use tonic::codegen::tokio_stream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status, Streaming};

const PATIENCE: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_millis(100);

pub type Reply<T> = Result<T, Status>;

pub struct Api {
    runtime: Runtime,
    channel: Channel,
    bearer: String,
}

/// One call, as in `call!(api => sessions.stop_session(StopSessionRequest { id, }))`. Fields that
/// are left out have their defaults.
macro_rules! call {
    ($($api:ident).+ => $service:ident.$rpc:ident($request:ident { $($fields:tt)* })) => {{
        #[allow(clippy::needless_update)]
        let request = bulkhead_proto::gateway::v1::$request { $($fields)* ..Default::default() };
        $($api).+.wait($($api).+.$service().$rpc($($api).+.signed_in(request)))
    }};
}
pub(super) use call;

/// Every page of a list.
macro_rules! list {
    ($($api:ident).+ => $service:ident.$rpc:ident($request:ident { $($fields:tt)* }).$items:ident) => {{
        let (mut all, mut page_token) = (Vec::new(), String::new());
        loop {
            let page = $crate::chaos::api::call!(
                $($api).+ => $service.$rpc($request { page_token, $($fields)* })
            );
            let page = page.unwrap();
            all.extend(page.$items);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                break all;
            }
        }
    }};
}
pub(super) use list;

/// Whether a call failed only because some service was down. Any other failure is a verdict.
pub fn is_outage(status: &Status) -> bool {
    status.code() == Code::Unavailable || std::error::Error::source(status).is_some()
}

/// Tries until there is a verdict.
#[track_caller]
pub fn persist<T>(mut attempt: impl FnMut() -> Reply<T>) -> Reply<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(status) if is_outage(&status) => assert!(Instant::now() < deadline, "{status:?}"),
            verdict => return verdict,
        }
        std::thread::sleep(RETRY);
    }
}

impl Api {
    pub fn new(mesh: &Deployment) -> Self {
        let runtime = Runtime::new().unwrap();
        let endpoint = Endpoint::from_shared(mesh.read("address")).unwrap();
        Self {
            channel: runtime.block_on(async { endpoint.connect_lazy() }),
            bearer: format!("Bearer {}", mesh.read("operators/alice/token")),
            runtime,
        }
    }

    pub fn is_ready(&self) -> bool {
        let status = call!(self => status.get_status(GetStatusRequest {}));
        status.is_ok_and(|status| status.services.iter().all(|service| service.ready))
    }

    pub fn session(&self, id: &str) -> Reply<pb::Session> {
        let found = call!(self => sessions.get_session(GetSessionRequest { id: id.into(), }));
        Ok(found?.session.unwrap())
    }

    /// Runs a script to its end, and returns what it printed.
    pub fn exec(&self, session: &str, script: &str) -> Reply<String> {
        let frame = Some(exec_request::Frame::Start(exec_request::Start {
            session_id: session.into(),
            command: Some(pb::Command {
                argv: ["sh", "-c", script].map(String::from).into(),
                ..Default::default()
            }),
            ..Default::default()
        }));
        let request = self.signed_in(tokio_stream::once(pb::ExecRequest { frame }));
        let mut printed = Vec::new();
        for frame in self.drain(self.wait(self.sessions().exec(request))?)? {
            if let Some(process_output::Event::Stdout(bytes)) = frame.output.unwrap().event {
                printed.extend(bytes);
            }
        }
        Ok(String::from_utf8(printed).unwrap().trim().into())
    }

    pub fn messages(&self, session: &str) -> Reply<Vec<pb::Message>> {
        let session_id = session.into();
        let frames = call!(self => sessions.read_messages(ReadMessagesRequest { session_id, }));
        let frames = self.drain(frames?)?.into_iter();
        Ok(frames.map(|frame| frame.message.unwrap()).collect())
    }

    pub fn records(&self) -> Vec<pb::AuditRecord> {
        let frames = call!(self => audit.read_records(ReadRecordsRequest {}));
        let frames = self.drain(frames.unwrap()).unwrap().into_iter();
        frames.flat_map(|frame| frame.records).collect()
    }

    pub fn changes(&self) -> ChangeServiceClient<Channel> {
        ChangeServiceClient::new(self.channel.clone())
    }

    pub fn sessions(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.channel.clone())
    }

    fn audit(&self) -> AuditServiceClient<Channel> {
        AuditServiceClient::new(self.channel.clone())
    }

    fn status(&self) -> StatusServiceClient<Channel> {
        StatusServiceClient::new(self.channel.clone())
    }

    pub fn signed_in<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        let bearer = self.bearer.parse().unwrap();
        request.metadata_mut().insert("authorization", bearer);
        request
    }

    #[track_caller]
    pub fn wait<T>(&self, call: impl Future<Output = Reply<Response<T>>>) -> Reply<T> {
        self.block_on(call).map(Response::into_inner)
    }

    fn drain<T>(&self, mut stream: Streaming<T>) -> Reply<Vec<T>> {
        std::iter::from_fn(|| self.block_on(stream.message()).transpose()).collect()
    }

    #[track_caller]
    fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        let limited = async { tokio::time::timeout(PATIENCE, work).await };
        self.runtime.block_on(limited).expect("a call hangs")
    }
}
