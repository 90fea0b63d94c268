//! The program, on its own sockets.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::process::{Child, Command};

use crate::KEY;

/// The process, and the address that it printed unless it gave up.
async fn start(folder: &Path, listen: &str, key: &str) -> (Child, Option<String>) {
    fs::write(folder.join("key"), format!("{key}\n")).unwrap();
    let mut child = Command::new(env!("CARGO_BIN_EXE_bulkhead-demo-model"))
        .args(["--listen", listen, "--key-file", "key"])
        .current_dir(folder)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    (child, lines.next_line().await.unwrap())
}

async fn assert_serves(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    let request = format!("GET /v1/models HTTP/1.0\r\nx-api-key: {KEY}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    assert!(reply.contains("demo-1"), "{reply}");
}

#[tokio::test]
async fn it_serves_on_the_port_that_it_prints_until_terminated() {
    let folder = tempfile::tempdir().unwrap();
    let (mut child, address) = start(folder.path(), "127.0.0.1:0", KEY).await;
    assert_serves(TcpStream::connect(address.unwrap()).await.unwrap()).await;
    let pid = Pid::from_raw(child.id().unwrap().cast_signed()).unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    assert!(child.wait().await.unwrap().success());
}

#[tokio::test]
async fn it_replaces_a_stale_socket_but_not_a_live_one() {
    let folder = tempfile::tempdir().unwrap();
    let (mut first, _) = start(folder.path(), "unix:socket", KEY).await;
    assert_eq!(start(folder.path(), "unix:socket", KEY).await.1, None);
    first.kill().await.unwrap();

    let (_second, address) = start(folder.path(), "unix:socket", KEY).await;
    assert_eq!(address.unwrap(), "unix:socket");
    let socket = folder.path().join("socket");
    assert_eq!(
        fs::metadata(&socket).unwrap().permissions().mode() & 0o777,
        0o666
    );
    assert_serves(UnixStream::connect(socket).await.unwrap()).await;
}

#[tokio::test]
async fn it_will_not_replace_a_file() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(start(folder.path(), "unix:key", KEY).await.1, None);
    assert_eq!(
        fs::read_to_string(folder.path().join("key"))
            .unwrap()
            .trim(),
        KEY
    );
}

#[tokio::test]
async fn it_will_not_run_with_an_empty_key() {
    let folder = tempfile::tempdir().unwrap();
    let (mut child, address) = start(folder.path(), "127.0.0.1:0", "").await;
    assert_eq!(address, None);
    assert!(!child.wait().await.unwrap().success());
}
