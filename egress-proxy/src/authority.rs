//! The certificate authority that only sandboxes trust.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use bulkhead_grants::{Host, random};
use bulkhead_mesh::layout::write_atomically;
use bulkhead_mesh::pki::provider;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::NoServerSessionStorage;
use rustls::sign::CertifiedKey;
use zeroize::Zeroizing;

use crate::lock;

/// The key, then the certificate.
const FILE: &str = "ca.pem";
const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 20 * 365;
const LEAF_DAYS: u32 = 30;
const MAX_LEAVES: usize = 512;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate_pem: String,
    /// With when each was issued.
    leaves: Mutex<HashMap<Host, (SystemTime, Arc<ServerConfig>)>>,
}

impl Authority {
    /// Makes the CA on first use. A damaged one is never replaced, as running sandboxes trust it.
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        let open = || {
            if !path.try_exists()? {
                let key = KeyPair::generate()?;
                let certificate = ca_params().self_signed(&key)?;
                let pem = Zeroizing::new(key.serialize_pem() + &certificate.pem());
                write_atomically(&path, pem.as_bytes(), 0o600, None)?;
            }
            Self::from_pem(&Zeroizing::new(std::fs::read_to_string(&path)?))
        };
        open().with_context(|| {
            format!(
                "cannot use the CA in {}; restore a backup, or delete it and restart all sessions",
                path.display()
            )
        })
    }

    fn from_pem(pem: &str) -> Result<Self> {
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())?;
        let start = pem.find("-----BEGIN CERTIFICATE-----");
        let certificate_pem = &pem[start.context("it has no certificate")?..];
        anyhow::ensure!(
            !certificate_pem.contains("PRIVATE KEY"),
            "its key must come first"
        );
        let certificate = CertificateDer::from_pem_slice(certificate_pem.as_bytes())?;
        CertifiedKey::from_der(vec![certificate], key.clone_key(), &provider())?;
        Ok(Self {
            issuer: Issuer::new(ca_params(), KeyPair::try_from(&key)?),
            certificate_pem: certificate_pem.to_owned(),
            leaves: Mutex::default(),
        })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    /// TLS settings with which to answer as this host.
    pub fn server_config(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        if let Some((issued, config)) = lock(&self.leaves).get(host)
            && issued.elapsed().is_ok_and(|age| age < DAY)
        {
            return Ok(config.clone());
        }
        let config = Arc::new(self.issue(host)?);
        let mut leaves = lock(&self.leaves);
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        leaves.insert(host.clone(), (SystemTime::now(), config.clone()));
        Ok(config)
    }

    fn issue(&self, host: &Host) -> Result<ServerConfig> {
        let mut params = params("Bulkhead egress proxy", LEAF_DAYS);
        params.subject_alt_names = vec![match host.address() {
            Some(address) => SanType::IpAddress(address),
            None => SanType::DnsName(host.to_string().try_into()?),
        }];
        // Strict verifiers, such as Python's, want both key identifiers and explicit usages.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key.into())?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

fn ca_params() -> CertificateParams {
    let mut params = params("Bulkhead sandbox CA", CA_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn params(common_name: &str, days: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    (params.distinguished_name).push(DnType::CommonName, common_name);
    params.serial_number = Some(random::<16>().to_vec().into());
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    params
}
