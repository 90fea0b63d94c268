//! A server on loopback, with and without TLS, that notes what it is sent.
//!
//! A request gets the next scripted reply if there is one. Otherwise `/v1` is the demo model, a
//! WebSocket echoes its bytes, and all else is "ok".

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use bulkhead_mesh::pki::provider;
use bulkhead_testkit::eventually;
use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use crate::world::SECRET;

/// Feeds a reply's body. It closes when the proxy lets go of the reply.
pub type Feed = mpsc::Sender<io::Result<Bytes>>;

pub struct Server {
    pub plain: u16,
    pub tls: u16,
    pub ca_pem: String,
    pub acceptor: TlsAcceptor,
    connections: AtomicUsize,
    seen: Mutex<Vec<Seen>>,
    script: Mutex<VecDeque<oneshot::Receiver<Response<Body>>>>,
}

#[derive(Clone)]
pub struct Seen {
    pub head: Parts,
    pub body: Bytes,
}

impl Seen {
    pub fn target(&self) -> &str {
        self.head.uri.path_and_query().unwrap().as_str()
    }
}

impl Server {
    pub async fn start() -> Arc<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "test CA");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let names = ["site.test", "other.test", "model.test"].map(String::from);
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new(names)
            .unwrap()
            .signed_by(&key, &ca)
            .unwrap();
        let mut config = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.into()], key.into())
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];

        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (plain, tls) = (bind().await, bind().await);
        let server = Arc::new(Self {
            plain: plain.local_addr().unwrap().port(),
            tls: tls.local_addr().unwrap().port(),
            ca_pem: ca.pem(),
            acceptor: Arc::new(config).into(),
            connections: AtomicUsize::new(0),
            seen: Mutex::default(),
            script: Mutex::default(),
        });
        tokio::spawn(server.clone().listen(plain, None));
        tokio::spawn(server.clone().listen(tls, Some(server.acceptor.clone())));
        server
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn last(&self) -> Seen {
        self.seen().pop().unwrap()
    }

    pub async fn until_seen(&self, count: usize) {
        let seen = async || (self.seen().len() >= count).then_some(());
        eventually("the server has the request", seen).await;
    }

    /// The next request is answered with what is sent here, and not before.
    pub fn withhold(&self) -> oneshot::Sender<Response<Body>> {
        let (sender, reply) = oneshot::channel();
        self.script.lock().unwrap().push_back(reply);
        sender
    }

    pub fn reply(&self, status: u16, headers: &[(&str, &str)], body: impl Into<Body>) {
        let mut reply = Response::builder().status(status);
        for (name, value) in headers {
            reply = reply.header(*name, *value);
        }
        self.withhold()
            .send(reply.body(body.into()).unwrap())
            .unwrap();
    }

    pub fn stream(&self, content_type: &str) -> Feed {
        let (feed, mut chunks) = mpsc::channel(1);
        let body = Body::from_stream(futures::stream::poll_fn(move |cx| chunks.poll_recv(cx)));
        self.reply(200, &[("content-type", content_type)], body);
        feed
    }

    async fn listen(self: Arc<Self>, listener: TcpListener, tls: Option<TlsAcceptor>) {
        while let Ok((stream, _)) = listener.accept().await {
            self.connections.fetch_add(1, Ordering::SeqCst);
            stream.set_nodelay(true).unwrap();
            let (server, tls) = (self.clone(), tls.clone());
            tokio::spawn(async move {
                let Some(tls) = tls else {
                    return server.serve(stream).await;
                };
                if let Ok(stream) = tls.accept(stream).await {
                    server.serve(stream).await;
                }
            });
        }
    }

    async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let service = hyper::service::service_fn(move |request| self.clone().answer(request));
        let http = auto::Builder::new(TokioExecutor::new());
        let _ = http
            .serve_connection_with_upgrades(TokioIo::new(stream), service)
            .await;
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> anyhow::Result<Response<Body>> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let scripted = self.script.lock().unwrap().pop_front();
        let seen = Seen {
            head: head.clone(),
            body: body.clone(),
        };
        self.seen.lock().unwrap().push(seen);
        if let Some(reply) = scripted {
            return Ok(reply.await?);
        }
        if head.uri.path().starts_with("/v1/") {
            let request = Request::from_parts(head, Body::from(body));
            return Ok(bulkhead_demo_model::router(SECRET).oneshot(request).await?);
        }
        // As an upstream proxy, it reaches only its own TLS port.
        if head.method == "CONNECT" {
            let mut inner = TcpStream::connect(("127.0.0.1", self.tls)).await?;
            tokio::spawn(async move {
                let mut outer = TokioIo::new(upgrade.await.unwrap());
                tokio::io::copy_bidirectional(&mut outer, &mut inner).await
            });
            return Ok(Response::default());
        }
        if head.headers.contains_key("upgrade") {
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                tokio::io::copy(&mut from, &mut to).await
            });
            let reply = Response::builder()
                .status(101)
                .header("connection", "upgrade");
            return Ok(reply.header("upgrade", "websocket").body(Body::empty())?);
        }
        Ok(Response::new("ok".into()))
    }
}
