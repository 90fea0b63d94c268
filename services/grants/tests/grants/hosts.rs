use std::net::Ipv4Addr;

use bulkhead_grants::{BaseUrl, Host, HostPattern, Origin};
use proptest::prelude::*;

use crate::support::seeded;

const NAME: &str = "([a-w][a-z0-9]{0,6}\\.){1,3}test";

fn covers(pattern: &str, origin: &str) -> bool {
    let pattern: HostPattern = pattern.parse().unwrap();
    pattern.matches(&origin.parse().unwrap())
}

/// The same name in mixed case, full-width letters and ideographic dots.
fn respell(name: &str, choices: &[u8]) -> String {
    let respell = |(c, choice): (char, &u8)| match (c, choice % 3) {
        ('.', 1) => '\u{3002}',
        (_, 1) => c.to_ascii_uppercase(),
        (_, 2) => char::from_u32(u32::from(c) + 0xfee0).unwrap(),
        _ => c,
    };
    name.chars().zip(choices).map(respell).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_spelling_of_a_name_gets_one_verdict(name in NAME, choices: [u8; 32], dot: bool) {
        let spelling = respell(&name, &choices) + if dot { "." } else { "" };
        prop_assert_eq!(&spelling.parse::<Host>()?.to_string(), &name);
        prop_assert!(covers(&name, &spelling) && covers(&spelling, &name));
        prop_assert!(!covers("other.example", &spelling));
    }

    #[test]
    fn every_notation_of_an_address_is_one_host(bits: u32) {
        let address = Ipv4Addr::from(bits);
        let [a, b, c, d] = address.octets();
        for notation in [
            format!("{bits}"),
            format!("{bits:#x}"),
            format!("0{a:o}.{b:#x}.{c}.{d}."),
            format!("{a}.{}", bits & 0xff_ffff),
            format!("[::ffff:{address}]"),
            format!("[0:0:0:0:0:FFFF:{:x}:{:x}]", bits >> 16, bits & 0xffff),
        ] {
            prop_assert_eq!(notation.parse::<Host>()?.address(), Some(address.into()));
        }
    }

    #[test]
    fn a_wildcard_stands_for_whole_labels(domain in NAME, label in "[a-w]{1,5}") {
        let covers = |host: String| covers(&format!("*.{domain}"), &host);
        let inside = [format!("{label}.{domain}"), format!("a.{label}.{domain}")];
        let outside = [format!("{label}{domain}"), format!("a.{domain}.{label}x"), domain.clone()];
        prop_assert!(inside.into_iter().all(covers));
        prop_assert!(!outside.into_iter().any(covers));
    }

    #[test]
    fn what_is_shown_parses_back_to_the_same_value(
        host in "(\\*\\.)?([aB0é。_x%-]{1,4}\\.?){1,3}|\\[[0-9a-f]{0,3}::[0-9a-f]{0,3}\\]",
        port in "(:[0-9]{1,3}|:443)?",
        path in "(/[a.é %2eF]{0,4}){0,3}",
    ) {
        if let Ok(pattern) = format!("{host}{port}").parse::<HostPattern>() {
            prop_assert_eq!(pattern.to_string().parse::<HostPattern>()?, pattern);
        }
        if let Ok(origin) = format!("{host}{port}").parse::<Origin>() {
            prop_assert_eq!(origin.to_string().parse::<Origin>()?, origin);
        }
        if let Ok(url) = format!("http://{host}{port}{path}").parse::<BaseUrl>() {
            prop_assert_eq!(url.to_string().parse::<BaseUrl>()?, url);
        }
    }
}

#[test]
fn a_pattern_with_no_port_covers_only_each_schemes_own() {
    assert!(covers("a.test", "https://a.test") && covers("a.test", "http://a.test"));
    assert!(!covers("a.test", "https://a.test:8443") && !covers("a.test", "http://a.test:443"));
    assert!(covers("a.test:8443", "a.test:8443") && !covers("a.test:8443", "a.test"));
}

#[test]
fn doubtful_patterns_are_refused() {
    let long = format!("{}.test", "a".repeat(64));
    let wildcards = ["*", "*.test", "a.*.test", "*a.test", "*.10.0.0.1"];
    let names = ["", "a..test", "a%2eb.test", "a.test\0", "u@a.test", &long];
    let ports = ["a.test:0", "a.test:65536", "a.test:", "::1"];
    for text in [&wildcards[..], &names, &ports].concat() {
        assert!(text.parse::<HostPattern>().is_err(), "{text:?}");
    }
}

#[test]
fn a_password_in_a_url_is_refused_and_not_repeated() {
    let error = "https://me:hunter2@a.test".parse::<BaseUrl>().unwrap_err();
    assert!(!error.to_string().contains("hunter2"));
}
