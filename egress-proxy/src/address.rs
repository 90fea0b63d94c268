//! Which addresses are public, and which belong to this deployment.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::str::FromStr;

use anyhow::Context;
use ipnet::{Ipv4Net, Ipv6Net};

/// Where clouds serve instance credentials. No refusal proposes to open these.
const METADATA_V4: [Ipv4Net; 4] = [
    v4([169, 254, 0, 0], 16),
    v4([168, 63, 129, 16], 32),
    v4([100, 100, 100, 200], 32),
    v4([192, 0, 0, 192], 32),
];
const METADATA_V6: [Ipv6Net; 2] = [v6(0xfe80, 0, 10), v6(0xfd00, 0xec2, 32)];

const SPECIAL_V4: [Ipv4Net; 15] = [
    v4([0, 0, 0, 0], 8),        // this network
    v4([10, 0, 0, 0], 8),       // private
    v4([100, 64, 0, 0], 10),    // carrier-grade NAT
    v4([127, 0, 0, 0], 8),      // loopback
    v4([168, 63, 129, 16], 32), // Azure's platform address
    v4([169, 254, 0, 0], 16),   // link-local
    v4([172, 16, 0, 0], 12),    // private
    v4([192, 0, 0, 0], 24),     // protocol assignments
    v4([192, 0, 2, 0], 24),     // documentation
    v4([192, 88, 99, 0], 24),   // 6to4 relays
    v4([192, 168, 0, 0], 16),   // private
    v4([198, 18, 0, 0], 15),    // benchmarking
    v4([198, 51, 100, 0], 24),  // documentation
    v4([203, 0, 113, 0], 24),   // documentation
    v4([224, 0, 0, 0], 3),      // multicast, reserved and broadcast
];

/// IPv6 is public only in here, and outside [`SPECIAL_V6`].
const GLOBAL_V6: Ipv6Net = v6(0x2000, 0, 3);
const SPECIAL_V6: [Ipv6Net; 4] = [
    v6(0x2001, 0, 23),     // protocol assignments, Teredo among them
    v6(0x2001, 0xdb8, 32), // documentation
    v6(0x2002, 0, 16),     // 6to4
    v6(0x3fff, 0, 20),     // documentation
];
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

pub fn is_public(address: IpAddr) -> bool {
    match unwrapped(address) {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|net| net.contains(&address)),
        IpAddr::V6(address) => {
            GLOBAL_V6.contains(&address) && !SPECIAL_V6.iter().any(|net| net.contains(&address))
        }
    }
}

pub fn may_serve_metadata(address: IpAddr) -> bool {
    match unwrapped(address) {
        IpAddr::V4(address) => METADATA_V4.iter().any(|net| net.contains(&address)),
        IpAddr::V6(address) => METADATA_V6.iter().any(|net| net.contains(&address)),
    }
}

/// The IPv4 address that an IPv6 one is translated to, if it is.
fn unwrapped(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) if NAT64.contains(&address) => {
            Ipv4Addr::from_bits(address.to_bits() as u32).into()
        }
        address => address,
    }
}

/// The ports on which the deployment itself listens.
#[derive(Clone, Debug, Default)]
pub struct OwnPorts(Vec<u16>);

impl OwnPorts {
    pub fn from_env() -> anyhow::Result<Self> {
        let ports = std::env::var_os("BULKHEAD_OWN_PORTS").unwrap_or_default();
        let ports = ports.to_string_lossy().parse();
        ports.context("BULKHEAD_OWN_PORTS must be port numbers with commas between them")
    }

    pub(crate) fn lists(&self, port: u16) -> bool {
        self.0.contains(&port)
    }

    /// Every non-public address counts, as the gateway also answers on its container's own.
    pub(crate) fn covers(&self, socket: SocketAddr) -> bool {
        self.lists(socket.port()) && (!is_public(socket.ip()) || is_local(unwrapped(socket.ip())))
    }
}

impl FromStr for OwnPorts {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ports = text
            .split(',')
            .map(str::trim)
            .filter(|port| !port.is_empty());
        ports.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

/// Only this machine's own addresses can be bound. Nothing is sent.
fn is_local(address: IpAddr) -> bool {
    !UdpSocket::bind((address, 0)).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

#[cfg(test)]
mod tests {
    use bulkhead_grants::Host;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn address(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn only_global_unicast_is_public() {
        let private = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.169.254 172.31.255.255 \
            192.168.0.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::7f00:1 ::ffff:0:a00:1 \
            64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fc00::1 fe80::1 fec0::1 ff02::1";
        for text in private.split_whitespace() {
            assert!(!is_public(address(text)), "{text}");
        }
        for text in ["11.0.0.0", "172.32.0.0", "2600::1", "64:ff9b::b00:0"] {
            assert!(is_public(address(text)), "{text}");
        }
        assert!(may_serve_metadata(address("::ffff:169.254.169.254")));
        assert!(may_serve_metadata(address("fd00:ec2::254")));
    }

    #[test]
    fn own_ports_are_covered_on_loopback_and_bridges() {
        let own: OwnPorts = "8787, 8788,".parse().unwrap();
        for text in ["127.0.0.2", "0.0.0.0", "::1", "172.17.0.2"] {
            assert!(own.covers((address(text), 8788).into()), "{text}");
            assert!(!own.covers((address(text), 8789).into()), "{text}");
        }
        assert!(is_local(address("127.0.0.1")));
        assert!("8787;1".parse::<OwnPorts>().is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_notation_of_an_address_gets_one_verdict(
            a in prop_oneof![any::<u8>(), Just(10), Just(127), Just(169), Just(172), Just(192)],
            b in prop_oneof![any::<u8>(), Just(16), Just(168), Just(254)],
            [c, d] in any::<[u8; 2]>(),
        ) {
            let plain = Ipv4Addr::new(a, b, c, d);
            let bits = plain.to_bits();
            let public = is_public(plain.into());
            if plain.is_private() || plain.is_loopback() || plain.is_link_local() || plain.is_multicast() {
                prop_assert!(!public);
            }
            for notation in [
                format!("{bits}"),
                format!("{bits:#x}"),
                format!("0{a:o}.{b:#x}.{c}.{d}."),
                format!("{a}.{}", bits & 0xff_ffff),
                format!("[::ffff:{plain}]"),
                format!("[64:ff9b::{plain}]"),
            ] {
                let parsed = notation.parse::<Host>().unwrap().address().unwrap();
                prop_assert_eq!(is_public(parsed), public, "{}", notation);
            }
            let six_to_four = format!("2002:{:x}:{:x}::1", bits >> 16, bits & 0xffff);
            prop_assert!(!is_public(address(&six_to_four)));
        }
    }
}
