//! The host's settings: `proxy.toml` and extra CA roots. They are read once, at start.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bulkhead_grants::{Host, HostPattern, Origin, Scheme};
use http::HeaderValue;
use http::uri::PathAndQuery;
use percent_encoding::percent_decode_str;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use url::{Position, Url};

use crate::headers;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    webhook_url: Option<String>,
    upstream_proxy: Option<String>,
    no_proxy: Vec<HostPattern>,
    hosts: HashMap<Host, IpAddr>,
}

pub struct Settings {
    pub webhook: Option<HostUrl>,
    pub upstream_proxy: Option<HostUrl>,
    pub no_proxy: Vec<HostPattern>,
    pub hosts: HashMap<Host, IpAddr>,
    pub roots: Arc<RootCertStore>,
}

/// A URL from the settings. Its path or password may be a secret, so it is never shown.
#[derive(Clone)]
pub struct HostUrl {
    pub origin: Origin,
    pub path: PathAndQuery,
    /// The URL's user and password, as basic authentication.
    pub credentials: Option<HeaderValue>,
}

impl Settings {
    pub fn load(config_dir: &Path) -> Result<Self> {
        let (path, roots) = (
            config_dir.join("proxy.toml"),
            roots(&config_dir.join("ca"))?,
        );
        let text = or_default_if_missing(fs::read_to_string(&path)).map_err(Into::into);
        text.and_then(|text| Self::parse(&text, roots))
            .with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(text: &str, roots: RootCertStore) -> Result<Self> {
        // The parser's own report quotes the line, which may hold a secret.
        let file: File = toml::from_str(text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            anyhow!("line {line}: {}", error.message())
        })?;
        let url = |key: &str, text: Option<String>| {
            let bad = || anyhow!("`{key}` must be a URL that starts with https:// or http://");
            text.map(|text| HostUrl::parse(&text).ok_or_else(bad))
                .transpose()
        };
        let upstream_proxy = url("upstream_proxy", file.upstream_proxy)?;
        if (upstream_proxy.iter()).any(|proxy| proxy.origin.scheme != Scheme::Http) {
            bail!("`upstream_proxy` must be an http:// URL, such as http://proxy.example.com:3128");
        }
        Ok(Self {
            webhook: url("webhook_url", file.webhook_url)?,
            upstream_proxy,
            no_proxy: file.no_proxy,
            hosts: file.hosts,
            roots: Arc::new(roots),
        })
    }
}

impl HostUrl {
    fn parse(text: &str) -> Option<Self> {
        let url = Url::parse(text).ok()?;
        let origin = Origin {
            scheme: url.scheme().parse().ok()?,
            host: url.host_str()?.parse().ok()?,
            port: url.port_or_known_default()?,
        };
        let decoded = |text| percent_decode_str(text).collect::<Vec<u8>>();
        let credentials = if url.username().is_empty() {
            None
        } else {
            let password = decoded(url.password().unwrap_or_default());
            let token = headers::basic_token(&decoded(url.username()), &password);
            Some(headers::sensitive("Basic ", token.as_bytes())?)
        };
        Some(Self {
            origin,
            path: url[Position::BeforePath..Position::AfterQuery]
                .parse()
                .ok()?,
            credentials,
        })
    }
}

/// The public roots, and every certificate in `ca/*.pem`.
fn roots(dir: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::from_iter(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries =
        or_default_if_missing(entries).with_context(|| format!("cannot read {}", dir.display()))?;
    let paths = entries.iter().map(fs::DirEntry::path);
    for path in paths.filter(|path| path.extension().is_some_and(|end| end == "pem")) {
        let mut add = || {
            let certificates = CertificateDer::pem_file_iter(&path)?;
            let (added, _) = roots.add_parsable_certificates(certificates.flatten());
            ensure!(added > 0, "it holds no certificate in PEM form");
            Ok(())
        };
        add().with_context(|| format!("cannot use {}", path.display()))?;
    }
    Ok(roots)
}

fn or_default_if_missing<T: Default>(read: io::Result<T>) -> io::Result<T> {
    match read {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        read => read,
    }
}
