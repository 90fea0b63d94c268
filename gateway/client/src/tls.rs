//! Whom a client believes to be the gateway, at an https address.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use hyper_util::rt::TokioIo;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Endpoint, Uri};
use tower::util::BoxService;

pub type Connector = BoxService<Uri, TokioIo<TlsStream<TcpStream>>, io::Error>;

/// Takes a certificate that is `pinned` byte for byte, or one that any of the `roots` issued for
/// the endpoint's name. The first lets a self-signed certificate work however it was made, and
/// lets the host reach its own gateway by loopback. Either way the server must have the key.
///
/// The endpoint's scheme must be `http`, or tonic would add TLS of its own.
pub fn connector(
    endpoint: &Endpoint,
    pinned: Vec<CertificateDer<'static>>,
    roots: Option<RootCertStore>,
) -> Result<Connector> {
    let provider = bulkhead_mesh::pki::provider();
    let issued = roots.map(|roots| {
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()
    });
    let verifier = Verifier {
        pinned,
        issued: issued.transpose()?,
        algorithms: provider.signature_verification_algorithms,
    };
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let tls = TlsConnector::from(Arc::new(config));

    let uri = endpoint.uri();
    let host = uri.host().unwrap_or_default().replace(['[', ']'], "");
    let name = ServerName::try_from(host.clone())?;
    let address = (host, uri.port_u16().unwrap_or(443));
    Ok(BoxService::new(tower::service_fn(move |_| {
        let (tls, address, name) = (tls.clone(), address.clone(), name.clone());
        async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(TokioIo::new(tls.connect(name, stream).await?))
        }
    })))
}

#[derive(Debug)]
struct Verifier {
    pinned: Vec<CertificateDer<'static>>,
    issued: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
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
        let issued = self
            .issued
            .as_ref()
            .ok_or(CertificateError::UnknownIssuer)?;
        issued.verify_server_cert(certificate, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
