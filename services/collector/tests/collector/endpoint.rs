//! A stand-in OTLP endpoint on loopback, which speaks both protocols.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, Bytes};
use bulkhead_mesh::pki::{Authority, Identity, provider};
use http::{HeaderMap, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

const GRPC_PREFIX_BYTES: usize = 5;

#[derive(Clone)]
pub struct Seen {
    pub path: String,
    pub headers: HeaderMap,
    pub message: Bytes,
}

pub struct Endpoint {
    pub url: String,
    pub roots: RootCertStore,
    pub seen: Mutex<Vec<Seen>>,
    /// While set, it answers that it is unavailable.
    pub is_down: AtomicBool,
    /// Requests answered so, and failed handshakes.
    pub failures: AtomicU32,
}

impl Endpoint {
    pub async fn start(scheme: &str) -> Arc<Self> {
        let pem = Authority::generate().unwrap().issue("127.0.0.1").unwrap();
        let identity = Identity::from_pem(pem.as_bytes()).unwrap();
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.certificate], identity.key);
        let tls = (scheme == "https").then(|| TlsAcceptor::from(Arc::new(config.unwrap())));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = Arc::new(Self {
            url: format!("{scheme}://{}", listener.local_addr().unwrap()),
            roots: (*identity.roots).clone(),
            seen: Mutex::default(),
            is_down: AtomicBool::new(false),
            failures: AtomicU32::new(0),
        });
        tokio::spawn(endpoint.clone().serve(listener, tls));
        endpoint
    }

    async fn serve(self: Arc<Self>, listener: TcpListener, tls: Option<TlsAcceptor>) {
        while let Ok((stream, _)) = listener.accept().await {
            let stream = match &tls {
                None => Either::Left(stream),
                Some(tls) => {
                    let Ok(stream) = tls.accept(stream).await else {
                        self.failures.fetch_add(1, Ordering::SeqCst);
                        continue;
                    };
                    Either::Right(stream)
                }
            };
            let endpoint = self.clone();
            let answer =
                move |uri, headers, body| async move { endpoint.answer(&uri, headers, body) };
            let service = TowerToHyperService::new(Router::new().fallback(answer));
            tokio::spawn(async move {
                let server = auto::Builder::new(TokioExecutor::new());
                server.serve_connection(TokioIo::new(stream), service).await
            });
        }
    }

    fn answer(&self, uri: &Uri, headers: HeaderMap, body: Bytes) -> Response<Body> {
        let is_grpc = headers["content-type"] == "application/grpc";
        let reply = Response::builder().header("content-type", &headers["content-type"]);
        if self.is_down.load(Ordering::SeqCst) {
            self.failures.fetch_add(1, Ordering::SeqCst);
            let reply = if is_grpc {
                reply.header("grpc-status", 14)
            } else {
                reply.status(503)
            };
            return reply.body(Body::empty()).unwrap();
        }
        let prefix = if is_grpc { GRPC_PREFIX_BYTES } else { 0 };
        let (path, message) = (uri.path().to_owned(), body.slice(prefix..));
        self.seen.lock().unwrap().push(Seen {
            path,
            headers,
            message,
        });

        let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let empty = Full::new(Bytes::from(vec![0; prefix]));
        let body = empty.with_trailers(async move { is_grpc.then_some(Ok(ok)) });
        reply.body(Body::new(body)).unwrap()
    }
}
