//! A client on a session's socket.

use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Body;
use bulkhead_grants::SessionId;
use bulkhead_mesh::pki::provider;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

#[derive(Clone)]
pub struct Sandbox {
    pub id: SessionId,
    pub socket: PathBuf,
    pub ca_pem: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn read(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned(),
        }
    }

    /// The rule that refused the request, or "" if it went through.
    pub fn rule(&self) -> &str {
        (self.headers.get("x-bulkhead-rule")).map_or("", |rule| rule.to_str().unwrap())
    }
}

pub fn request(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: impl Into<Body>,
) -> Request<Body> {
    let mut request = Request::builder().method(method).uri(url);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.body(body.into()).unwrap()
}

impl Sandbox {
    pub async fn dial(&self) -> UnixStream {
        UnixStream::connect(&self.socket).await.unwrap()
    }

    pub async fn get(&self, url: &str) -> Reply {
        self.send(request("GET", url, &[], ())).await
    }

    pub async fn post(&self, url: &str, body: impl Into<Body>) -> Reply {
        self.send(request("POST", url, &[], body)).await
    }

    pub async fn send(&self, request: Request<Body>) -> Reply {
        Reply::read(self.begin(request).await).await
    }

    pub async fn begin(&self, request: Request<Body>) -> Response<Incoming> {
        over(self.dial().await, request).await.unwrap()
    }

    /// Writes bytes as they are, and returns the connection with the head of the first answer.
    pub async fn raw(&self, bytes: &str) -> (UnixStream, String) {
        let (mut stream, mut head) = (self.dial().await, String::new());
        stream.write_all(bytes.as_bytes()).await.unwrap();
        while !head.ends_with("\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap().into());
        }
        (stream, head)
    }

    pub async fn connect(&self, authority: &str) -> UnixStream {
        let (stream, head) = self
            .raw(&format!("CONNECT {authority} HTTP/1.1\r\n\r\n"))
            .await;
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        stream
    }

    /// CONNECT, then TLS that trusts only the proxy's CA.
    pub async fn tls(&self, authority: &str, name: &str) -> std::io::Result<TlsStream<UnixStream>> {
        handshake(self.connect(authority).await, name, &self.ca_pem).await
    }
}

pub async fn handshake(
    stream: UnixStream,
    name: &str,
    ca_pem: &str,
) -> std::io::Result<TlsStream<UnixStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(ca_pem.as_bytes()).unwrap())
        .unwrap();
    let config = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let name = name.to_owned().try_into().unwrap();
    TlsConnector::from(Arc::new(config))
        .connect(name, stream)
        .await
}

pub async fn over(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(request).await
}

pub async fn next_chunk(response: &mut Response<Incoming>) -> Bytes {
    response
        .frame()
        .await
        .unwrap()
        .unwrap()
        .into_data()
        .unwrap()
}

/// All that is left, up to an end or a reset.
pub async fn rest(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes).await;
    String::from_utf8_lossy(&bytes).into_owned()
}

pub async fn compress(encoding: &str, plain: &[u8]) -> Vec<u8> {
    use async_compression::Level::Fastest;
    use async_compression::tokio::bufread::{BrotliEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
    let mut encoder: Box<dyn AsyncRead + Unpin> = match encoding {
        "gzip" => Box::new(GzipEncoder::with_quality(plain, Fastest)),
        "deflate" => Box::new(ZlibEncoder::with_quality(plain, Fastest)),
        "br" => Box::new(BrotliEncoder::with_quality(plain, Fastest)),
        _ => Box::new(ZstdEncoder::with_quality(plain, Fastest)),
    };
    let mut encoded = Vec::new();
    encoder.read_to_end(&mut encoded).await.unwrap();
    encoded
}
