//! The agent's HTTP client. It speaks plain HTTP/1.1 to the proxy, which does any TLS.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, HOST, LOCATION, USER_AGENT};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::tools::MAX_OUTPUT_BYTES;
use crate::egress;

const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Stops reading once the body is longer than `max_bytes`.
pub async fn send(
    request: Request<Full<Bytes>>,
    max_bytes: usize,
    patience: Duration,
) -> Result<Response<Vec<u8>>> {
    let exchange = async {
        let stream = egress::connect()
            .await
            .context("cannot reach the egress proxy; check it with `bulkhead doctor`")?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let response = sender.send_request(request).await;
        let (head, mut frames) = response
            .context("the egress proxy gave no answer")?
            .into_parts();
        let mut body = Vec::new();
        while body.len() <= max_bytes
            && let Some(frame) = frames.frame().await
        {
            if let Some(data) = frame.context("the answer broke off")?.data_ref() {
                body.extend_from_slice(data);
            }
        }
        Ok(Response::from_parts(head, body))
    };
    timeout(patience, exchange)
        .await
        .ok()
        .with_context(|| format!("no whole answer came in {} seconds", patience.as_secs()))?
}

/// The `http_fetch` tool. A redirect is reported, for the model to follow or not.
pub async fn fetch(url: &str) -> Result<String> {
    let uri: Uri = url.trim().parse().context("that is not a URL")?;
    let (Some("http" | "https"), Some(host)) = (uri.scheme_str(), uri.authority()) else {
        bail!("the URL must begin with https:// or http://");
    };
    ensure!(
        !host.as_str().contains('@'),
        "the URL must not hold a user name or a password"
    );
    let request = Request::get(&uri)
        .header(HOST, host.as_str())
        .header(
            USER_AGENT,
            concat!("bulkhead-agent/", env!("CARGO_PKG_VERSION")),
        )
        .header(ACCEPT_ENCODING, "identity")
        .body(Full::default())?;
    let response = send(request, MAX_OUTPUT_BYTES, FETCH_TIMEOUT).await?;

    let status = response.status();
    let body = String::from_utf8_lossy(response.body());
    if status.is_client_error() || status.is_server_error() {
        bail!("HTTP {status}: {}", error_message(response.body()));
    }
    Ok(
        match response
            .headers()
            .get(LOCATION)
            .and_then(|to| to.to_str().ok())
        {
            Some(location) => format!("HTTP {status}\nLocation: {location}\n\n{body}"),
            None => format!("HTTP {status}\n\n{body}"),
        },
    )
}

/// The message of an error in either provider's shape, or else the whole body.
pub fn error_message(body: &[u8]) -> String {
    let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    match json["error"]["message"].as_str() {
        Some(message) => message.to_owned(),
        None => String::from_utf8_lossy(body).trim().to_owned(),
    }
}
