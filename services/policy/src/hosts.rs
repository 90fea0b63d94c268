//! Hosts and addresses as people type them.

use std::net::{IpAddr, Ipv6Addr};

use bulkhead_grants::text::excerpt;
use bulkhead_grants::{HostPattern, Invalid};
use ipnet::IpNet;

/// Parses a host pattern, and refuses one that covers everybody's domains.
pub(crate) fn pattern(text: &str) -> Result<HostPattern, Invalid> {
    if text.contains(['/', '@', '?', '#']) {
        return Err(not_a_host(text));
    }
    if let Ok(address) = text.parse::<Ipv6Addr>() {
        return Err(invalid!("an IPv6 address needs brackets: [{address}]"));
    }
    if text.contains([',', ' ']) {
        return Err(invalid!("a grant names one host; give each its own"));
    }
    if let Some(domain) = text.strip_prefix('.') {
        let domain = excerpt(domain, 80);
        return Err(invalid!("for the subdomains of {domain}, write *.{domain}"));
    }
    let pattern: HostPattern = text.parse()?;
    if suffix_under(&pattern) == Some(psl::Type::Icann) {
        let suffix = pattern.host();
        return Err(invalid!(
            "{pattern} is too wide, as anyone can register a name under {suffix}; name a domain, \
             as in *.example.{suffix}"
        ));
    }
    Ok(pattern)
}

/// Says what to write instead, and never repeats a password or a query.
fn not_a_host(text: &str) -> Invalid {
    if text.parse::<IpNet>().is_ok() {
        return invalid!("this is a range; name one host, and list the range in `addresses`");
    }
    if text.contains('@') {
        return invalid!("a host has no user name or password; write it as in \"example.com\"");
    }
    let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let host = excerpt(host, 120);
    match excerpt(path.trim_end_matches(['/', '*']), 120).as_str() {
        "" => invalid!("this is a URL, not a host; write host = \"{host}\""),
        path => invalid!(
            "this is a URL, not a host; write host = \"{host}\" and paths = [\"/{path}/**\"]"
        ),
    }
}

/// The kind of public suffix that a wildcard stands directly on: a registry's, or a shared host's.
pub(crate) fn suffix_under(pattern: &HostPattern) -> Option<psl::Type> {
    let domain = pattern.host().name().filter(|_| pattern.is_wildcard())?;
    // Asking about a child also finds the suffixes that the list itself gives as wildcards.
    let child = format!("any-name.{domain}");
    let suffix = psl::suffix(child.as_bytes())?;
    let is_under = suffix.as_bytes().len() >= domain.len();
    suffix.typ().filter(|_| is_under)
}

/// An address, or a range in CIDR notation.
pub(crate) fn range(text: &str) -> Result<IpNet, Invalid> {
    let single = |address: IpAddr| IpNet::from(address.to_canonical());
    let range = text.parse().or_else(|_| text.parse().map(single));
    let range: IpNet = range.map_err(|_| {
        let text = excerpt(text, 60);
        invalid!("\"{text}\" is not an address or a range; write \"10.0.0.5\" or \"10.0.0.0/24\"")
    })?;
    if range != range.trunc() {
        let (address, whole) = (range.addr(), range.trunc());
        return Err(invalid!(
            "{range} is ambiguous; write \"{address}\" for one address or \"{whole}\" for all"
        ));
    }
    Ok(range)
}
