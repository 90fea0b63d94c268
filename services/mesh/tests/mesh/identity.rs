//! Who may talk to whom.

use std::fs;

use bulkhead_mesh::pki::{self, Authority, Identity};
use bulkhead_mesh::{Service, connect_as};
use bulkhead_proto::enforcer::v1::ApplyRequest;
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use rustls::ClientConfig;
use rustls::version::{TLS12, TLS13};
use tokio::net::UnixStream;
use tonic::Code;

use crate::support::{SERVER, Site, call};

fn gateway(site: &Site) -> Identity {
    Identity::load(&site.layout.identity_file(Service::Gateway)).unwrap()
}

async fn is_served(site: &Site, tls: ClientConfig) -> bool {
    let socket = site.layout.socket_file(SERVER);
    let channel = connect_as(move || Ok(tls.clone()), SERVER, socket);
    let status = call(channel).await.err();
    // A refusal by the access table would mean that the handshake had let the caller in.
    let code = status.as_ref().map(tonic::Status::code);
    assert_ne!(code, Some(Code::PermissionDenied));
    status.is_none()
}

#[tokio::test]
async fn a_call_needs_a_row_for_its_caller_and_its_method() {
    let site = Site::new();
    site.serve().await;
    assert!(call(site.channel(Service::Gateway)).await.is_ok());
    for caller in [Service::Isolator, Service::Keyvault, Service::EgressProxy] {
        let status = call(site.channel(caller)).await.unwrap_err();
        assert_eq!(status.code(), Code::PermissionDenied);
    }
    let mut client = EnforcerServiceClient::new(site.channel(Service::Gateway));
    let status = client.apply(ApplyRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), Code::PermissionDenied);
}

#[tokio::test]
async fn only_the_gateway_and_the_service_itself_may_check_its_health() {
    let site = Site::new();
    site.serve().await;
    for caller in Service::MEMBERS {
        let answered = site.mesh(caller).check_health(SERVER).await.is_ok();
        assert_eq!(answered, [Service::Gateway, SERVER].contains(&caller));
    }
}

#[tokio::test]
async fn a_certificate_that_names_no_service_may_call_nothing() {
    let site = Site::new();
    site.serve().await;
    for name in ["stranger", "gateway.test", "not-gateway"] {
        site.issue(Service::Gateway, name);
        let status = call(site.channel(Service::Gateway)).await.unwrap_err();
        assert_eq!(status.code(), Code::PermissionDenied);
    }
}

#[tokio::test]
async fn the_gateways_name_from_a_foreign_authority_is_refused() {
    let site = Site::new();
    site.serve().await;
    let forged = Authority::generate().unwrap().issue("gateway").unwrap();
    let forged = Identity {
        roots: gateway(&site).roots,
        ..Identity::from_pem(forged.as_bytes()).unwrap()
    };
    assert!(!is_served(&site, forged.client_config().unwrap()).await);
    assert!(is_served(&site, gateway(&site).client_config().unwrap()).await);
}

#[tokio::test]
async fn a_caller_with_no_certificate_or_an_older_tls_is_refused() {
    let site = Site::new();
    site.serve().await;
    let builder = |version| {
        let builder = ClientConfig::builder_with_provider(pki::provider());
        let builder = builder.with_protocol_versions(&[version]).unwrap();
        builder.with_root_certificates(gateway(&site).roots)
    };
    let as_gateway = |version| {
        let identity = gateway(&site);
        let tls = builder(version).with_client_auth_cert(vec![identity.certificate], identity.key);
        tls.unwrap()
    };
    assert!(is_served(&site, as_gateway(&TLS13)).await);
    assert!(!is_served(&site, as_gateway(&TLS12)).await);
    assert!(!is_served(&site, builder(&TLS13).with_no_client_auth()).await);
}

#[tokio::test]
async fn a_client_refuses_another_service_on_the_servers_socket() {
    let site = Site::new();
    site.serve().await;
    site.issue(SERVER, Service::EgressProxy.name());
    let status = call(site.channel(Service::Gateway)).await.unwrap_err();
    assert!(status.message().contains("not valid for name"), "{status}");
}

#[tokio::test]
async fn renewal_needs_no_restart_and_ends_the_old_certificates() {
    let mut site = Site::new();
    site.serve().await;
    let (old, unused) = (gateway(&site), site.channel(Service::Gateway));
    site.authority = Authority::generate().unwrap();
    site.issue_all();

    assert!(call(unused).await.is_ok());
    let roots = gateway(&site).roots;
    let old = Identity { roots, ..old }.client_config().unwrap();
    assert!(!is_served(&site, old).await);
}

#[tokio::test]
async fn silent_and_failed_handshakes_do_not_stop_the_server() {
    let site = Site::new();
    site.serve().await;
    let socket = site.layout.socket_file(SERVER);
    let _silent = UnixStream::connect(&socket).await.unwrap();
    drop(UnixStream::connect(&socket).await.unwrap());
    fs::write(site.layout.identity_file(SERVER), "damaged").unwrap();
    assert!(call(site.channel(Service::Gateway)).await.is_err());

    site.issue(SERVER, SERVER.name());
    assert!(call(site.channel(Service::Gateway)).await.is_ok());
}
