//! One HTTPS server on loopback that stands in for every host that a sandbox might want.
//!
//! `/git` is the real `git http-backend`, `/simple` a Python index, `/crates` a sparse registry,
//! `/v1` the scripted model, and anything else a greeting.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use http::request::Parts;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tower::ServiceExt;

use crate::{Run, repository};

const MAX_BODY_BYTES: usize = 16 << 20;
/// `ci:git-canary`
const GIT_AUTHORIZATION: &str = "Basic Y2k6Z2l0LWNhbmFyeQ==";

pub struct Site {
    pub port: u16,
    pub ca_pem: String,
    /// Where `git/app.git` is.
    pub dir: PathBuf,
    seen: Mutex<Vec<Seen>>,
}

/// A request that reached the server.
#[derive(Clone)]
pub struct Seen {
    pub head: Parts,
    pub body: Bytes,
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        let value = self.head.headers.get(name);
        value.map_or("", |value| value.to_str().unwrap())
    }
}

impl Site {
    pub const NAMES: [&str; 3] = ["site.test", "model.test", "hooks.test"];
    pub const MODEL_KEY: &str = "sk-site-canary";
    /// The password of the user `ci`, which a push needs.
    pub const GIT_PASSWORD: &str = "git-canary";

    /// Serves until the test process ends.
    pub fn start(dir: PathBuf) -> Arc<Self> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (ca_pem, acceptor) = certify();
        let site = Arc::new(Self {
            port: listener.local_addr().unwrap().port(),
            ca_pem,
            dir,
            seen: Mutex::default(),
        });
        fs::create_dir_all(&site.dir).unwrap();
        let fixtures = repository().join("tests/agents/fixtures.sh");
        Run::new(fixtures, &[&site.url("/crates")])
            .dir(&site.dir)
            .ok();

        let router = axum::Router::new().fallback(answer);
        let router = router.with_state(site.clone());
        std::thread::spawn(move || {
            tokio::runtime::Runtime::new().unwrap().block_on(async {
                let listener = TcpListener::from_std(listener).unwrap();
                axum::serve(Tls(listener, acceptor), router).await
            })
        });
        site
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://site.test:{}{path}", self.port)
    }

    pub fn model_url(&self) -> String {
        format!("https://model.test:{}", self.port)
    }

    /// The requests whose path starts so, oldest first.
    pub fn seen(&self, path: &str) -> Vec<Seen> {
        let mut seen = self.seen.lock().unwrap().clone();
        seen.retain(|seen| seen.head.uri.path().starts_with(path));
        seen
    }

    fn file(&self, path: &str) -> Response {
        let file = self.dir.join(format!("files{path}"));
        let found = match path.ends_with('/') {
            true => fs::read(file.join("index.html")).map(|page| Html(page).into_response()),
            false => fs::read(file).map(IntoResponse::into_response),
        };
        found.unwrap_or_else(|_| StatusCode::NOT_FOUND.into_response())
    }

    fn git(&self, request: Seen) -> Response {
        let (path, query) = (request.head.uri.path(), request.head.uri.query());
        let pushes = query.unwrap_or(path).ends_with("git-receive-pack");
        if pushes && request.header("authorization") != GIT_AUTHORIZATION {
            return StatusCode::UNAUTHORIZED.into_response();
        }
        let output = Run::new("git", &["http-backend"])
            .env("GIT_PROJECT_ROOT", &self.dir)
            .env("GIT_HTTP_EXPORT_ALL", "1")
            .env("GIT_PROTOCOL", request.header("git-protocol"))
            .env("REQUEST_METHOD", request.head.method.as_str())
            .env("PATH_INFO", path)
            .env("QUERY_STRING", query.unwrap_or_default())
            .env("CONTENT_TYPE", request.header("content-type"))
            .env("HTTP_CONTENT_ENCODING", request.header("content-encoding"))
            .stdin(request.body.clone())
            .run()
            .stdout;
        let end = output.windows(4).position(|it| it == b"\r\n\r\n").unwrap();
        let mut reply = Response::builder();
        for line in str::from_utf8(&output[..end]).unwrap().lines() {
            reply = match line.split_once(": ").unwrap() {
                ("Status", status) => reply.status(&status[..3]),
                (name, value) => reply.header(name, value),
            };
        }
        reply.body(output[end + 4..].to_vec().into()).unwrap()
    }
}

async fn answer(State(site): State<Arc<Site>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, MAX_BODY_BYTES).await.unwrap();
    let seen = Seen { head, body };
    site.seen.lock().unwrap().push(seen.clone());
    let path = seen.head.uri.path();
    match path.split('/').nth(1) {
        Some("simple" | "crates") => site.file(path),
        Some("git") => tokio::task::block_in_place(|| site.git(seen)),
        Some("v1") => {
            let request = Request::from_parts(seen.head, Body::from(seen.body));
            let model = bulkhead_demo_model::router(Site::MODEL_KEY);
            model.oneshot(request).await.into_response()
        }
        _ => format!("hello from {path}").into_response(),
    }
}

/// A new CA's certificate, and a server under it.
fn certify() -> (String, TlsAcceptor) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "test");
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(Site::NAMES.map(String::from)).unwrap();
    let leaf = leaf.signed_by(&key, &ca).unwrap();
    let mut config = rustls::ServerConfig::builder_with_provider(bulkhead_mesh::pki::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![leaf.into()], key.into())
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    (ca.pem(), Arc::new(config).into())
}

struct Tls(TcpListener, TlsAcceptor);

impl axum::serve::Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, peer) = self.0.accept().await.unwrap();
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
