use std::fs;
use std::os::unix::fs::PermissionsExt;

use bulkhead_grants::operators::{Operators, Role};
use serde_json::json;

use crate::host::{Host, Ran, approved_by};

/// Who the gateway would take a token's holder for.
fn holder(host: &Host, token: &str) -> Option<(String, Role)> {
    let operators = Operators::load(&host.fixture.layout.trust()).unwrap();
    let (name, role) = operators.authenticate(token.trim().trim_start_matches("Bearer "))?;
    Some((name.to_string(), role))
}

fn approvers(host: &Host) -> Vec<String> {
    host.trust()
        .approvers
        .names()
        .iter()
        .map(ToString::to_string)
        .collect()
}

#[test]
fn by_picks_a_local_identity_and_the_first_stays_the_default() {
    let host = Host::new();
    host.gateway.always("ListGroups", ());
    host.run("operator add aaron").succeeds();
    host.run("operator add vera --role viewer").succeeds();
    for (flag, name, role) in [
        ("", "alice", Role::Operator),
        ("--by aaron", "aaron", Role::Operator),
        ("--by vera", "vera", Role::Viewer),
    ] {
        host.run(&format!("group list {flag}")).succeeds();
        assert_eq!(
            holder(&host, &host.gateway.last_authorization()),
            Some((name.into(), role))
        );
    }
    assert_eq!(approvers(&host), ["aaron", "alice"]);
    assert_eq!(
        host.run("operator list --json").json()[2]["approver"],
        false
    );

    let mut unknown = host.command("group list");
    unknown.env("BULKHEAD_OPERATOR", "mallory");
    Ran::of(unknown.spawn().unwrap()).fails(1, "one of: aaron, alice, vera");
    assert_eq!(host.run("group list --by ../alice").code, Some(2));
}

#[test]
fn credentials_are_private_and_a_rotated_token_is_dead() {
    let host = Host::new();
    host.run("operator add bob").succeeds();
    for (file, mode) in [
        ("operators/bob", 0o700),
        ("operators/bob/token", 0o600),
        ("operators/bob/key", 0o600),
        ("trust/approvers", 0o644),
        ("trust/operators.toml", 0o644),
    ] {
        let found = fs::metadata(host.root.join(file))
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(found & 0o777, mode, "{file}");
    }
    let old = host.run("operator token bob").succeeds().stdout;
    assert!(holder(&host, &old).is_some());
    let new = host.run("operator token bob --rotate").succeeds().stdout;
    assert!(holder(&host, &old).is_none() && holder(&host, &new).is_some());
}

#[test]
fn concurrent_additions_are_all_kept() {
    let host = Host::new();
    let add = |number| {
        host.command(&format!("operator add person-{number}"))
            .spawn()
            .unwrap()
    };
    for child in Vec::from_iter((0..8).map(add)) {
        Ran::of(child).succeeds();
    }
    assert_eq!(approvers(&host).len(), 9);
}

#[test]
fn no_edit_can_leave_too_few_approvers_or_count_one_twice() {
    let host = Host::new();
    host.run("operator add vera --role viewer").succeeds();
    host.run("operator rm alice").fails(1, "last approver");
    host.run("operator quorum 2").fails(1, "more than the 1");
    host.run("operator add alice").fails(1, "exists already");
    host.run("operator add bob --key operators/alice/key")
        .fails(1, "give the .pub file");
    fs::write(host.root.join("alice.pub"), host.fixture.key.public_key()).unwrap();
    host.run("operator add bob --key alice.pub")
        .fails(1, "that key is alice's");

    host.run("operator add bob").succeeds();
    host.run("operator quorum 2").succeeds();
    host.run("operator rm bob").fails(1, "the quorum is 2");
    assert_eq!(approvers(&host), ["alice", "bob"]);
    assert_eq!(host.trust().deployment.quorum.get(), 2);
}

#[test]
fn an_edit_names_the_grants_that_it_suspends() {
    let host = Host::new();
    host.run("operator add bob").succeeds();
    let (his, theirs) = (
        host.request_for("his.test"),
        host.request_for("theirs.test"),
    );
    host.hold([
        approved_by(&his, &["bob"]),
        approved_by(&theirs, &["alice", "bob"]),
    ]);
    host.list_grants_of(&[&his, &theirs]);

    let mut pty = host.terminal("operator quorum 2");
    pty.expect("his.test").expect("[y/N]").press("n\n").exits(1);
    assert_eq!(host.trust().deployment.quorum.get(), 1);
    let mut pty = host.terminal("operator quorum 2 --yes");
    pty.expect("his.test").exits(0);
    host.run("operator quorum 1").succeeds();

    let removed = host.run("operator rm bob --json").json();
    assert_eq!(removed["suspended"], json!([format!("{}.0", his.id())]));
    assert_eq!(approvers(&host), ["alice"]);
    assert!(!host.root.join("operators/bob").exists());
}

#[test]
fn a_key_is_removed_even_if_the_gateway_will_not_answer() {
    let host = Host::new();
    host.run("operator add bob").succeeds();
    let token = host.run("operator token bob").stdout;
    host.gateway.streams("ListGrants", |(): ()| {
        futures::stream::pending::<Result<(), _>>()
    });
    assert!(
        host.run("operator rm bob")
            .succeeds()
            .stderr
            .contains("cannot tell")
    );
    assert_eq!(approvers(&host), ["alice"]);
    assert_eq!(holder(&host, &token), None);
}
