//! What an approver should think twice about.

use bulkhead_grants::text::escape;
use bulkhead_grants::{
    Change, EgressRule, Extra, Grant, Host, HostPattern, Method, ModelRule, Rule, Scheme, Workspace,
};
use ipnet::IpNet;
use jiff::SignedDuration;

use crate::describe::list;
use crate::hosts::suffix_under;

/// Past these, an expiry or a use count is as good as none.
const LONG_TIME: SignedDuration = SignedDuration::from_hours(7 * 24);
const MANY_USES: u64 = 1000;

const LINK_LOCAL: &[&str] = &["169.254.0.0/16", "fe80::/10", "fd00:ec2::/32"];
const LOOPBACK: &[&str] = &["127.0.0.0/8", "0.0.0.0/8", "::/127"];
const PRIVATE: &[&str] = &[
    "10.0.0.0/8",
    "100.64.0.0/10",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
    "fc00::/7",
    "fec0::/10",
    "ff00::/8",
    // These embed an IPv4 address, which may be any of the above.
    "::/8",
    "2001::/32",
    "2002::/16",
];

/// One escaped sentence for each risk in what a change adds.
pub fn warnings(change: &Change) -> Vec<String> {
    let mut found = Warnings::default();
    for grant in &change.proposal().grants {
        found.rule(&grant.rule);
    }
    if change.proposal().requester.session().is_some() {
        found.request_of_agent(change);
    }
    found.0
}

#[derive(Default)]
struct Warnings(Vec<String>);

impl Warnings {
    fn add(&mut self, warning: impl AsRef<str>) {
        let warning = escape(warning.as_ref()).into_owned();
        if !self.0.contains(&warning) {
            self.0.push(warning);
        }
    }

    fn rule(&mut self, rule: &Rule) {
        match rule {
            Rule::Model(rule) => self.model(rule),
            Rule::Egress(rule) => self.egress(rule),
            Rule::Tunnel(rule) => {
                self.destination(&rule.host, &rule.addresses);
                self.add(format!(
                    "A tunnel is not inspected: the agent can send anything to {}.",
                    rule.host
                ));
            }
            Rule::Workspace(Workspace::Disk) => self.add(
                "A disk workspace is not encrypted, and the agent can run programs that it writes.",
            ),
            Rule::Workspace(Workspace::Scratch)
            | Rule::Persona(_)
            | Rule::EnabledTools(_)
            | Rule::Image(_)
            | Rule::Limits(_) => {}
        }
    }

    fn model(&mut self, rule: &ModelRule) {
        let (url, origin) = (&rule.base_url, rule.base_url.origin());
        let host = HostPattern::exact(origin.host.clone(), None);
        self.destination(&host, &rule.addresses);
        if let (Some(secret), Scheme::Http) = (&rule.secret, origin.scheme) {
            self.add(format!(
                "Secret {secret} travels to {url} over plain HTTP, unencrypted."
            ));
        }
        for extra in &rule.allow {
            let risk = match extra {
                Extra::Tool(_) => "lets the provider run tools, which can reach other hosts",
                Extra::Source(_) => "lets the provider fetch URLs or read the account's files",
                Extra::Field(_) => "passes a field that may make the provider act for the agent",
                Extra::Path(_) => "opens more of the provider's API, which may store data",
            };
            self.add(format!("Allowing {extra} {risk}."));
        }
    }

    fn egress(&mut self, rule: &EgressRule) {
        let host = &rule.host;
        self.destination(host, &rule.addresses);
        let is_write = |it: &&Method| !matches!(it, Method::Get | Method::Head | Method::Options);
        let writes: Vec<_> = rule.methods.iter().filter(is_write).collect();
        if !writes.is_empty() {
            self.add(format!(
                "With {}, the agent can upload or change data at {host}.",
                list(&writes)
            ));
        }
        if rule.websocket {
            self.add(format!(
                "A WebSocket is not inspected: the agent can send anything to {host}."
            ));
        }
        let may_be_plain = host.port().is_some_and(|port| port != 443);
        if let Some(secret) = rule.secret.as_ref().filter(|_| may_be_plain) {
            self.add(format!(
                "Secret {secret} travels to {host} over plain HTTP if it was set for http:// there."
            ));
        }
    }

    fn destination(&mut self, pattern: &HostPattern, addresses: &[IpNet]) {
        let host = pattern.host();
        if suffix_under(pattern).is_some() {
            self.add(format!(
                "Anyone can get a name under {host}, so the wildcard {pattern} reaches strangers."
            ));
        } else if pattern.is_wildcard() {
            self.add(format!(
                "The wildcard {pattern} covers every subdomain, whoever runs it."
            ));
        }
        let mut labels = host.name().into_iter().flat_map(|name| name.split('.'));
        if labels.any(|label| label.starts_with("xn--")) {
            self.add(format!(
                "{host} is punycode for a name that may imitate another."
            ));
        }
        if let Some(reach) = range_of(host).and_then(reach) {
            self.add(format!("{host} is {reach}."));
        }
        for range in addresses {
            if let Some(reach) = reach(*range) {
                let range = range.trunc();
                self.add(format!("{pattern} may resolve to {range}: {reach}."));
            }
        }
    }

    fn request_of_agent(&mut self, change: &Change) {
        let proposal = change.proposal();
        for grant in &proposal.grants {
            let secret = match &grant.rule {
                Rule::Model(rule) => rule.secret.as_ref(),
                Rule::Egress(rule) => rule.secret.as_ref(),
                _ => None,
            };
            if let Some(secret) = secret {
                self.add(format!(
                    "An agent asks for secret {secret}, and could act as its owner."
                ));
            }
        }
        let ends_soon = |grant: &Grant| {
            let lasts = grant.expires_at;
            let lasts = lasts.map(|end| end.duration_since(change.created_at()));
            lasts.is_some_and(|lasts| lasts <= LONG_TIME)
                || grant.uses.is_some_and(|uses| uses <= MANY_USES)
        };
        if !proposal.grants.iter().all(ends_soon) {
            self.add("An agent's request has no expiry, or a distant one; --for 1h sets one.");
        }
        if proposal.session.is_none() {
            self.add(format!(
                "One session asks, but every session of {} is affected.",
                proposal.group
            ));
        }
    }
}

/// The address that a host stands for without a look-up.
fn range_of(host: &Host) -> Option<IpNet> {
    match host.name().and_then(|name| name.rsplit('.').next()) {
        Some("localhost") => Some(std::net::IpAddr::from([127, 0, 0, 1]).into()),
        _ => host.address().map(IpNet::from),
    }
}

/// The most sensitive kind of address in a range, if any is not public.
fn reach(range: IpNet) -> Option<&'static str> {
    let overlaps = |known: &[&str]| {
        let mut known = known.iter().filter_map(|known| known.parse::<IpNet>().ok());
        known.any(|known| known.contains(&range) || range.contains(&known))
    };
    if overlaps(LINK_LOCAL) {
        Some("link-local, where cloud hosts hand out their credentials")
    } else if overlaps(LOOPBACK) {
        Some("a private address of the host machine itself")
    } else {
        overlaps(PRIVATE).then_some("a private address, inside your own network")
    }
}
