//! A large HTTPS download through the proxy, beside nginx ending and reopening TLS.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bulkhead_proto::sandbox::CA_BUNDLE;
use bulkhead_tests::{DEBIAN, Run, free_port};
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;

use crate::Bench;
use crate::measure::{block_on, http_over, side_by_side};
use crate::nginx::{HOST, Nginx};
use crate::report::{ANY, Row, Target};
use crate::usage::Process;

const BYTES: usize = 1_000_000_000;

pub fn rows(bench: &mut Bench) -> Result<Vec<Row>> {
    let (bytes, runtimes) = (bench.scaled(BYTES, 0), bench.runtimes());
    let rig = bench.shared();
    let (port, socket) = (free_port(), rig.dir.join("download.sock"));
    // All holes, so that no disk is in the figure.
    let file = rig.dir.join("download");
    File::create(&file)?.set_len(bytes as u64)?;
    let (file, listen) = (file.display(), socket.display());
    let origin = format!(
        "server {{ listen 127.0.0.1:{port} ssl; output_buffers 2 256k; location = /file {{ alias {file}; }} }}"
    );
    let relay = format!(
        "server {{ listen unix:{listen} ssl; location / {{ proxy_pass https://127.0.0.1:{port}; }} }}"
    );
    let _servers = (
        Nginx::start(rig, "origin", &origin)?,
        Nginx::start(rig, "relay", &relay)?,
    );

    let host = format!("{HOST}:{port}");
    let group = rig.group(&format!(
        "image = \"{DEBIAN}\"\n[[egress]]\nhost = \"{host}\"\naddresses = [\"127.0.0.1\"]"
    ));
    let proxy = Process::of(&rig.container("egress-proxy"))?;
    let session = rig.start_settled(&group, "runc");
    let (egress, proxy_ca) = (
        session.egress_socket()?,
        session.exec(&["cat", CA_BUNDLE]).ok(),
    );
    let nginx_ca = fs::read_to_string(&rig.certificates.ca)?;
    proxy.reset_peak()?;
    let before = proxy.megabytes("VmRSS")?;

    let ours =
        || block_on(async { fetch(tunnel(&egress, &host).await?, &proxy_ca, &host, bytes).await });
    let baseline = || {
        block_on(async {
            fetch(UnixStream::connect(&socket).await?, &nginx_ca, &host, bytes).await
        })
    };
    let medians = side_by_side(3, ours, baseline)?;
    let mut rows = vec![Row::new(
        ("download", ANY),
        "MB/s",
        medians,
        Target::MinRatio(0.8),
    )];
    session.remove();

    let url = format!("https://{host}/file");
    let (ca, socket) = (
        rig.certificates.ca.to_string_lossy(),
        socket.to_string_lossy(),
    );
    for runtime in runtimes {
        let session = rig.start_settled(&group, runtime);
        let ours = || curl(session.exec(&["curl"]), &url, bytes);
        let flags = ["--noproxy", "*", "--cacert", &ca, "--unix-socket", &socket];
        let medians = side_by_side(1, ours, || curl(Run::new("curl", &flags), &url, bytes))?;
        rows.push(Row::new(
            ("download-curl", runtime),
            "MB/s",
            medians,
            Target::MinRatio(0.25),
        ));
        session.remove();
    }

    let (label, memory) = (
        ("download-memory", ANY),
        [proxy.megabytes("VmHWM")?, before],
    );
    rows.push(Row::new(label, "MB", memory, Target::MaxExcess(16.0)));
    Ok(rows)
}

/// What a client with `HTTPS_PROXY` does first.
async fn tunnel(socket: &Path, host: &str) -> Result<UnixStream> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut connection, driver) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(driver.with_upgrades());
    let request = Request::connect(host)
        .header("host", host)
        .body(String::new())?;
    let reply = connection.send_request(request).await?;
    ensure!(
        reply.status().is_success(),
        "CONNECT got {}",
        reply.status()
    );
    let upgraded = hyper::upgrade::on(reply)
        .await?
        .downcast::<TokioIo<UnixStream>>();
    Ok(upgraded.ok().context("not a Unix socket")?.io.into_inner())
}

/// Megabytes a second, from the TLS handshake to the last byte.
async fn fetch(stream: UnixStream, ca_pem: &str, host: &str, bytes: usize) -> Result<f64> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca_pem.as_bytes())?)?;
    let config = ClientConfig::builder_with_provider(bulkhead_mesh::pki::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();

    let began = Instant::now();
    let stream = TlsConnector::from(Arc::new(config)).connect(HOST.try_into()?, stream);
    let mut connection = http_over(stream.await?).await?;
    let request = Request::get("/file")
        .header("host", host)
        .body(Full::default())?;
    let mut reply = connection.send_request(request).await?;
    ensure!(reply.status().is_success(), "GET got {}", reply.status());
    let mut received = 0;
    while let Some(frame) = reply.frame().await {
        received += frame?.data_ref().map_or(0, |data| data.len());
    }
    ensure!(received == bytes, "{received} bytes of {bytes} arrived");
    Ok(bytes as f64 / 1e6 / began.elapsed().as_secs_f64())
}

/// Megabytes a second, as curl counted them.
fn curl(curl: Run, url: &str, bytes: usize) -> Result<f64> {
    let said = curl
        .args(&[
            "--fail",
            "--silent",
            "--show-error",
            "--output",
            "/dev/null",
        ])
        .args(&["--write-out", "%{size_download} %{time_total}", url])
        .ok();
    let seconds = said.strip_prefix(&format!("{bytes} "));
    let seconds: f64 = seconds
        .with_context(|| format!("curl said {said}"))?
        .parse()?;
    Ok(bytes as f64 / 1e6 / seconds)
}
