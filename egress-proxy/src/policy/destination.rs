//! From grants that fit to the addresses that may be dialled.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use bulkhead_enforcer::HeldGrant;
use bulkhead_grants::{Deployment, Host, HostPattern, Origin, Posture, Rule, Scheme};
use bulkhead_mesh::Layout;
use bulkhead_mesh::layout::DEMO_MODEL_HOST;
use http::HeaderValue;
use ipnet::IpNet;

use super::Fitting;
use crate::address::{self, OwnPorts};
use crate::refusal::Refusal;
use crate::resolver::Resolver;
use crate::settings::{HostUrl, Settings};

/// An origin and a checked way to it. Only this module makes one, and the dialler takes nothing else.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Destination {
    origin: Origin,
    route: Route,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Route {
    Direct(Vec<SocketAddr>),
    /// Through the host's upstream proxy, which is given the origin's name.
    Proxied {
        proxy: Vec<SocketAddr>,
        credentials: Option<HeaderValue>,
    },
    DemoModel(PathBuf),
}

impl Destination {
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn route(&self) -> &Route {
        &self.route
    }
}

/// What the host has said about its network.
pub struct Network {
    hosts: HashMap<Host, IpAddr>,
    upstream_proxy: Option<HostUrl>,
    no_proxy: Vec<HostPattern>,
    own_ports: OwnPorts,
    demo_model: Option<PathBuf>,
}

impl Network {
    pub fn new(settings: Settings, own_ports: OwnPorts, layout: &Layout) -> anyhow::Result<Self> {
        let is_demo = Deployment::load(&layout.trust())?.posture == Posture::Demo;
        Ok(Self {
            hosts: settings.hosts,
            upstream_proxy: settings.upstream_proxy,
            no_proxy: settings.no_proxy,
            own_ports,
            demo_model: is_demo.then(|| layout.demo_model_socket()),
        })
    }

    /// Looks the host up, and picks the first grant that allows one of its addresses.
    pub async fn route<'a>(
        &self,
        fitting: Fitting<'a>,
        resolver: &Resolver,
    ) -> Result<(&'a HeldGrant, Destination), Refusal> {
        let Fitting { origin, grants } = fitting;
        let best = grants[0];
        if let Some(socket) = self.demo_model.as_ref().filter(|_| is_demo_model(&origin)) {
            let route = Route::DemoModel(socket.clone());
            return Ok((best, Destination { origin, route }));
        }

        let found = self.sockets(&origin, resolver).await;
        let proxy = self.proxy_for(&origin);
        // What the upstream proxy would make of a name that has no address here cannot be known.
        let unknown = found.is_empty() && proxy.is_some() && self.own_ports.lists(origin.port);
        if unknown || found.iter().any(|&socket| self.own_ports.covers(socket)) {
            let message = format!(
                "port {} is Bulkhead's own, and no grant can reach it",
                origin.port
            );
            return Err(Refusal::blocked("own_port", message));
        }
        for held in grants {
            let mut allowed = found.clone();
            allowed.retain(|socket| allows_address(held.rule(), socket.ip()));
            // The upstream proxy may pick any of the addresses.
            let needed = if proxy.is_some() {
                found.len()
            } else {
                found.len().min(1)
            };
            if allowed.len() >= needed {
                return Ok((held, self.destination(origin, allowed, resolver).await?));
            }
        }
        Err(private_address(best.rule(), &origin, &found))
    }

    /// The host's own settings need no grant.
    pub async fn route_setting(
        &self,
        url: &HostUrl,
        resolver: &Resolver,
    ) -> Result<Destination, Refusal> {
        let found = self.sockets(&url.origin, resolver).await;
        self.destination(url.origin.clone(), found, resolver).await
    }

    async fn destination(
        &self,
        origin: Origin,
        allowed: Vec<SocketAddr>,
        resolver: &Resolver,
    ) -> Result<Destination, Refusal> {
        let route = match self.proxy_for(&origin) {
            Some(proxy) => Route::Proxied {
                proxy: self.sockets(&proxy.origin, resolver).await,
                credentials: proxy.credentials.clone(),
            },
            None if allowed.is_empty() => {
                let message = format!("{} has no address; check its spelling", origin.host);
                return Err(Refusal::upstream("unknown_host", message));
            }
            None => Route::Direct(allowed),
        };
        Ok(Destination { origin, route })
    }

    fn proxy_for(&self, origin: &Origin) -> Option<&HostUrl> {
        let exempts = |pattern: &HostPattern| {
            pattern.matches_host(&origin.host)
                && pattern.port().is_none_or(|port| port == origin.port)
        };
        let direct = || is_loopback(&origin.host) || self.no_proxy.iter().any(exempts);
        self.upstream_proxy.as_ref().filter(|_| !direct())
    }

    async fn sockets(&self, origin: &Origin, resolver: &Resolver) -> Vec<SocketAddr> {
        let host = &origin.host;
        tracing::debug!(%host, "looking up");
        let addresses = match (host.name(), self.hosts.get(host)) {
            (None, _) => host.address().into_iter().collect(),
            (Some("localhost"), _) => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            (Some(_), Some(address)) => vec![address.to_canonical()],
            (Some(name), None) => resolver.resolve(name).await,
        };
        addresses
            .into_iter()
            .map(|address| (address, origin.port).into())
            .collect()
    }
}

pub(super) fn is_loopback(host: &Host) -> bool {
    host.name() == Some("localhost") || host.address().is_some_and(|address| address.is_loopback())
}

fn is_demo_model(origin: &Origin) -> bool {
    (origin.scheme, origin.host.name(), origin.port) == (Scheme::Http, Some(DEMO_MODEL_HOST), 80)
}

/// A non-public address must be named: as the rule's host, as `localhost`, or in `addresses`.
fn allows_address(rule: &Rule, address: IpAddr) -> bool {
    let (host, listed) = match rule {
        Rule::Model(rule) => (&rule.base_url.origin().host, &rule.addresses),
        Rule::Egress(rule) => (rule.host.host(), &rule.addresses),
        Rule::Tunnel(rule) => (rule.host.host(), &rule.addresses),
        _ => return false,
    };
    address::is_public(address)
        || host.address() == Some(address)
        || host.name() == Some("localhost") && address.is_loopback()
        || listed.iter().any(|net| net.contains(&address))
}

fn private_address(rule: &Rule, origin: &Origin, found: &[SocketAddr]) -> Refusal {
    let missing = found.iter().map(SocketAddr::ip);
    let missing: Vec<_> = missing
        .filter(|&address| !allows_address(rule, address))
        .collect();
    let added = missing.iter().copied().map(IpNet::from);
    let only_this_host =
        |pattern: &HostPattern| HostPattern::exact(origin.host.clone(), pattern.port());
    let mut wider = rule.clone();
    match &mut wider {
        Rule::Model(rule) => rule.addresses.extend(added),
        Rule::Egress(rule) => {
            rule.host = only_this_host(&rule.host);
            rule.addresses.extend(added);
        }
        Rule::Tunnel(rule) => {
            rule.host = only_this_host(&rule.host);
            rule.addresses.extend(added);
        }
        _ => {}
    }
    let message = format!(
        "{} has a private address, which a grant must name in `addresses`",
        origin.host
    );
    let may_propose = !missing.iter().copied().any(address::may_serve_metadata);
    Refusal::blocked("private_address", message).proposing(may_propose.then_some(wider))
}

#[cfg(test)]
mod tests {
    use bulkhead_grants::EgressRule;

    use super::*;

    fn rule(host: &str, addresses: &[&str]) -> Rule {
        let mut rule = EgressRule::new(host.parse().unwrap());
        rule.addresses = addresses.iter().map(|net| net.parse().unwrap()).collect();
        Rule::Egress(rule)
    }

    #[test]
    fn a_private_address_is_allowed_only_where_it_is_named() {
        let allows = |rule: &Rule, address: &str| allows_address(rule, address.parse().unwrap());
        assert!(allows(&rule("a.test", &[]), "11.0.0.1"));
        assert!(!allows(&rule("a.test", &[]), "10.0.0.1"));
        assert!(allows(&rule("a.test", &["10.0.0.0/24"]), "10.0.0.1"));
        assert!(!allows(&rule("a.test", &["10.0.0.0/24"]), "10.0.1.1"));
        assert!(allows(&rule("10.0.0.1", &[]), "10.0.0.1"));
        assert!(allows(&rule("localhost", &[]), "::1"));
        assert!(!allows(&rule("localhost", &[]), "10.0.0.1"));
    }

    #[test]
    fn a_metadata_address_is_never_proposed() {
        let origin = "a.test".parse().unwrap();
        let proposal = |socket: &str| {
            private_address(&rule("a.test", &[]), &origin, &[socket.parse().unwrap()]).proposal
        };
        assert_eq!(proposal("169.254.169.254:443"), None);
        assert_eq!(
            proposal("10.0.0.1:443"),
            Some(Box::new(rule("a.test", &["10.0.0.1/32"])))
        );
    }
}
