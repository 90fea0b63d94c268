//! Sending one batch, by OTLP over gRPC or HTTP.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, StatusCode};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use prost::Message;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use url::Position;

use super::upstream::{Protocol, Upstream};

const SEND_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub enum Signal {
    Traces,
    Metrics,
}

/// It holds nothing that the endpoint wrote, which could echo a header.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the endpoint cannot be reached ({0})")]
    Unreachable(#[from] io::Error),
    #[error("the endpoint did not answer; it may speak the other protocol")]
    Silent,
    #[error("the endpoint answered {0}")]
    Http(StatusCode),
    #[error("the call ended as {0:?}")]
    Grpc(Code),
}

pub struct Client {
    dialler: Arc<Dialler>,
    /// Only for gRPC.
    channel: Option<Channel>,
}

struct Dialler {
    upstream: Upstream,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Client {
    pub fn new(upstream: Upstream) -> anyhow::Result<Self> {
        let dialler = Arc::new(Dialler::new(upstream)?);
        let mut channel = None;
        if dialler.upstream.protocol == Protocol::Grpc {
            let origin = dialler.upstream.url[..Position::BeforePath].to_owned();
            let dialler = dialler.clone();
            let dial = tower::service_fn(move |_| {
                let dialler = dialler.clone();
                async move { dialler.dial().await }
            });
            let endpoint = Endpoint::from_shared(origin)?.connect_timeout(SEND_TIMEOUT);
            channel = Some(endpoint.connect_with_connector_lazy(dial));
        }
        Ok(Self { dialler, channel })
    }

    pub async fn send(&self, signal: Signal, batch: Bytes) -> Result<(), Failure> {
        let sending = async {
            match self.channel.clone() {
                Some(channel) => Ok(self.call(channel, signal, batch).await?),
                None => self.post(signal, batch).await,
            }
        };
        let sent = tokio::time::timeout(SEND_TIMEOUT, sending).await;
        sent.map_err(|_| Failure::Silent)?
    }

    async fn call(&self, channel: Channel, signal: Signal, batch: Bytes) -> Result<(), Status> {
        match signal {
            Signal::Traces => {
                let request = self.request::<ExportTraceServiceRequest>(batch)?;
                TraceServiceClient::new(channel).export(request).await?;
            }
            Signal::Metrics => {
                let request = self.request::<ExportMetricsServiceRequest>(batch)?;
                MetricsServiceClient::new(channel).export(request).await?;
            }
        }
        Ok(())
    }

    fn request<T: Message + Default>(&self, batch: Bytes) -> Result<tonic::Request<T>, Status> {
        let message = T::decode(batch).map_err(|_| Status::internal("a batch is damaged"))?;
        let mut request = tonic::Request::new(message);
        *request.metadata_mut() = MetadataMap::from_headers(self.dialler.upstream.headers.clone());
        Ok(request)
    }

    /// Only the reply's status is read, and no redirect is followed.
    async fn post(&self, signal: Signal, batch: Bytes) -> Result<(), Failure> {
        let Upstream { url, headers, .. } = &self.dialler.upstream;
        let path = format!("{}/v1/{signal}", url.path().trim_end_matches('/'));
        let mut request = Request::post(path)
            .header(HOST, &url[Position::BeforeHost..Position::BeforePath])
            .header(CONTENT_TYPE, "application/x-protobuf")
            .body(Full::new(batch))
            .map_err(io::Error::other)?;
        request.headers_mut().extend(headers.clone());

        let handshake = hyper::client::conn::http1::handshake(self.dialler.dial().await?);
        let (mut sender, connection) = handshake.await.map_err(|_| Failure::Silent)?;
        let status = async move {
            sender
                .send_request(request)
                .await
                .map(|reply| reply.status())
        };
        match tokio::join!(status, connection).0 {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(Failure::Http(status)),
            Err(_) => Err(Failure::Silent),
        }
    }
}

impl Dialler {
    fn new(upstream: Upstream) -> anyhow::Result<Self> {
        let mut tls = None;
        if upstream.url.scheme() == "https" {
            let mut config = ClientConfig::builder_with_provider(bulkhead_mesh::pki::provider())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(upstream.roots.clone())
                .with_no_client_auth();
            config.alpn_protocols = match upstream.protocol {
                Protocol::Grpc => vec![b"h2".to_vec()],
                Protocol::Http => vec![b"http/1.1".to_vec()],
            };
            let name = ServerName::try_from(upstream.host.clone())?;
            tls = Some((TlsConnector::from(Arc::new(config)), name));
        }
        Ok(Self { upstream, tls })
    }

    async fn dial(&self) -> io::Result<TokioIo<Either<TcpStream, TlsStream<TcpStream>>>> {
        let stream = TcpStream::connect((self.upstream.host.as_str(), self.upstream.port)).await?;
        stream.set_nodelay(true)?;
        Ok(TokioIo::new(match &self.tls {
            None => Either::Left(stream),
            Some((tls, name)) => Either::Right(tls.connect(name.clone(), stream).await?),
        }))
    }
}

impl Failure {
    /// Whether trying again may work.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Silent => true,
            Self::Http(status) => matches!(status.as_u16(), 429 | 502 | 503 | 504),
            Self::Grpc(code) => matches!(
                code,
                Code::Aborted | Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable
            ),
        }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        // A status has a source only when it was made here, from a failed connection.
        let mut causes = std::iter::successors(std::error::Error::source(&status), |e| e.source());
        match causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
            Some(cause) => Self::Unreachable(io::Error::new(cause.kind(), cause.to_string())),
            None => Self::Grpc(status.code()),
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
        })
    }
}
