use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Router, serve};
use bulkhead_dashboard::{Dashboard, Gateway, LoginKey, Signer};
use bulkhead_grants::{Change, DeploymentId, Proposal, Requester, SessionId};
use bulkhead_policy::Policy;
use bulkhead_proto::gateway::v1 as pb;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, stream};
use prost::Message;
use serde_json::Value;
use tokio::net::TcpListener;
use tonic::Status;
use tonic::server::Grpc;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;
use tower::ServiceExt;

pub const KEY: &str = "the-login-key-of-the-test";
pub const HOST: &str = "127.0.0.1:8788";
pub const SESSION: &str = "00112233aabbccdd";

type Handler = Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>;
pub type Seen<T> = Arc<Mutex<Vec<T>>>;

/// A gateway that answers only the RPCs that it has been taught.
#[derive(Clone, Default)]
pub struct StandIn {
    handlers: Arc<Mutex<HashMap<String, Handler>>>,
    /// The `authorization` of each call.
    pub tokens: Seen<String>,
}

impl StandIn {
    /// One reply is also how a unary call looks on the wire.
    pub fn on<Q, R>(
        &self,
        rpc: &str,
        answer: impl Fn(Q) -> Vec<R> + Send + Sync + 'static,
    ) -> Seen<Q>
    where
        Q: Message + Default + Clone + 'static,
        R: Message + 'static,
    {
        let seen = Seen::default();
        let log = seen.clone();
        let answer = Arc::new(move |request: Q| {
            log.lock().unwrap().push(request.clone());
            stream::iter(answer(request).into_iter().map(Ok::<_, Status>))
        });
        let handler: Handler = Arc::new(move |request| {
            let answer = answer.clone();
            let service = tower::service_fn(move |request: tonic::Request<Q>| {
                ready(Ok(tonic::Response::new(answer(request.into_inner()))))
            });
            let mut grpc = Grpc::new(ProstCodec::<R, Q>::default());
            async move {
                grpc.server_streaming(service, request)
                    .await
                    .into_response()
            }
            .boxed()
        });
        self.handlers.lock().unwrap().insert(rpc.into(), handler);
        seen
    }

    pub fn always(&self, rpc: &str, reply: impl Message + Clone + 'static) {
        self.on(rpc, move |(): ()| vec![reply.clone()]);
    }

    /// Answers every `GetChange` with this.
    pub fn holds(&self, change: pb::Change) {
        let change = Some(change);
        self.always("GetChange", pb::GetChangeResponse { change });
    }

    pub fn router(&self) -> Router {
        async fn route(State(gateway): State<StandIn>, request: Request) -> Response {
            let token = request.headers()["authorization"].to_str().unwrap();
            gateway.tokens.lock().unwrap().push(token.into());
            let rpc = request.uri().path().rsplit('/').next().unwrap();
            let handler = gateway.handlers.lock().unwrap().get(rpc).cloned();
            match handler {
                Some(handler) => handler(request).await,
                None => Status::unimplemented(format!("no {rpc}\u{1b}")).into_http(),
            }
        }
        Router::new().fallback(route).with_state(self.clone())
    }
}

/// Keeps what it is asked to sign.
#[derive(Default)]
pub struct Pen {
    pub signed: Mutex<Vec<Change>>,
    pub is_broken: bool,
}

impl Signer for Pen {
    fn sign(&self, change: &Change) -> anyhow::Result<String> {
        anyhow::ensure!(!self.is_broken, "the key is not plugged in");
        self.signed.lock().unwrap().push(change.clone());
        Ok(format!("signature of {}", change.id()))
    }
}

pub struct Rig {
    pub gateway: StandIn,
    router: Router,
}

#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, status: u16, saying: &str) {
        assert!(
            self.status == status && self.text.contains(saying),
            "{self:?}"
        );
    }
}

impl Rig {
    pub async fn new(pen: Option<Arc<Pen>>) -> Self {
        let gateway = StandIn::default();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(serve(listener, gateway.router()).into_future());
        let channel = Endpoint::from_shared(address).unwrap().connect_lazy();
        let dashboard = Dashboard {
            gateway: Gateway::new(channel, &"token".into()).unwrap(),
            login: LoginKey::new(&KEY.into()).unwrap(),
            port: 8788,
            signer: pen.map(|pen| pen as Arc<dyn Signer>),
        };
        let router = dashboard.router();
        Self { gateway, router }
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[]).await
    }

    pub async fn post(&self, path: &str) -> Answer {
        self.send("POST", path, &[]).await
    }

    /// As the page would, but for the headers given. An empty value leaves its header out.
    pub async fn send(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> Answer {
        let (origin, bearer) = (format!("http://{HOST}"), format!("Bearer {KEY}"));
        let usual = [
            ("host", HOST),
            ("origin", &origin),
            ("authorization", &bearer),
        ];
        let all: HashMap<_, _> = usual.iter().chain(headers).copied().collect();
        let mut request = Request::builder().method(method).uri(path);
        for (name, value) in all.into_iter().filter(|(_, value)| !value.is_empty()) {
            request = request.header(name, value);
        }
        let request = request.body(Body::empty()).unwrap();
        let response = self.router.clone().oneshot(request).await.unwrap();
        let (head, body) = response.into_parts();
        let text = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into());
        Answer {
            status: head.status,
            headers: head.headers,
            text: text.unwrap(),
        }
    }
}

/// An agent's request to reach a host.
pub fn change(host: &str, reason: &str) -> Change {
    let (group, kind) = ("dev".parse().unwrap(), "egress".parse().unwrap());
    let asker = Requester::Agent(SESSION.parse::<SessionId>().unwrap());
    let policy = Policy::from_flags(group, kind, Some(host)).unwrap();
    let proposal = Proposal {
        reason: reason.into(),
        ..policy.plan(asker, None, &[]).unwrap().unwrap()
    };
    Change::new(DeploymentId::generate(), proposal).unwrap()
}

/// The gateway's record of a change, in which all that describes it is a lie.
pub fn pending(change: &Change) -> pb::Change {
    pb::Change {
        id: change.id().to_string(),
        document: change.bytes().to_vec(),
        state: pb::ChangeState::Pending.into(),
        group: "a-lie".into(),
        summary: vec!["a-lie".into()],
        warnings: vec!["a-lie".into()],
        requester: "a-lie".into(),
        reason: "a-lie".into(),
        ..Default::default()
    }
}
