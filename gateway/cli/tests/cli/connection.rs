use std::fs;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio::net::TcpSocket;

use crate::gateway::Gateway;
use crate::host::Host;

fn https_host(certificate: &CertificateDer<'static>, key: &KeyPair) -> Host {
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let config = ServerConfig::builder_with_provider(bulkhead_mesh::pki::provider());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let config = config.with_single_cert(vec![certificate.clone()], key.into());
    let host = Host::with(Gateway::start(Some(Arc::new(config.unwrap()).into())));
    let address = format!("https://127.0.0.1:{}", host.gateway.port);
    fs::write(host.root.join("address"), address).unwrap();
    host.gateway.always("ListGroups", ());
    host
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[test]
fn the_gateways_own_certificate_is_trusted_and_a_strangers_is_not() {
    let own = authority("gateway.test");
    let host = https_host(own.der(), own.key());
    let file = host.root.join("config/gateway/tls.crt");
    fs::write(&file, authority("gateway.test").pem()).unwrap();
    host.run("group list").fails(1, "cannot trust the gateway");
    assert!(!host.gateway.was_called("ListGroups"));

    fs::write(&file, own.pem()).unwrap();
    host.run("group list").succeeds();
}

#[test]
fn a_certificate_from_the_homes_authority_must_name_the_address() {
    for (name, code) in [("127.0.0.1", 0), ("other.test", 1)] {
        let (ca, key) = (authority("ca.test"), KeyPair::generate().unwrap());
        let params = CertificateParams::new([name.to_owned()]).unwrap();
        let host = https_host(params.signed_by(&key, &ca).unwrap().der(), &key);
        fs::write(host.root.join("ca.crt"), ca.pem()).unwrap();
        assert_eq!(host.run("group list").code, Some(code), "{name}");
    }
}

#[test]
fn an_absent_gateway_says_to_start_one() {
    let host = Host::new();
    // Bound and never listening, so that no one else can be given the port.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = format!("http://{}", closed.local_addr().unwrap());
    fs::write(host.root.join("address"), address).unwrap();
    host.run("session list").fails(3, "bulkhead up");
    host.run("run --group dev true").fails(125, "bulkhead up");

    fs::remove_file(host.root.join("address")).unwrap();
    host.run("session list").fails(1, "bulkhead up");
}
