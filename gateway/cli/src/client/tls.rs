//! Whom the command line believes to be the gateway, at an https address.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bulkhead_mesh::Service;
use hyper_util::rt::TokioIo;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::Uri;
use tower::util::BoxService;
use url::Host;

use crate::home::Home;

type Connector = BoxService<Uri, TokioIo<TlsStream<TcpStream>>, io::Error>;

pub fn connector(home: &Home, host: &Host<&str>, port: u16) -> Result<Connector> {
    let host = host.to_string().replace(['[', ']'], "");
    let name = ServerName::try_from(host.clone())?;
    let tls = TlsConnector::from(Arc::new(config(home)?));
    Ok(BoxService::new(tower::service_fn(move |_| {
        let (tls, host, name) = (tls.clone(), host.clone(), name.clone());
        async move {
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            Ok(TokioIo::new(tls.connect(name, stream).await?))
        }
    })))
}

pub fn ca_file(home: &Home) -> PathBuf {
    home.root().join("ca.crt")
}

/// Why the server's certificate was refused, if that is what went wrong.
pub fn refusal(error: &anyhow::Error) -> Option<&rustls::Error> {
    let mut causes = error.chain();
    let tls = causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref());
    tls.filter(|error| matches!(error, rustls::Error::InvalidCertificate(_)))
}

fn config(home: &Home) -> Result<ClientConfig> {
    let own = certificates(&home.config_dir(Service::Gateway).join("tls.crt"))?;
    let authorities = certificates(&ca_file(home))?;
    let mut roots: RootCertStore = webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect();
    roots.add_parsable_certificates(authorities.iter().cloned());

    let provider = bulkhead_mesh::pki::provider();
    let public = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
    let verifier = Verifier {
        pinned: own.into_iter().take(1).chain(authorities).collect(),
        public: public.build()?,
    };
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    if !file.exists() {
        return Ok(Vec::new());
    }
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the certificates in {}", file.display()))
}

/// Takes a certificate that the home holds byte for byte, or one that a trusted authority issued
/// for the name. The first lets a self-signed certificate work however it was made, and lets the
/// host reach its own gateway by loopback. Either way the server must prove that it has the key.
#[derive(Debug)]
struct Verifier {
    pinned: Vec<CertificateDer<'static>>,
    public: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.pinned.iter().any(|pinned| pinned == certificate) {
            return Ok(ServerCertVerified::assertion());
        }
        self.public
            .verify_server_cert(certificate, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.public
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.public
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.public.supported_verify_schemes()
    }
}
