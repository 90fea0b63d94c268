//! Hosts and origins. Every spelling of one host parses to one value, which is both judged and
//! dialled.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use url::Url;

use crate::Invalid;

const MAX_NAME_BYTES: usize = 253;

/// A DNS name in lower-case ASCII with no trailing dot, or an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(HostForm);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum HostForm {
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn name(&self) -> Option<&str> {
        match &self.0 {
            HostForm::Name(name) => Some(name),
            HostForm::Address(_) => None,
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.0 {
            HostForm::Name(_) => None,
            HostForm::Address(address) => Some(address),
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self(HostForm::Address(address.to_canonical()))
    }
}

impl FromStr for Host {
    type Err = Invalid;

    /// Takes what a URL would: any case, Unicode, a trailing dot, and IPv4 in octal or hex.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = || invalid!("{text:?} is not a host name or an address");
        if text.len() > 4 * MAX_NAME_BYTES || text.contains('%') {
            return Err(refuse());
        }
        let name = match url::Host::parse(text).map_err(|_| refuse())? {
            url::Host::Ipv4(address) => return Ok(IpAddr::from(address).into()),
            url::Host::Ipv6(address) => return Ok(IpAddr::from(address).into()),
            url::Host::Domain(name) => name,
        };
        let name = name.strip_suffix('.').unwrap_or(&name);
        let is_label = |label: &str| {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            (1..=63).contains(&label.len()) && label.bytes().all(allowed)
        };
        if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_label) {
            return Err(refuse());
        }
        Ok(Self(HostForm::Name(name.to_owned())))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            HostForm::Name(name) => f.write_str(name),
            HostForm::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            HostForm::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

word_enum! {
    /// How a server is spoken to.
    Scheme, "a scheme" {
        Http = "http",
        Https = "https",
    }
}

impl Scheme {
    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

/// A scheme, a host and a port. It always shows its port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    pub scheme: Scheme,
    pub host: Host,
    pub port: u16,
}

impl Origin {
    /// The host, with the port unless it is the scheme's own: the form of a `Host` header.
    pub fn authority(&self) -> String {
        if self.port == self.scheme.default_port() {
            return self.host.to_string();
        }
        format!("{}:{}", self.host, self.port)
    }
}

impl FromStr for Origin {
    type Err = Invalid;

    /// A bare `host` or `host:port` means HTTPS.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let url = if text.contains("://") {
            text.parse()
        } else {
            format!("https://{text}").parse()
        };
        let BaseUrl { origin, path } = url?;
        if !path.is_empty() {
            return Err(invalid!(
                "{text:?} has a path; give only the origin, {origin}"
            ));
        }
        Ok(origin)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}:{}", self.scheme, self.host, self.port)
    }
}

/// An origin and a path prefix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BaseUrl {
    origin: Origin,
    path: String,
}

impl BaseUrl {
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Empty, or starting with a slash and not ending in one.
    pub fn path(&self) -> &str {
        &self.path
    }
}

impl FromStr for BaseUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = |why: &str| invalid!("{why}; write a URL such as https://api.example.com");
        // Refused unquoted, since what stands before an `@` is often a password.
        if text.contains('@') {
            return Err(refuse("a URL cannot hold a user name or password"));
        }
        let url = Url::parse(text).map_err(|_| refuse(&format!("{text:?} is not a URL")))?;
        if url.query().is_some() || url.fragment().is_some() {
            return Err(refuse("this URL cannot have a query or a fragment"));
        }
        let (Ok(scheme), Some(host)) = (url.scheme().parse::<Scheme>(), url.host_str()) else {
            return Err(refuse(&format!(
                "{text:?} does not start with https:// or http://"
            )));
        };
        let port = url.port().unwrap_or(scheme.default_port());
        if port == 0 {
            return Err(refuse("0 is not a port"));
        }
        Ok(Self {
            origin: Origin {
                scheme,
                host: host.parse()?,
                port,
            },
            path: url.path().trim_end_matches('/').to_owned(),
        })
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}://{}{}",
            self.origin.scheme,
            self.origin.authority(),
            self.path
        )
    }
}

/// `host`, `*.domain`, or either with `:port`.
///
/// The wildcard stands for one or more whole labels, never for none. With no port, a pattern
/// covers HTTPS on 443 and HTTP on 80.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPattern {
    host: Host,
    wildcard: bool,
    port: Option<u16>,
}

impl HostPattern {
    pub fn exact(host: Host, port: Option<u16>) -> Self {
        Self {
            host,
            wildcard: false,
            port,
        }
    }

    /// The host itself, or the domain under the wildcard.
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn is_wildcard(&self) -> bool {
        self.wildcard
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    pub fn matches(&self, origin: &Origin) -> bool {
        origin.port == self.port.unwrap_or(origin.scheme.default_port())
            && self.matches_host(&origin.host)
    }

    /// Whether the host fits, on whatever port.
    pub fn matches_host(&self, host: &Host) -> bool {
        if !self.wildcard {
            return *host == self.host;
        }
        let labels = host
            .name()
            .zip(self.host.name())
            .and_then(|(name, domain)| name.strip_suffix(domain));
        labels.is_some_and(|labels| labels.ends_with('.'))
    }
}

impl FromStr for HostPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (wildcard, rest) = match text.strip_prefix("*.") {
            Some(rest) => (true, rest),
            None => (false, text),
        };
        if rest.contains('*') {
            return Err(invalid!(
                "{text:?} misplaces '*'; it can only lead, as in *.example.com"
            ));
        }
        let (host, port) = match rest.rsplit_once(':') {
            Some((host, port)) if !rest.ends_with(']') => {
                let port = port.parse().ok().filter(|&port| port != 0).ok_or_else(|| {
                    invalid!("{text:?} is not a host or host:port, with a port from 1 to 65535")
                })?;
                (host, Some(port))
            }
            _ => (rest, None),
        };
        let host: Host = host.parse()?;
        if wildcard && !host.name().is_some_and(|domain| domain.contains('.')) {
            return Err(invalid!(
                "{text:?} is too wide; name a domain, as in *.example.com"
            ));
        }
        Ok(Self {
            host,
            wildcard,
            port,
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.wildcard { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

serde_as_text!(Host, Origin, BaseUrl, HostPattern);
