//! Who gets through the public port.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use bulkhead_gateway::{ACCESS, PUBLIC_ACCESS, Settings};
use bulkhead_grants::Posture;
use bulkhead_grants::operators::Role;
use bulkhead_mesh::{Service, pki};
use bulkhead_proto::gateway::v1::submit_change_request::Source;
use bulkhead_proto::gateway::v1::*;
use futures::stream;
use secrecy::ExposeSecret;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tonic::{Code, Request};
use tonic_reflection::pb::v1 as reflection;

use crate::world::{Client, World, egress};

const PENDING: &str = "/v1/changes/pending";

/// The code that an empty request gets.
async fn probe(client: &Client, path: &str) -> Code {
    let mut grpc = tonic::client::Grpc::new(client.0.clone());
    grpc.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    let reply = grpc
        .server_streaming(Request::new(()), path.parse().unwrap(), codec)
        .await;
    reply.map_or_else(|status| status.code(), |_| Code::Ok)
}

async fn get(mut stream: impl AsyncRead + AsyncWrite + Unpin, token: &str) -> String {
    let request = format!(
        "GET {PENDING} HTTP/1.1\r\nhost: gateway.test\r\nauthorization: Bearer {token}\r\nconnection: close\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    let _ = stream.read_to_end(&mut reply).await;
    String::from_utf8_lossy(&reply).into_owned()
}

#[test]
fn the_tables_cover_the_public_api_and_give_the_mesh_nothing() {
    bulkhead_testkit::assert_table_covers(ACCESS, &[]);
    let rows = PUBLIC_ACCESS
        .iter()
        .filter(|(_, path)| path.starts_with("/bulkhead."));
    let rows: Vec<_> = rows.map(|(_, path)| (Service::Gateway, *path)).collect();
    bulkhead_testkit::assert_table_covers(rows.leak(), &["bulkhead.gateway.v1"]);
}

#[tokio::test]
async fn every_call_needs_a_token_and_a_viewer_can_only_read() {
    let world = World::start(Posture::Demo).await;
    let (alice, viewer) = (
        world.alice(),
        world.client(&world.issue("vera", Role::Viewer)),
    );
    let strangers = [world.client(""), world.client("bkh_guess")];

    for (_, path) in PUBLIC_ACCESS.iter().filter(|(_, path)| *path != PENDING) {
        let rpc = path.rsplit('/').next().unwrap();
        let verbs = [
            "Get",
            "List",
            "Read",
            "Search",
            "Watch",
            "Verify",
            "Resolve",
            "ServerReflection",
        ];
        // Reading files pauses the sandbox and shows its work, so that takes an operator.
        let reads = rpc != "ReadFiles" && verbs.iter().any(|verb| rpc.starts_with(verb));
        for stranger in &strangers {
            assert_eq!(probe(stranger, path).await, Code::Unauthenticated, "{path}");
        }
        assert_eq!(
            probe(&viewer, path).await != Code::PermissionDenied,
            reads,
            "{path}"
        );
        let code = probe(&alice, path).await;
        assert!(
            ![Code::Unauthenticated, Code::PermissionDenied].contains(&code),
            "{path}"
        );
    }
    assert_eq!(
        probe(&strangers[0], "/grpc.health.v1.Health/Check").await,
        Code::Ok
    );
    let private = "/bulkhead.enforcer.v1.EnforcerService/Apply";
    assert_eq!(probe(&alice, private).await, Code::PermissionDenied);
}

#[tokio::test]
async fn a_revoked_token_fails_at_once_and_its_streams_end() {
    let world = World::start(Posture::Demo).await;
    let bob = world.client(&world.issue("bob", Role::Operator));
    let watch = bob
        .changes()
        .watch_changes(WatchChangesRequest::default())
        .await;
    let mut watch = watch.unwrap().into_inner();

    world.issue("bob", Role::Operator);
    assert_refused!(
        bob.changes().list_groups(ListGroupsRequest {}).await,
        Unauthenticated,
        "revoked"
    );
    world.hold(egress("unseen")).await;
    assert_refused!(watch.message().await, Unauthenticated, "revoked");

    world.write_trust("operators.toml", "not toml");
    let groups = world
        .alice()
        .changes()
        .list_groups(ListGroupsRequest {})
        .await;
    assert_refused!(groups, Unauthenticated, "cannot be read");
}

#[tokio::test]
async fn reflection_lists_the_public_services_alone() {
    use reflection::server_reflection_request::MessageRequest;
    use reflection::server_reflection_response::MessageResponse;

    let world = World::start(Posture::Demo).await;
    let mut client =
        reflection::server_reflection_client::ServerReflectionClient::new(world.alice().0);
    let request = reflection::ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let replies = client.server_reflection_info(stream::iter([request])).await;
    let reply = replies
        .unwrap()
        .into_inner()
        .message()
        .await
        .unwrap()
        .unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = reply.message_response else {
        panic!("{reply:?}");
    };
    let mut listed: BTreeSet<_> = list.service.iter().map(|service| &*service.name).collect();
    assert!(listed.contains("grpc.health.v1.Health"));
    listed.retain(|name| !name.starts_with("grpc."));
    let public = bulkhead_proto::rpc_paths("bulkhead.gateway.v1");
    assert_eq!(
        listed,
        public
            .iter()
            .filter_map(|path| path.split('/').nth(1))
            .collect()
    );
}

#[tokio::test]
async fn pending_changes_are_served_as_json_to_the_same_token() {
    let world = World::start(Posture::Demo).await;
    let change = world.hold(egress("docs")).await;
    let connect = async || TcpStream::connect(world.address).await.unwrap();

    assert!(
        get(connect().await, "wrong")
            .await
            .starts_with("HTTP/1.1 401")
    );
    let reply = get(connect().await, world.fixture.token.expose_secret()).await;
    let json: serde_json::Value =
        serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(json[0]["id"], change.id().as_str());
    assert_eq!(json[0]["state"], "pending");
    assert_eq!(json[0]["requester_kind"], "operator");
    assert_eq!(json[0]["create_time"], change.created_at().to_string());
    assert!(json[0].get("document").is_none());
}

#[tokio::test]
async fn an_oversized_message_and_a_silent_connection_are_refused() {
    let world = World::start(Posture::Demo).await;
    let mut silent = TcpStream::connect(world.address).await.unwrap();
    let preface_and_settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    silent.write_all(preface_and_settings).await.unwrap();
    let huge = world
        .alice()
        .submit_from(Source::Policy("#".repeat(3 << 20)))
        .await;
    assert_refused!(huge, OutOfRange, "too large");
    let mut heard = Vec::new();
    let closed = tokio::time::timeout(
        std::time::Duration::from_secs(60),
        silent.read_to_end(&mut heard),
    );
    assert!(closed.await.is_ok());
}

#[tokio::test]
async fn any_address_but_loopback_requires_tls() {
    let mut world = World::new(Posture::Demo);
    world.settings = Settings {
        published_on: [192, 0, 2, 1].into(),
        ..Settings::default()
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let plain = bulkhead_gateway::serve(
        world.fixture.mesh(Service::Gateway),
        world.settings.clone(),
        listener,
    );
    let refusal = tokio::time::timeout(std::time::Duration::from_secs(60), plain)
        .await
        .unwrap();
    assert!(refusal.unwrap_err().to_string().contains("requires TLS"));

    let issued = rcgen::generate_simple_self_signed(["gateway.test".to_owned()]).unwrap();
    let config = world.fixture.layout.config(Service::Gateway);
    fs::write(config.join("tls.crt"), issued.cert.pem()).unwrap();
    fs::write(config.join("tls.key"), issued.signing_key.serialize_pem()).unwrap();
    world.up(Service::Gateway).await;

    let mut roots = rustls::RootCertStore::empty();
    roots.add(issued.cert.der().clone()).unwrap();
    let tls = rustls::ClientConfig::builder_with_provider(pki::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connect = async || TcpStream::connect(world.address).await.unwrap();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(tls));
    let secured = connector
        .connect("gateway.test".try_into().unwrap(), connect().await)
        .await;
    let token = world.fixture.token.expose_secret();
    assert!(
        get(secured.unwrap(), token)
            .await
            .starts_with("HTTP/1.1 200")
    );
    assert!(!get(connect().await, token).await.starts_with("HTTP"));
}
