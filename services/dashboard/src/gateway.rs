//! The gateway's public services, called with one token.

use anyhow::Context;
use bulkhead_proto::gateway::v1::audit_service_client::AuditServiceClient;
use bulkhead_proto::gateway::v1::change_service_client::ChangeServiceClient;
use bulkhead_proto::gateway::v1::session_service_client::SessionServiceClient;
use bulkhead_proto::gateway::v1::status_service_client::StatusServiceClient;
use bulkhead_proto::gateway::v1::telemetry_service_client::TelemetryServiceClient;
use secrecy::{ExposeSecret, SecretString};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Request, Status};

const MAX_REPLY_BYTES: usize = 16 << 20;

type Link = InterceptedService<Channel, Bearer>;

/// Clones share one connection.
#[derive(Clone)]
pub struct Gateway(Link);

macro_rules! services {
    ($($name:ident: $client:ident,)*) => {$(
        pub(crate) fn $name(&self) -> $client<Link> {
            $client::new(self.0.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
        }
    )*};
}

impl Gateway {
    pub fn new(channel: Channel, token: &SecretString) -> anyhow::Result<Self> {
        let header = format!("Bearer {}", token.expose_secret()).parse();
        let mut header: AsciiMetadataValue = header.context("the gateway token is damaged")?;
        header.set_sensitive(true);
        Ok(Self(InterceptedService::new(channel, Bearer(header))))
    }

    services! {
        audit: AuditServiceClient,
        changes: ChangeServiceClient,
        sessions: SessionServiceClient,
        status: StatusServiceClient,
        telemetry: TelemetryServiceClient,
    }
}

#[derive(Clone)]
pub(crate) struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let metadata = request.metadata_mut();
        metadata.insert("authorization", self.0.clone());
        Ok(request)
    }
}
