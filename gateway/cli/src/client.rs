//! A connection to the gateway, as one of this home's operators.

mod tls;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bulkhead_grants::OperatorName;
use bulkhead_proto::gateway::v1::audit_service_client::AuditServiceClient;
use bulkhead_proto::gateway::v1::change_service_client::ChangeServiceClient;
use bulkhead_proto::gateway::v1::file_service_client::FileServiceClient;
use bulkhead_proto::gateway::v1::secret_service_client::SecretServiceClient;
use bulkhead_proto::gateway::v1::session_service_client::SessionServiceClient;
use bulkhead_proto::gateway::v1::status_service_client::StatusServiceClient;
use secrecy::ExposeSecret;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Endpoint;
use tonic::{Request, Status};
use url::{Host, Url};

use crate::home::Home;
use crate::identity::Identity;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For a reply to begin. A stream may then last as long as it likes.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
/// A gateway that leaves a ping unanswered this long is taken for dead.
const PING_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 64 << 20;

/// Carries the operator's token on every call.
pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

/// Nothing answers at the gateway's address.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the gateway at {address}: {cause}; start it with `bulkhead up`")]
pub struct Unreachable {
    address: String,
    cause: String,
}

/// The gateway's services. Clones share one connection.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    identity: Identity,
}

impl Client {
    /// Connects as `by`, or as the home's default operator.
    pub async fn connect(home: &Home, by: Option<&OperatorName>) -> Result<Self> {
        let address = home.address()?;
        let identity = Identity::find(home, by)?;
        let bearer = Bearer::of(&identity)?;
        let channel = InterceptedService::new(dial(home, &address).await?, bearer);
        Ok(Self { channel, identity })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn status(&self) -> StatusServiceClient<Channel> {
        StatusServiceClient::new(self.channel.clone())
    }

    pub fn sessions(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.channel.clone())
    }

    pub fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.channel.clone())
    }

    pub fn changes(&self) -> ChangeServiceClient<Channel> {
        ChangeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub fn secrets(&self) -> SecretServiceClient<Channel> {
        SecretServiceClient::new(self.channel.clone())
    }

    pub fn audit(&self) -> AuditServiceClient<Channel> {
        AuditServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }
}

pub async fn dial(home: &Home, address: &str) -> Result<tonic::transport::Channel> {
    let malformed = || format!("the gateway's address, {address}, is not an http or https URL");
    let url = Url::parse(address).with_context(malformed)?;
    let (Some(host), Some(port)) = (url.host(), url.port_or_known_default()) else {
        bail!(malformed());
    };
    // tonic is told `http` either way, since TLS is the connector's business.
    let endpoint = Endpoint::from_shared(format!("http://{host}:{port}"))?
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(CALL_TIMEOUT)
        .http2_keep_alive_interval(PING_TIMEOUT)
        .keep_alive_timeout(PING_TIMEOUT);
    let connected = match url.scheme() {
        "https" => {
            let connector = tls::connector(home, &host, port)?;
            endpoint.connect_with_connector(connector).await
        }
        "http" => {
            ensure!(
                is_loopback(&host),
                "{address} would send your token in the clear; use an https address"
            );
            endpoint.connect().await
        }
        _ => bail!(malformed()),
    };
    connected.map_err(|error| {
        let error = anyhow::Error::from(error);
        if let Some(why) = tls::refusal(&error) {
            return anyhow::anyhow!(
                "cannot trust the gateway at {address}: {why}; put its CA certificate in {}",
                tls::ca_file(home).display()
            );
        }
        let (address, cause) = (address.to_owned(), error.root_cause().to_string());
        Unreachable { address, cause }.into()
    })
}

fn is_loopback(host: &Host<&str>) -> bool {
    match host {
        Host::Domain(name) => *name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    }
}

/// Adds the `authorization` header.
#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Bearer {
    fn of(identity: &Identity) -> Result<Self> {
        let header = format!("Bearer {}", identity.token()?.expose_secret());
        let mut value: AsciiMetadataValue = header.parse().with_context(|| {
            let name = identity.name();
            format!("{name}'s token is damaged; make a new one with `bulkhead operator token {name} --rotate`")
        })?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let metadata = request.metadata_mut();
        metadata.insert("authorization", self.0.clone());
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_may_go_without_tls() {
        for (url, plain) in [
            ("http://127.0.0.1:1", true),
            ("http://[::1]:1", true),
            ("http://LOCALHOST:1", true),
            ("http://localhost.test:1", false),
            ("http://192.0.2.1:1", false),
        ] {
            let url = Url::parse(url).unwrap();
            assert_eq!(is_loopback(&url.host().unwrap()), plain, "{url}");
        }
    }
}
