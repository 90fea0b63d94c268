use bulkhead_grants::Rule;
use bulkhead_grants::text::is_hidden;
use bulkhead_proto::gateway::v1 as pb;
use tonic::Status;

use crate::host::{HOSTILE, Host, Ran, SESSION, pending};

/// Hostile text was shown, and could do nothing.
#[track_caller]
pub fn assert_inert(shown: &str) {
    assert!(shown.contains("evil"), "{shown}");
    assert!(
        !shown.chars().any(|c| c != '\n' && is_hidden(c)),
        "{shown:?}"
    );
    assert!(!shown.contains("\nforged"), "{shown}");
}

/// A message with hostile text in each of the named fields.
macro_rules! hostile {
    ($message:ident: $($field:ident),* $(; $($other:ident: $value:expr),*)?) => {{
        let mut message = pb::$message::default();
        $(message.$field = HOSTILE.into();)*
        $($(message.$other = $value;)*)?
        message
    }};
}

fn hostile_host() -> (Host, String) {
    let host = Host::new();
    let mut proposal = host
        .fixture
        .proposal("dev", [Rule::Persona(HOSTILE.into())]);
    proposal.reason = HOSTILE.into();
    let change = host.fixture.change(proposal);
    host.hold([pb::Change {
        approved_by: vec![HOSTILE.into()],
        decided_by: HOSTILE.into(),
        ..pending(&change)
    }]);
    host.list_grants_of(&[&change]);

    let gateway = &host.gateway;
    let session = hostile!(Session: id, group, image, image_id, created_by, program);
    let (sessions, next_page_token) = (vec![session.clone()], String::new());
    gateway.always(
        "ListSessions",
        pb::ListSessionsResponse {
            sessions,
            next_page_token,
        },
    );
    gateway.always(
        "GetSession",
        pb::GetSessionResponse {
            session: Some(session),
        },
    );
    let secrets = vec![hostile!(Secret: name, set_by; origins: vec![HOSTILE.into()])];
    gateway.always("ListSecrets", pb::ListSecretsResponse { secrets });
    gateway.always(
        "ListGroups",
        pb::ListGroupsResponse {
            groups: vec![hostile!(Group: name)],
        },
    );
    let usage = vec![hostile!(Usage: session_id, group, model; requests: 2); 2];
    gateway.always("GetUsage", pb::GetUsageResponse { usage });
    let details = [(HOSTILE.into(), HOSTILE.into())].into();
    let record =
        hostile!(AuditRecord: kind, service, operator, group, session_id; details: details);
    gateway.always(
        "ReadRecords",
        pb::ReadRecordsResponse {
            records: vec![record; 2],
        },
    );
    gateway.always(
        "VerifyChain",
        hostile!(VerifyChainResponse: head_hash; intact: true),
    );
    let status = hostile!(GetStatusResponse: deployment_id, version, operator;
        engine: Some(hostile!(Engine: version, api_version)),
        services: vec![hostile!(ServiceHealth: name, problem; ready: true)]);
    gateway.always("GetStatus", status);
    (host, change.id().to_string())
}

#[test]
fn hostile_text_stays_text_in_every_view() {
    let (host, change) = hostile_host();
    for view in [
        "status",
        "session list",
        &format!("session show {SESSION}"),
        "change pending",
        "change history",
        &format!("change show {change}"),
        &format!("change show {change} --document"),
        "grant list",
        "group list",
        "secret list",
        "audit list",
        "audit verify",
        "usage",
    ] {
        assert_inert(&host.run(view).succeeds().stdout);
        let ran = host.run(&format!("{view} --json"));
        assert_inert(&ran.stdout);
        let exact = serde_json::to_string(HOSTILE).unwrap();
        let json = ran.json().to_string();
        assert!(json.contains(&exact), "{view}");
    }
    assert_inert(
        &host
            .run(&format!("change approve {change}"))
            .succeeds()
            .stderr,
    );
}

#[test]
fn a_verdict_from_afar_is_called_the_gateways_word() {
    let (host, _) = hostile_host();
    let text = host.run("audit verify").succeeds().stdout;
    assert!(text.contains("only the gateway's word"), "{text}");
    assert_eq!(
        host.run("audit verify --json").json()["checked_by"],
        "gateway"
    );
}

#[test]
fn a_hostile_error_is_one_line() {
    let host = Host::new();
    host.gateway.on("ListGroups", |(): ()| {
        Err::<(), _>(Status::internal(HOSTILE))
    });
    let ran = host.run("group list").fails(1, "evil");
    assert_inert(&ran.stderr);
    assert_eq!(ran.stderr.lines().count(), 1);
}

#[test]
fn streams_are_json_lines_and_usage_adds_up() {
    let (host, _) = hostile_host();
    for flag in ["--jsonl", "--jsonl --follow"] {
        let lines = host.run(&format!("audit list {flag}")).succeeds().stdout;
        assert_inert(&lines);
        let kind = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["kind"].take();
        assert_eq!(Vec::from_iter(lines.lines().map(kind)), [HOSTILE; 2]);
    }
    assert_eq!(
        host.run("usage --per model --json").json()[0]["requests"],
        4
    );
}

#[test]
fn a_closed_pipe_is_no_failure_and_hides_none() {
    let (host, _) = hostile_host();
    let run = |line| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        Ran::of(host.command(line).stdout(writer).spawn().unwrap())
    };
    for line in [
        "audit list",
        "session list --json",
        "completions bash",
        "--help",
    ] {
        assert_eq!(run(line).succeeds().stderr, "");
    }
    host.gateway.always(
        "VerifyChain",
        hostile!(VerifyChainResponse: problem; first_bad_sequence: 7),
    );
    run("audit verify --json").fails(1, "broken at record 7");
    let services = vec![hostile!(ServiceHealth: name)];
    host.gateway.always(
        "GetStatus",
        hostile!(GetStatusResponse: version; services: services),
    );
    run("status").fails(1, "not ready");
}

#[test]
fn a_listing_follows_its_pages_but_not_for_ever() {
    let host = Host::new();
    let pages = |endless: bool| {
        host.gateway
            .on("ListSessions", move |request: pb::ListSessionsRequest| {
                let more = endless || request.page_token.is_empty();
                Ok(pb::ListSessionsResponse {
                    sessions: vec![pb::Session::default()],
                    next_page_token: if more { "more" } else { "" }.into(),
                })
            });
        host.run("session list --json")
    };
    assert_eq!(pages(false).json().as_array().unwrap().len(), 2);
    pages(true).fails(1, "pages");
}
