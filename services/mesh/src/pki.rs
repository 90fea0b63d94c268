//! The mesh's certificates: issuing them, and the TLS settings that use them.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::Service;

/// How long a mesh certificate lasts. Every `up` issues new ones.
pub const VALIDITY: Duration = Duration::from_secs(365 * 24 * 3600);
const BACKDATE: Duration = Duration::from_secs(3600);

/// A certificate authority whose key lives only in this value.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn generate() -> Result<Self> {
        let mut params = params("Bulkhead mesh CA", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self(CertifiedIssuer::self_signed(
            params,
            KeyPair::generate()?,
        )?))
    }

    /// The contents of an identity file for the holder of this name.
    pub fn issue(&self, name: &str) -> Result<String> {
        let mut params = params(name, vec![name.to_owned()])?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.0)?;
        Ok([key.serialize_pem(), certificate.pem(), self.0.pem()].concat())
    }
}

fn params(common_name: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.not_before = (SystemTime::now() - BACKDATE).into();
    params.not_after = (SystemTime::now() + VALIDITY).into();
    Ok(params)
}

/// An identity file, read. Each connection reads it anew, so renewal needs no restart.
pub struct Identity {
    pub key: PrivateKeyDer<'static>,
    pub certificate: CertificateDer<'static>,
    pub roots: Arc<RootCertStore>,
}

impl Identity {
    pub fn load(path: &Path) -> Result<Self> {
        let read = || Self::from_pem(&std::fs::read(path)?);
        read().with_context(|| {
            format!(
                "cannot use {}; run `bulkhead up` to renew it",
                path.display()
            )
        })
    }

    pub fn from_pem(pem: &[u8]) -> Result<Self> {
        let mut certificates = CertificateDer::pem_slice_iter(pem);
        let certificate = certificates.next().context("it has no certificate")??;
        let mut roots = RootCertStore::empty();
        roots.add(certificates.next().context("it has no CA certificate")??)?;
        Ok(Self {
            key: PrivateKeyDer::from_pem_slice(pem)?,
            certificate,
            roots: Arc::new(roots),
        })
    }

    pub fn client_config(self) -> Result<ClientConfig> {
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(self.roots)
            .with_client_auth_cert(vec![self.certificate], self.key)?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }

    pub(crate) fn server_config(self) -> Result<ServerConfig> {
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots, provider());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(vec![self.certificate], self.key)?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// The cryptography behind every TLS connection that Bulkhead makes or accepts.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with no CMake"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) fn server_name(service: Service) -> ServerName<'static> {
    ServerName::try_from(service.name()).expect("service names are DNS labels")
}

/// The service that an already verified certificate names.
pub(crate) fn holder(certificate: &CertificateDer<'_>) -> Option<Service> {
    let certificate = ParsedCertificate::try_from(certificate).ok()?;
    let names =
        |service| rustls::client::verify_server_name(&certificate, &server_name(service)).is_ok();
    Service::MEMBERS.into_iter().find(|&service| names(service))
}
