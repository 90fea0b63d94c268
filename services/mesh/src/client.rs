//! Calling another member of the mesh.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Endpoint;

use crate::pki::{self, Identity};
use crate::telemetry::Propagate;
use crate::{Mesh, Service};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection to one service. It dials when first used and again after a failure, and carries
/// the caller's trace. A call to a service that is down fails at once, as `Unavailable`.
pub type Channel = InterceptedService<tonic::transport::Channel, Propagate>;

impl Mesh {
    pub fn connect(&self, server: Service) -> Channel {
        let identity = self.layout.identity_file(self.service);
        let tls = move || Identity::load(&identity)?.client_config();
        connect_as(tls, server, self.layout.socket_file(server))
    }
}

/// As [`Mesh::connect`], with any TLS settings and any socket.
pub fn connect_as(
    tls: impl Fn() -> Result<ClientConfig> + Send + Sync + 'static,
    server: Service,
    socket: PathBuf,
) -> Channel {
    let dial = tower::service_fn(move |_| {
        let (tls, socket) = (tls(), socket.clone());
        async move {
            let stream = UnixStream::connect(socket).await;
            let stream = stream.with_context(|| format!("the {server} is not running"))?;
            let connector = TlsConnector::from(Arc::new(tls?));
            anyhow::Ok(TokioIo::new(
                connector.connect(pki::server_name(server), stream).await?,
            ))
        }
    });
    let endpoint = Endpoint::from_static("http://mesh").connect_timeout(CONNECT_TIMEOUT);
    InterceptedService::new(endpoint.connect_with_connector_lazy(dial), Propagate)
}
