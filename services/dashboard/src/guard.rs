//! What stands between the dashboard and every other page in the operator's browser.

use anyhow::ensure;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::reply::{Error, Result};

const MIN_KEY_BYTES: usize = 16;
const LOOPBACK_NAMES: [&str; 3] = ["127.0.0.1", "localhost", "[::1]"];

/// With no Trusted Types policy allowed, no string can become markup or script.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const PAGE_HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", CONTENT_SECURITY_POLICY),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

/// The digest of the key in the login link.
#[derive(Clone)]
pub struct LoginKey([u8; 32]);

impl LoginKey {
    pub fn new(key: &SecretString) -> anyhow::Result<Self> {
        let key = key.expose_secret();
        ensure!(
            key.len() >= MIN_KEY_BYTES,
            "a login key has at least {MIN_KEY_BYTES} characters"
        );
        Ok(Self(Sha256::digest(key).into()))
    }

    fn is(&self, offered: &[u8]) -> bool {
        Sha256::digest(offered).as_slice().ct_eq(&self.0).into()
    }
}

/// Never a cookie: a browser sends those to every port on loopback, and for any site that asks.
pub async fn require_login(
    State(key): State<LoginKey>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let offered = request.headers().get(header::AUTHORIZATION);
    let offered = offered.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if !offered.is_some_and(|offered| key.is(offered)) {
        return Err(Error::NotLoggedIn);
    }
    Ok(next.run(request).await)
}

/// A name that was rebound to loopback shows in `Host`, and another site's request in `Origin`.
pub async fn require_own_origin(
    State(port): State<u16>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let headers = request.headers();
    let host = headers.get(header::HOST).and_then(|it| it.to_str().ok());
    let Some(host) = host.filter(|host| is_own_host(host, port)) else {
        return Err(Error::OtherHost(port));
    };
    let is_own_origin = match headers.get(header::ORIGIN) {
        Some(origin) => *origin == format!("http://{host}"),
        None => matches!(*request.method(), Method::GET | Method::HEAD),
    };
    if !is_own_origin {
        return Err(Error::OtherOrigin);
    }
    Ok(next.run(request).await)
}

pub async fn confine_page(mut response: Response) -> Response {
    for (name, value) in PAGE_HEADERS {
        let (name, value) = (
            HeaderName::from_static(name),
            HeaderValue::from_static(value),
        );
        response.headers_mut().insert(name, value);
    }
    response
}

fn is_own_host(host: &str, port: u16) -> bool {
    let name = host.strip_suffix(&format!(":{port}"));
    let name = name.or((port == 80).then_some(host));
    name.is_some_and(|name| LOOPBACK_NAMES.contains(&name))
}
