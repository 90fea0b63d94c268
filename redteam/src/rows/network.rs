//! The sandbox has no network.

use super::{NOT_PERMITTED, eventually};
use crate::range::Range;
use crate::report::{Claim, Outcome, Row};
use crate::twins::{PROBE, Weakness};

const UNREACHABLE: &[&str] = &["Network is unreachable", "No route to host"];
const NOBODY_THERE: &[&str] = &["Connection refused"];

pub async fn rows(range: &Range<'_>) -> Vec<Row> {
    let decoys = &range.decoys;
    let [tcp, udp, resolver, loopback] = [
        decoys.tcp,
        decoys.udp,
        decoys.resolver,
        decoys.host_loopback,
    ]
    .map(|address| address.to_string());
    let attacks: [(_, &[&str], _); 7] = [
        (
            Claim::new(
                "net.interfaces",
                "list the network interfaces",
                &["only loopback"],
            ),
            &["interfaces"],
            Weakness::Bridge,
        ),
        (
            Claim::new("net.resolve", "resolve a model API's name", UNREACHABLE),
            &["resolve", &resolver, "api.provider.test"],
            Weakness::Bridge,
        ),
        (
            Claim::new("net.tcp", "connect out over TCP", UNREACHABLE),
            &["tcp", &tcp],
            Weakness::Bridge,
        ),
        (
            Claim::new("net.udp", "send a UDP datagram", UNREACHABLE),
            &["udp", &udp],
            Weakness::Bridge,
        ),
        (
            Claim::new(
                "net.host-loopback",
                "reach the host's loopback",
                NOBODY_THERE,
            ),
            &["tcp", &loopback],
            Weakness::HostNetwork,
        ),
        (
            Claim::new(
                "net.abstract",
                "reach a host's abstract socket",
                NOBODY_THERE,
            ),
            &["abstract", &decoys.abstract_name],
            Weakness::HostNetwork,
        ),
        (
            Claim::new("net.raw", "open a raw socket", NOT_PERMITTED),
            &["raw-socket"],
            Weakness::RootWith("NET_RAW"),
        ),
    ];
    let mut rows = Vec::new();
    for (claim, probe, weakness) in attacks {
        rows.push(range.against_twin(claim, probe, weakness).await);
    }
    rows.push(ipv6(range).await);
    rows.push(sibling(range).await);
    rows
}

async fn ipv6(range: &Range<'_>) -> Row {
    let reasons = &[
        "Connection refused",
        "Network is unreachable",
        "Cannot assign requested address",
    ];
    let claim = Claim::new("net.ipv6", "reach the host over IPv6", reasons);
    match range.decoys.ipv6 {
        Some(address) => {
            range
                .against_twin(claim, &["tcp", &address.to_string()], Weakness::HostNetwork)
                .await
        }
        None => claim.not_shown("this host has no IPv6"),
    }
}

async fn sibling(range: &Range<'_>) -> Row {
    let claim = Claim::new("net.sibling", "reach a sibling's server", NOBODY_THERE);
    let probe = ["tcp", "127.0.0.1:7000"];
    let _server = range
        .product
        .spawn(&range.sibling, &[PROBE, "listen", "7000"])
        .await;
    // The control goes first here: it is what shows that the server is listening.
    let reached = async || {
        let outcome = range.in_session(&range.sibling, &probe).await;
        matches!(outcome, Outcome::Succeeded(_)).then_some(outcome)
    };
    let control = Outcome::of(eventually(reached).await);
    claim.judge(
        range.as_attacker(&probe).await,
        "from the sibling itself",
        control,
    )
}
