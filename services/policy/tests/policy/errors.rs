//! Bad input gets the line, the cause and a suggestion.

use bulkhead_policy::Policy;

use crate::support::{DOCS, examples, file};

fn error(body: &str) -> String {
    let policy = Policy::parse(format!("group = 'dev'\n{body}").as_bytes());
    policy.unwrap_err().to_string()
}

#[test]
fn each_mistake_gets_its_line_and_its_remedy() {
    let mut wrong = Vec::new();
    for (body, line, remedy) in [
        (
            "[[egress]]\nhost='https://a.test/'",
            3,
            "write host = \"a.test\"",
        ),
        ("[[egress]]\nhost='a.test, b.test'", 3, "one host"),
        ("[[egress]]\nhost='.a.test'", 3, "write *.a.test"),
        ("[[egress]]\nhost='fd00::1'", 3, "[fd00::1]"),
        ("[[egress]]\nhost='10.0.0.0/8'", 3, "`addresses`"),
        ("[[egress]]\nhosts='a.test'", 3, "did you mean `host`?"),
        ("[[egres]]\nhost='a.test'", 2, "did you mean `egress`?"),
        ("tools=['read']", 2, "did you mean `enabled_tools`?"),
        ("[limits]\nzebra=1", 3, "use one of: memory, disk"),
        ("[limits]\nworkspace='disk'", 3, "move it above"),
        ("[model]\nmodel='x'", 3, "did you mean `models`?"),
        ("\n[[egress]]\npaths='/a'", 3, "`host` is missing"),
        ("[egress]\nhost='a.test'\n[egress]", 4, "double brackets"),
        ("[egress]\nhost='a.test'\nhost='b.test'", 4, "twice"),
        ("[egress]\nhost='a.test'\nHost='b.test'", 4, "twice"),
        ("[[limits]]\n[[limits]]", 3, "only one"),
        ("[egress]\nhost='a.test'\nmethods=[]", 4, "allows nothing"),
        ("[egress]\nhost='a.test'\npaths=[]", 4, "allows nothing"),
        (
            "[egress]\nhost='a.test'\nmethods=[\n'GET',\n'TRACE']",
            6,
            "use one of: GET",
        ),
        ("[egress]\nhost='a.test'\npaths='/a/../b'", 4, "'..'"),
        ("[egress]\nhost='a.test'\nauth='bearer'", 4, "secret = "),
        (
            "[egress]\nhost='a.test'\nmethods='PUT'\nwebsocket=true",
            5,
            "add \"GET\"",
        ),
        ("[egress]\nhost='a.test'\nuses=0", 4, "from 1"),
        (
            "[egress]\nhost='a.test'\nexpires=2999-01-01",
            4,
            "with its zone",
        ),
        (
            "[egress]\nhost='a.test'\nexpires=2001-01-01T00:00:00Z",
            4,
            "has passed",
        ),
        (
            "[egress]\nhost='a.test'\naddresses='10.0.0.5/8'",
            4,
            "\"10.0.0.0/8\" for all",
        ),
        ("[tunnel]\nhost='a.test'", 3, "a.test:22"),
        ("[limits]\ncpus=1\nmemory='4m'", 4, "64MiB to 16TiB"),
        ("[limits]\nlifetime=8", 3, "\"8h\""),
        ("[limits]\nmemory=4g", 3, "key = \"text\""),
        ("image='my agent'", 2, "no spaces"),
        ("```", 2, "Markdown"),
        ("workspace=“disk”", 2, "straight"),
        ("workspace\u{a0}= 'disk'", 2, "U+00A0"),
        ("persona=\"C:\\work\"", 2, "single quotes"),
    ] {
        let error = error(body);
        if !error.starts_with(&format!("line {line}: ")) || !error.contains(remedy) {
            wrong.push(format!("{body:?} gave {error}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_documented_errors_are_the_real_ones() {
    for body in [
        "\n[[egress]]\nhost = 'https://api.github.com/repos'",
        "[limits]\nmemroy = '4g'",
        "[limits]\nmemory = 4096",
    ] {
        let error = error(body);
        assert!(DOCS.lines().any(|line| line == error), "{error}");
    }
}

#[test]
fn a_wildcard_over_a_registrys_suffix_is_refused() {
    for host in [
        "*.com",
        "*.co.uk",
        "*.CO.UK.:443",
        "*.com.au",
        "*.any.ck",
        "*.kobe.jp",
    ] {
        let error = error(&format!("egress='{host}'"));
        assert!(error.contains("too wide"), "{error}");
    }
    assert!(error("tunnel='*.co.uk:22'").contains("too wide"));
    file("egress=['*.example.co.uk', '*.github.io', '*.corp.test', 'gov.uk']");
}

#[test]
fn a_pasted_credential_is_never_repeated() {
    for body in [
        "[egress]\nhost='a.test'\nsecret='sk-CANARY'",
        "[egress]\nhost='a.test'\nsecret=sk-CANARY",
        "[egress]\nhost='a.test'\ntoken='CANARY'",
        "egress='https://me:CANARY@a.test'",
        "egress='https://a.test/?key=CANARY'",
        "model={api='openai',base_url='https://me:CANARY@a.test'}",
    ] {
        assert!(!error(body).contains("CANARY"), "{body}");
    }
}

#[test]
fn errors_hold_no_control_characters() {
    for body in [
        r#""\u001b[2J"=1"#,
        r#"egress="\u202e/\n""#,
        r#"limits.disk="\r""#,
    ] {
        let error = error(body);
        assert!(error.chars().all(|c| matches!(c, ' '..='~')), "{error:?}");
    }
}

#[test]
fn oversized_input_is_refused() {
    let many = |item: &str| vec![item; 257].join(",");
    for (body, limit) in [
        ("#".repeat(Policy::MAX_BYTES), "128 KiB"),
        (format!("persona='{}'", "a".repeat(20_000)), "16384 bytes"),
        (format!("egress=[{}]", many("'a.test'")), "256 grants"),
        (
            format!("egress={{host='a.test',paths=[{}]}}", many("'/a'")),
            "256 items",
        ),
        (format!("egress={}", "[".repeat(100_000)), "line 2"),
        (format!("{}a=1", "a.".repeat(50_000)), "line"),
    ] {
        let error = error(&body);
        assert!(error.contains(limit), "{error}");
    }
}

#[test]
fn a_file_that_is_not_a_policy_says_why() {
    for (bytes, cause) in [
        (&b""[..], "`group` is missing"),
        (
            b"group='dev'\npersona='Zo\xeb'",
            "line 2: this is not UTF-8",
        ),
        (b"\xff\xfeg\0r", "damaged UTF-16"),
        (b"{\"group\": \"dev\"}", "not TOML"),
    ] {
        let error = Policy::parse(bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_with_a_line() {
    let example = examples()[0];
    for at in 0..example.len() {
        for damage in ["", "é", "\"", "[", "\n"] {
            let damaged = [&example[..at], damage, &example[at + 1..]].concat();
            if let Err(error) = Policy::parse(damaged.as_bytes()) {
                assert!(error.to_string().starts_with("line "), "{error}");
            }
        }
    }
}
