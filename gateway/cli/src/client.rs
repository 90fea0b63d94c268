//! A connection to the gateway, as one of this home's operators.

use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bulkhead_client::{Gateway, tls};
use bulkhead_grants::{DeploymentId, OperatorName};
use bulkhead_mesh::Service;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tonic::transport::Endpoint;
use url::{Host, Url};

use crate::home::Home;
use crate::identity::Identity;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For a reply to begin. A stream may then last as long as it likes.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
/// A gateway that leaves a ping unanswered this long is taken for dead.
const PING_TIMEOUT: Duration = Duration::from_secs(30);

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
    gateway: Gateway,
    identity: Identity,
}

impl Client {
    /// Connects as `by`, or as the home's default operator.
    pub async fn connect(home: &Home, by: Option<&OperatorName>) -> Result<Self> {
        let address = home.address()?;
        let identity = Identity::find(home, by)?;
        let (name, token) = (identity.name(), identity.token()?);
        let gateway = Gateway::new(dial(home, &address).await?, &token).map_err(|_| {
            anyhow!("{name}'s token is damaged; make a new one with `bulkhead operator token {name} --rotate`")
        })?;
        Ok(Self { gateway, identity })
    }

    /// Reads no change that was made for any other deployment.
    pub fn of_deployment(mut self, id: DeploymentId) -> Self {
        self.gateway.expect_deployment(id);
        self
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }
}

impl Deref for Client {
    type Target = Gateway;

    fn deref(&self) -> &Gateway {
        &self.gateway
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
            let connector = connector(home, &endpoint)?;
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
        if let Some(why) = refusal(&error) {
            return anyhow!(
                "cannot trust the gateway at {address}: {why}; put its CA certificate in {}",
                ca_file(home).display()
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

/// Trusts the home's own certificate, the public authorities, and those in [`ca_file`].
fn connector(home: &Home, endpoint: &Endpoint) -> Result<tls::Connector> {
    let own = certificates(&home.config_dir(Service::Gateway).join("tls.crt"))?;
    let authorities = certificates(&ca_file(home))?;
    let mut roots: RootCertStore = webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect();
    roots.add_parsable_certificates(authorities.iter().cloned());
    let pinned = own.into_iter().take(1).chain(authorities).collect();
    tls::connector(endpoint, pinned, Some(roots))
}

fn ca_file(home: &Home) -> PathBuf {
    home.root().join("ca.crt")
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    if !file.exists() {
        return Ok(Vec::new());
    }
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the certificates in {}", file.display()))
}

/// Why the server's certificate was refused, if that is what went wrong.
fn refusal(error: &anyhow::Error) -> Option<&rustls::Error> {
    let mut causes = error.chain();
    let tls = causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref());
    tls.filter(|error| matches!(error, rustls::Error::InvalidCertificate(_)))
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
