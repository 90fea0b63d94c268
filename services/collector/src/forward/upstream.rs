//! Where to forward, from OpenTelemetry's standard variables.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use rustls::RootCertStore;
use url::{Position, Url};

/// None of these quotes a value, as any may hold a credential.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSetting {
    #[error(
        "OTEL_EXPORTER_OTLP_ENDPOINT must be an http or https URL with no user or query, such as \
         http://127.0.0.1:4318"
    )]
    Endpoint,
    #[error("OTEL_EXPORTER_OTLP_PROTOCOL must be `grpc` or `http/protobuf`")]
    Protocol,
    #[error("OTEL_EXPORTER_OTLP_HEADERS must be NAME=VALUE pairs, separated by commas")]
    Headers,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Grpc,
    Http,
}

/// An OTLP endpoint. It has no `Debug`, as its headers are credentials.
pub struct Upstream {
    /// The authorities that its certificate may come from.
    pub roots: RootCertStore,
    pub(super) url: Url,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) protocol: Protocol,
    pub(super) headers: HeaderMap,
}

impl Upstream {
    /// `None` if no endpoint is set.
    pub fn from_env() -> Result<Option<Self>, BadSetting> {
        let [endpoint, protocol, headers] = ["ENDPOINT", "PROTOCOL", "HEADERS"]
            .map(|name| std::env::var(format!("OTEL_EXPORTER_OTLP_{name}")).unwrap_or_default());
        let upstream = (!endpoint.is_empty()).then(|| Self::parse(&endpoint, &protocol, &headers));
        upstream.transpose()
    }

    pub fn parse(endpoint: &str, protocol: &str, headers: &str) -> Result<Self, BadSetting> {
        let url = Url::parse(endpoint).ok().filter(|url| {
            matches!(url.scheme(), "http" | "https")
                && url[Position::BeforeUsername..Position::BeforeHost].is_empty()
                && url[Position::AfterPath..].is_empty()
        });
        let url = url.ok_or(BadSetting::Endpoint)?;
        let host = url.host_str().ok_or(BadSetting::Endpoint)?;
        let pairs = headers.split(',').filter(|pair| !pair.trim().is_empty());
        let headers: Option<HeaderMap> = pairs.map(header).collect();
        Ok(Self {
            roots: webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect(),
            host: host.trim_matches(['[', ']']).to_owned(),
            port: url.port_or_known_default().ok_or(BadSetting::Endpoint)?,
            protocol: match protocol {
                "grpc" => Protocol::Grpc,
                "" | "http/protobuf" => Protocol::Http,
                _ => return Err(BadSetting::Protocol),
            },
            headers: headers.ok_or(BadSetting::Headers)?,
            url,
        })
    }
}

fn header(pair: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = pair.split_once('=')?;
    let value: Vec<u8> = percent_decode_str(value.trim()).collect();
    let mut value = HeaderValue::from_bytes(&value).ok()?;
    value.set_sensitive(true);
    Some((name.trim().parse().ok()?, value))
}
