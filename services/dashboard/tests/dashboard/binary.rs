//! The binary that Compose runs.

use std::fs;
use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::Arc;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use rcgen::generate_simple_self_signed;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio_rustls::TlsAcceptor;

use crate::support::{HOST, KEY, StandIn};

fn root(login: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    let identity = root.path().join("identity/dashboard");
    fs::create_dir_all(&identity).unwrap();
    fs::create_dir(root.path().join("trust")).unwrap();
    fs::write(identity.join("token"), "viewer\n").unwrap();
    fs::write(identity.join("login"), format!("{login}\n")).unwrap();
    root
}

fn spawn(root: &TempDir, gateway: &str) -> Child {
    Command::new(env!("CARGO_BIN_EXE_bulkhead-dashboard"))
        .env("BULKHEAD_ROOT", root.path())
        .env("BULKHEAD_GATEWAY", gateway)
        .env("BULKHEAD_BIND", "127.0.0.1:0")
        .env("BULKHEAD_DASHBOARD_PORT", "8788")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// Starts the binary, makes one request, and stops it as Compose does.
async fn ask(root: &TempDir, gateway: SocketAddr, request: &str) -> String {
    let mut child = spawn(root, &format!("http://{gateway}"));
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let line = lines.next_line().await.unwrap().unwrap();
    let address = line.strip_prefix("listening on ").unwrap();
    let mut socket = TcpStream::connect(address).await.unwrap();
    let head = format!(
        "{request} HTTP/1.0\r\nhost: {HOST}\r\norigin: http://{HOST}\r\n\
         authorization: Bearer {KEY}\r\n\r\n"
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.unwrap();

    let pid = Pid::from_raw(child.id().unwrap().cast_signed()).unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    let ended = child.wait_with_output().await.unwrap();
    assert!(
        ended.status.success() && ended.stderr.is_empty(),
        "{ended:?}"
    );
    assert_eq!(lines.next_line().await.unwrap(), None);
    reply
}

/// Returns its address and certificate.
async fn serve_tls(gateway: &StandIn) -> (SocketAddr, String) {
    let own = generate_simple_self_signed(["gateway.test".into()]).unwrap();
    let pem = own.cert.pem();
    let config = rustls::ServerConfig::builder_with_provider(bulkhead_mesh::pki::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.into()], own.signing_key.into());
    let tls = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, router) = (listener.local_addr().unwrap(), gateway.router());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(socket) = tls.accept(socket).await else {
                continue;
            };
            let service = TowerToHyperService::new(router.clone());
            let server = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(socket), service));
        }
    });
    (address, pem)
}

#[tokio::test]
async fn its_token_goes_only_to_the_pinned_gateway_and_only_to_read() {
    let (root, gateway) = (root(KEY), StandIn::default());
    gateway.always("GetStatus", ());
    let (address, certificate) = serve_tls(&gateway).await;
    let (impostor, _) = serve_tls(&gateway).await;
    fs::write(root.path().join("trust/gateway.crt"), certificate).unwrap();

    let reply = ask(&root, impostor, "GET /api/status").await;
    assert!(reply.contains("cannot reach the gateway"), "{reply}");
    let reply = ask(&root, address, "POST /api/sessions/x/stop").await;
    assert!(reply.contains("404 Not Found"), "{reply}");
    assert!(gateway.tokens.lock().unwrap().is_empty());

    let reply = ask(&root, address, "GET /api/status").await;
    assert!(reply.contains("200 OK"), "{reply}");
    assert_eq!(*gateway.tokens.lock().unwrap(), ["Bearer viewer"]);
}

#[tokio::test]
async fn it_will_not_start_with_a_weak_key_or_an_https_gateway_that_it_cannot_pin() {
    for (login, gateway, saying) in [
        ("", "http://127.0.0.1:1", "at least 16"),
        (KEY, "https://127.0.0.1:1", "gateway.crt"),
    ] {
        let root = root(login);
        let mut child = spawn(&root, gateway);
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next_line().await.unwrap(), None);
        let ended = child.wait_with_output().await.unwrap();
        let said = String::from_utf8_lossy(&ended.stderr);
        assert!(!ended.status.success() && said.contains(saying), "{said}");
    }
}
