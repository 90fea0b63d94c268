//! What a file means, however it was saved.

use std::time::Duration;

use bulkhead_policy::Policy;
use bulkhead_policy::units::{format_duration, format_size, parse_duration, parse_size};
use jiff::{SignedDuration, Timestamp};

use crate::support::{IMAGE_ID, approved, diff, examples, file};

#[test]
fn the_documented_examples_mean_what_they_say() {
    let policies = examples().into_iter();
    let policies: Vec<_> = policies
        .map(|it| Policy::parse(it.as_bytes()).unwrap())
        .collect();
    assert_eq!(policies[0].group().as_str(), "dev-agent");
    assert_eq!(policies[0].image_name(), Some("my-agent:latest"));

    let lines: Vec<_> = policies.iter().flat_map(|it| diff(it, &[])).collect();
    let timeless = lines.iter().map(|it| it.split("; until ").next().unwrap());
    assert_eq!(
        timeless.collect::<Vec<_>>(),
        [
            "+ persona: \"You fix failing tests.\"",
            "+ enabled_tools: read, write",
            &format!("+ image: my-agent:latest, pinned to {IMAGE_ID}"),
            "+ workspace: disk (kept until the session is removed; programs can run from it)",
            "+ limits: memory 4GiB, disk 10GiB, cpus 1, processes 128, lifetime 8h, idle 1h",
            "+ model: claude-* at https://api.anthropic.com (Anthropic API); adds secret anthropic; \
             5,000,000 tokens a session, 20,000,000 a day for the group, 600 requests a minute",
            "+ egress: GET, HEAD to api.github.com, path /repos/acme/**; adds secret github as a \
             bearer token",
            "+ model: any model at http://127.0.0.1:11434/v1 (OpenAI API); 1,000,000 tokens a \
             session, 10,000,000 a day for the group, 600 requests a minute",
            "+ egress: GET, POST to git.corp.example, any path; adds secret git-token as the \
             password of ci-bot; may resolve to 10.20.0.0/16",
            "+ tunnel: uninspected TCP to github.com:22; good for 3 uses",
        ]
    );
}

#[test]
fn encodings_and_line_endings_change_nothing() {
    let text = "group = 'dev'\npersona = '''\nZoë\n🙂'''\n[limits]\ncpus = 2\n";
    let expected = Policy::parse(text.as_bytes()).unwrap();
    for mark in ["", "\u{feff}"] {
        for ending in ["\n", "\r\n", "\r"] {
            let text = format!("{mark}{}", text.replace('\n', ending));
            let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
            let utf8 = text.clone().into_bytes();
            for bytes in [utf8, utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                assert_eq!(Policy::parse(&bytes).unwrap(), expected);
            }
        }
    }
}

#[test]
fn other_spellings_mean_the_same() {
    for (plain, other) in [
        ("[[egress]]\nhost='a.test'", "[Egress]\nHOST=' A.Test. '"),
        ("[[egress]]\nhost='a.test'", "egress='a.test'"),
        (
            "egress=[{host='a.test'},{host='b.test'}]",
            "egress=['a.test','b.test']",
        ),
        ("egress='xn--bcher-kva.test'", "egress='Bücher.test'"),
        (
            "egress='a.test'",
            "egress={host='a.test',methods='head, get'}",
        ),
        (
            "egress={host='a.test',paths=['/a'],secret='s',auth='header:x-key'}",
            "egress={host='a.test',paths='/a',secret='s',auth='Header: X-Key'}",
        ),
        (
            "tunnel={host='a.test:22',addresses=['10.0.0.5/32']}",
            "tunnel={host='a.test:22',addresses='10.0.0.5'}",
        ),
        (
            "workspace='disk'\nenabled_tools=['read']",
            "workspace='Disk'\nenabled-tools='READ'",
        ),
        ("", "enabled_tools=[]\negress=[]"),
        (
            "[limits]\ncpus=0.5\nidle='90m'",
            "[[limits]]\ncpus='.50'\nidle='1H 30M'",
        ),
        (
            "model={api='openai',base_url='https://api.openai.com/v1',token_budget=1000}",
            "model={api='OpenAI',token_budget='1_000'}",
        ),
        (
            "egress={host='a.test',expires='2999-01-01T00:00:00Z'}",
            "egress={host='a.test',expires=2999-01-01 02:00:00+02:00}",
        ),
    ] {
        assert_eq!(file(other), file(plain), "{other}");
    }
}

#[test]
fn a_duration_counts_from_submission() {
    let before = Timestamp::now();
    let held = approved(&file("egress={host='a.test',expires='2h'}"));
    let start = held[0].grant.expires_at.unwrap() - SignedDuration::from_hours(2);
    assert!((before.as_second()..=Timestamp::now().as_second()).contains(&start.as_second()));
}

#[test]
fn sizes_are_binary_however_they_are_written() {
    for size in ["4g", "4G", "4GB", "4GiB", "4 gib", "4Gi", "4096m", "4.0g"] {
        assert_eq!(parse_size(size), Ok(4 << 30), "{size}");
    }
    assert_eq!(parse_size("1.5g"), Ok(1536 << 20));
    for bad in [
        "",
        "g",
        "4",
        "-4g",
        "1,5g",
        "4x",
        "1e3g",
        "99999999t",
        "４g",
    ] {
        assert!(parse_size(bad).is_err(), "{bad}");
    }
}

#[test]
fn what_is_formatted_parses_back_exactly() {
    for amount in (0..40).flat_map(|shift| [1_u64 << shift, (3 << shift) + 1]) {
        assert_eq!(parse_size(&format_size(amount)), Ok(amount));
        let duration = Duration::from_secs(amount);
        assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
    }
}
