//! What the compose file can set.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::TcpListener;

const MIN_AUDIT_RECORDS: u32 = 100;

#[derive(Clone, Debug)]
pub struct Settings {
    /// `BULKHEAD_BIND`: where it listens, inside its container.
    pub bind: SocketAddr,
    /// `BULKHEAD_LISTEN`: the host address on which that port is published.
    pub published_on: IpAddr,
    /// `BULKHEAD_AUDIT_MAX_RECORDS`: past this many, the oldest are pruned.
    pub audit_max_records: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            bind: (Ipv4Addr::UNSPECIFIED, 8787).into(),
            published_on: Ipv4Addr::LOCALHOST.into(),
            audit_max_records: 1_000_000,
        }
    }
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let default = Self::default();
        let settings = Self {
            bind: variable("BULKHEAD_BIND", default.bind)?,
            published_on: variable("BULKHEAD_LISTEN", Published(default.published_on))?.0,
            audit_max_records: variable("BULKHEAD_AUDIT_MAX_RECORDS", default.audit_max_records)?,
        };
        ensure!(
            settings.audit_max_records >= MIN_AUDIT_RECORDS,
            "BULKHEAD_AUDIT_MAX_RECORDS must be at least {MIN_AUDIT_RECORDS}"
        );
        Ok(settings)
    }

    pub async fn listen(&self) -> Result<TcpListener> {
        let listener = TcpListener::bind(self.bind).await;
        listener.with_context(|| format!("cannot listen on {}; check BULKHEAD_BIND", self.bind))
    }
}

/// An address as a compose file's `ports` writes it, with IPv6 in brackets.
struct Published(IpAddr);

impl FromStr for Published {
    type Err = std::net::AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim_matches(['[', ']']).parse().map(Self)
    }
}

/// Compose passes an unset variable as an empty one.
fn variable<T: FromStr<Err: std::fmt::Display>>(name: &str, default: T) -> Result<T> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(default),
        text => text
            .parse()
            .map_err(|why| anyhow!("{name} cannot be {text:?}: {why}")),
    }
}
