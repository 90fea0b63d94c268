//! What an approver reads.

use std::collections::HashSet;

use bulkhead_grants::text::is_hidden;
use bulkhead_grants::{EgressRule, Proposal, Requester, Rule, SessionId, TunnelRule};
use bulkhead_policy::describe;

use crate::support::{DOCS, approved, change, diff, file, flag, plan, shown};

fn proposal(body: &str) -> Proposal {
    plan(&file(body), &[]).unwrap()
}

fn warnings(proposal: Proposal) -> String {
    describe::warnings(&change(proposal)).join("\n")
}

#[test]
fn changing_any_field_changes_what_is_shown() {
    let limits = "memory=1g memory=1025m disk=1g cpus=1.001 processes=99 lifetime=3601s idle=2h";
    let model = "base_url='https://m.test' base_url='http://m.test' base_url='https://m.test:444' \
        base_url='https://m.test/v2' secret='a' secret='b' models='a' models=['a','b'] \
        token_budget=1_000_001 daily_token_budget=1 requests_per_minute=1 allow='tool:a' \
        allow='field:a' addresses='10.0.0.0/8' addresses='10.0.0.0/9' uses=1 uses=2";
    let egress = "methods='GET' paths='/a' paths=['/a','/b'] secret='a' secret='b' \
        secret='a',auth='header:x' secret='a',auth='basic:x' secret='a',auth='basic:y' \
        websocket=true addresses='10.0.0.1' expires='1h' expires='2h'";
    let mut seen = HashSet::new();
    for (kind, base, edits) in [
        ("limits", "", limits),
        ("model", "api='openai',", model),
        ("model", "api='anthropic',", "base_url='https://m.test'"),
        ("egress", "host='a.test',", egress),
        ("egress", "", "host='*.a.test' host='a.test:443'"),
        ("tunnel", "host='a.test:22',", "addresses='10.0.0.1'"),
    ] {
        for edit in edits.split(' ').chain((!base.is_empty()).then_some("")) {
            let held = approved(&flag(kind, &format!("{base}{edit}")));
            assert!(
                seen.insert(describe::grant(&held[0].grant)),
                "{kind} {edit}"
            );
        }
    }
}

#[test]
fn nothing_is_cut_short() {
    let paths: Vec<_> = (0..256).map(|n| format!("/p{n}")).collect();
    let persona = "a".repeat(16_000) + " the end";
    let body = format!("persona='{persona}'\negress={{host='a.test',paths={paths:?}}}");
    let lines = diff(&file(&body), &[]);
    assert!(lines[0].contains(&persona) && lines[1].contains(&paths.join(", ")));
}

#[test]
fn text_cannot_forge_a_line_or_a_term() {
    let persona = "ok\"; until 2001\n+ egress\r\x1b[2K\u{202e}\u{200b}\\";
    let line = describe::rule(&Rule::Persona(persona.into()));
    assert!(!line.chars().any(is_hidden));
    assert_eq!(
        line,
        r#"persona: "ok\"; until 2001\n+ egress\r\u{1b}[2K\u{202e}\u{200b}\\""#
    );
}

#[test]
fn a_wide_range_cannot_pass_for_one_address() {
    let line = describe::rule(&Rule::Tunnel(TunnelRule {
        host: "a.test:22".parse().unwrap(),
        addresses: vec!["10.1.2.3/1".parse().unwrap()],
    }));
    assert!(line.ends_with("0.0.0.0/1"), "{line}");
}

#[test]
fn a_setting_follows_the_one_that_it_replaces_as_documented() {
    let held = approved(&file("[limits]"));
    let body = "limits={memory='4g'}
        egress={host='api.github.com',paths='/repos/acme/**',secret='github'}";
    let lines = diff(&file(body), &held).join("\n");
    assert!(DOCS.contains(&format!("```text\n{lines}\n```")), "{lines}");
}

#[test]
fn a_sessions_scope_and_an_unknown_removal_are_shown() {
    let (held, session) = (approved(&file("persona='old'")), SessionId::generate());
    let unknown = approved(&file("egress='a.test'")).remove(0).id;
    let mut proposal = proposal("persona='new'");
    proposal.session = Some(session.clone());
    proposal.removes.push(unknown.clone());
    assert_eq!(
        shown(&change(proposal), &held),
        [
            format!("- grant {unknown} (not in force now)"),
            format!("- persona: \"old\"; for session {session} only (replaced)"),
            format!("+ persona: \"new\"; for session {session} only"),
        ]
    );
}

#[test]
fn each_risk_gets_a_warning() {
    for (body, warning) in [
        ("egress='*.a.test'", "every subdomain"),
        (
            "egress='*.github.io'",
            "Anyone can get a name under github.io",
        ),
        ("egress='аpple.test'", "punycode"),
        ("egress={host='a.test',methods='GET,PUT'}", "With PUT, "),
        ("egress={host='a.test',websocket=true}", "WebSocket"),
        ("egress={host='a.test:80',secret='s'}", "plain HTTP"),
        ("egress='0x0a.1'", "10.0.0.1 is a private address"),
        ("egress='app.localhost:3000'", "the host machine"),
        ("egress='[::1]'", "the host machine"),
        ("egress='[::ffff:169.254.0.9]'", "link-local"),
        ("egress='[64:ff9b::a00:1]'", "private"),
        ("egress={host='a.test',addresses='fd12::/16'}", "private"),
        ("egress={host='a.test',addresses='0.0.0.0/0'}", "link-local"),
        ("tunnel='a.test:22'", "not inspected"),
        (
            "model={api='openai',base_url='http://m.test',secret='s'}",
            "plain HTTP",
        ),
        (
            "model={api='openai',base_url='http://192.168.1.9'}",
            "private",
        ),
        (
            "model={api='openai',allow='tool:mcp'}",
            "provider run tools",
        ),
        ("model={api='openai',allow='source:url'}", "fetch URLs"),
        ("workspace='disk'", "not encrypted"),
    ] {
        let warnings = warnings(proposal(body));
        assert!(warnings.contains(warning), "{body}: {warnings}");
    }
}

#[test]
fn a_registrys_suffix_in_a_hand_made_change_gets_a_warning() {
    let mut proposal = proposal("");
    let rule = EgressRule::new("*.co.uk".parse().unwrap());
    proposal.grants.push(Rule::Egress(rule).into());
    assert!(warnings(proposal).contains("Anyone can get a name under co.uk"));
}

#[test]
fn ordinary_grants_get_no_warning() {
    let body = "workspace='scratch'\nmodel={api='anthropic',secret='s'}
        egress={host='a.test',secret='s'}";
    assert_eq!(warnings(proposal(body)), "");
}

#[test]
fn an_agents_request_is_held_to_a_higher_bar() {
    let session = SessionId::generate();
    let ask = |terms: &str, confined: bool| {
        warnings(Proposal {
            requester: Requester::Agent(session.clone()),
            session: confined.then(|| session.clone()),
            ..proposal(&format!("egress={{host='a.test',{terms}}}"))
        })
    };
    assert_eq!(ask("expires='1h'", true) + &ask("uses=1", true), "");
    assert!(ask("uses=1", false).contains("every session of dev"));
    assert!(ask("uses=1,secret='github'", true).contains("asks for secret github"));
    for terms in ["", "expires='100y'", "uses=1_000_000"] {
        assert!(ask(terms, true).contains("no expiry"), "{terms}");
    }
}
