//! A gateway on loopback whose every answer is up to the test.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt, stream};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use tonic::server::Grpc;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;

type Reply = BoxFuture<'static, http::Response<tonic::body::Body>>;
type Handler = Arc<dyn Fn(http::Request<Incoming>) -> Reply + Send + Sync>;

#[derive(Default)]
struct State {
    handlers: HashMap<String, Handler>,
    /// Each call's RPC and `authorization` header.
    calls: Vec<(String, String)>,
}

/// The requests that one RPC has had.
pub struct Seen<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Seen<T> {
    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub fn only(&self) -> T {
        let mut all = self.all();
        assert_eq!(all.len(), 1);
        all.remove(0)
    }
}

pub struct Gateway {
    pub port: u16,
    state: Arc<Mutex<State>>,
    _runtime: Runtime,
}

impl Gateway {
    pub fn start(tls: Option<TlsAcceptor>) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (port, state) = (listener.local_addr().unwrap().port(), Arc::default());
        let shared = Arc::clone(&state);
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let state = Arc::clone(&shared);
                match &tls {
                    None => drop(tokio::spawn(serve(socket, state))),
                    Some(tls) => {
                        if let Ok(socket) = tls.accept(socket).await {
                            tokio::spawn(serve(socket, state));
                        }
                    }
                }
            }
        });
        Self {
            port,
            state,
            _runtime: runtime,
        }
    }

    /// Answers an RPC that streams both ways. On the wire, every other kind is a case of this.
    pub fn duplex<Q, R, S>(
        &self,
        rpc: &str,
        answer: impl Fn(Streaming<Q>) -> S + Send + Sync + 'static,
    ) where
        Q: Message + Default + 'static,
        R: Message + 'static,
        S: Stream<Item = Result<R, Status>> + Send + 'static,
    {
        let answer = Arc::new(answer);
        let handler: Handler = Arc::new(move |request| {
            let answer = answer.clone();
            let service = tower::service_fn(move |request: tonic::Request<Streaming<Q>>| {
                let replies = answer(request.into_inner());
                futures::future::ok(tonic::Response::new(replies))
            });
            async move {
                Grpc::new(ProstCodec::<R, Q>::default())
                    .streaming(service, request)
                    .await
            }
            .boxed()
        });
        self.state
            .lock()
            .unwrap()
            .handlers
            .insert(rpc.to_owned(), handler);
    }

    pub fn streams<Q, R, S>(
        &self,
        rpc: &str,
        answer: impl Fn(Q) -> S + Send + Sync + 'static,
    ) -> Seen<Q>
    where
        Q: Message + Default + Clone + 'static,
        R: Message + 'static,
        S: Stream<Item = Result<R, Status>> + Send + 'static,
    {
        let (seen, answer) = (Arc::new(Mutex::new(Vec::new())), Arc::new(answer));
        let log = seen.clone();
        self.duplex(rpc, move |requests: Streaming<Q>| {
            let (log, answer) = (log.clone(), answer.clone());
            requests.take(1).flat_map(move |request| {
                let request = request.unwrap();
                log.lock().unwrap().push(request.clone());
                answer(request)
            })
        });
        Seen(seen)
    }

    pub fn on<Q, R>(
        &self,
        rpc: &str,
        answer: impl Fn(Q) -> Result<R, Status> + Send + Sync + 'static,
    ) -> Seen<Q>
    where
        Q: Message + Default + Clone + 'static,
        R: Message + 'static,
    {
        self.streams(rpc, move |request| stream::iter([answer(request)]))
    }

    /// Gives the same reply to any request.
    pub fn always(&self, rpc: &str, reply: impl Message + Clone + 'static) {
        self.on(rpc, move |(): ()| Ok(reply.clone()));
    }

    pub fn was_called(&self, rpc: &str) -> bool {
        let state = self.state.lock().unwrap();
        state.calls.iter().any(|(called, _)| called == rpc)
    }

    pub fn last_authorization(&self) -> String {
        self.state.lock().unwrap().calls.last().unwrap().1.clone()
    }
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    state: Arc<Mutex<State>>,
) {
    let route = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let rpc = request.uri().path().rsplit('/').next().unwrap().to_owned();
        let authorization = request.headers()["authorization"]
            .to_str()
            .unwrap()
            .to_owned();
        let mut state = state.lock().unwrap();
        state.calls.push((rpc.clone(), authorization));
        let reply = match state.handlers.get(&rpc) {
            Some(handler) => handler(request),
            None => futures::future::ready(Status::unimplemented(rpc).into_http()).boxed(),
        };
        reply.map(Ok::<_, Infallible>)
    });
    let server = http2::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection(TokioIo::new(socket), route).await;
}
