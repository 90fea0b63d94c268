//! What the command line and the dashboard share as clients of the gateway, which they take for a
//! courier that may lie.

mod review;
pub mod tls;

use anyhow::Context;
use bulkhead_grants::DeploymentId;
use bulkhead_proto::gateway::v1::audit_service_client::AuditServiceClient;
use bulkhead_proto::gateway::v1::change_service_client::ChangeServiceClient;
use bulkhead_proto::gateway::v1::file_service_client::FileServiceClient;
use bulkhead_proto::gateway::v1::secret_service_client::SecretServiceClient;
use bulkhead_proto::gateway::v1::session_service_client::SessionServiceClient;
use bulkhead_proto::gateway::v1::status_service_client::StatusServiceClient;
use bulkhead_proto::gateway::v1::telemetry_service_client::TelemetryServiceClient;
use secrecy::{ExposeSecret, SecretString};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Status};

pub use review::{Checked, Progress};

const MAX_REPLY_BYTES: usize = 16 << 20;
const MAX_PAGES: usize = 100;
/// The most that the gateway puts on a page.
pub const PAGE_SIZE: u32 = 1000;

/// Carries a token on every call.
pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

/// The gateway's public services, called with one token. Clones share one connection.
#[derive(Clone)]
pub struct Gateway {
    channel: Channel,
    deployment: Option<DeploymentId>,
}

macro_rules! services {
    ($($name:ident: $client:ident,)*) => {$(
        pub fn $name(&self) -> $client<Channel> {
            $client::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
        }
    )*};
}

impl Gateway {
    pub fn new(channel: tonic::transport::Channel, token: &SecretString) -> anyhow::Result<Self> {
        let header = format!("Bearer {}", token.expose_secret()).parse();
        let mut header: AsciiMetadataValue = header.context("the token is damaged")?;
        header.set_sensitive(true);
        Ok(Self {
            channel: InterceptedService::new(channel, Bearer(header)),
            deployment: None,
        })
    }

    /// Refuses from now on to read a change that was made for any other deployment.
    pub fn expect_deployment(&mut self, id: DeploymentId) {
        self.deployment = Some(id);
    }

    services! {
        audit: AuditServiceClient,
        changes: ChangeServiceClient,
        files: FileServiceClient,
        secrets: SecretServiceClient,
        sessions: SessionServiceClient,
        status: StatusServiceClient,
        telemetry: TelemetryServiceClient,
    }
}

/// Adds the `authorization` header.
#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let metadata = request.metadata_mut();
        metadata.insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// A part of a reply that protobuf lets the gateway leave out, though the API does not.
pub fn required<T>(part: Option<T>) -> Result<T, Status> {
    let message = "the gateway's reply is incomplete; check its version with `bulkhead status`";
    part.ok_or_else(|| Status::internal(message))
}

/// The first `limit` items of a listing. `fetch` takes a page's token, and gives its items and the
/// next token.
pub async fn pages<T, Page>(limit: usize, fetch: impl Fn(String) -> Page) -> Result<Vec<T>, Status>
where
    Page: Future<Output = Result<(Vec<T>, String), Status>>,
{
    let (mut items, mut token) = (Vec::new(), String::new());
    for _ in 0..MAX_PAGES {
        let (page, next) = fetch(token).await?;
        items.extend(page);
        if next.is_empty() || items.len() >= limit {
            items.truncate(limit);
            return Ok(items);
        }
        token = next;
    }
    Err(Status::out_of_range(format!(
        "the listing runs past {MAX_PAGES} pages; narrow it to one group"
    )))
}
