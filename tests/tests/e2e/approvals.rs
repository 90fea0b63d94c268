//! Several people, one real mesh.

use std::fs;

use bulkhead_tests::{BUSYBOX, Deployment, Run, demo, docker, eventually};

#[test]
fn a_policy_file_is_declarative() {
    let mesh = demo();
    let file = mesh.dir.join("declared.toml");
    let submit = |hosts: [&str; 2]| {
        let tables = hosts
            .map(|host| format!("[[egress]]\r\nhost = \"{host}\"\r\n"))
            .concat();
        fs::write(&file, format!("\u{feff}group = \"declared\"\r\n{tables}")).unwrap();
        mesh.json(&["change", "submit", "--file", file.to_str().unwrap()])["id"]
            .as_str()
            .map(str::to_owned)
    };
    mesh.bulkhead(&[
        "change",
        "approve",
        &submit(["one.test", "two.test"]).unwrap(),
    ])
    .ok();
    assert_eq!(submit(["TWO.test.", "one.test"]), None);

    let change = submit(["one.test", "three.test"]).unwrap();
    let shown = mesh.bulkhead(&["change", "show", &change]).ok();
    let has_line = |sign, host| {
        shown
            .lines()
            .any(|line| line.trim_start().starts_with(sign) && line.contains(host))
    };
    assert!(
        has_line('+', "three.test") && has_line('-', "two.test") && !shown.contains("one.test"),
        "{shown}"
    );
    mesh.bulkhead(&["change", "approve", &change]).ok();
    let grants = mesh
        .bulkhead(&["grant", "list", "--group", "declared"])
        .ok();
    assert!(
        grants.contains("three.test") && !grants.contains("two.test"),
        "{grants}"
    );
}

#[test]
fn an_agent_waits_on_its_request_and_learns_the_outcome() {
    let (mesh, group) = (demo(), demo().group(""));
    for (decision, host, code) in [
        (&["approve"][..], "yes.test", 0),
        (
            &["approve", "--once", "--session", "--for", "1h"],
            "once.test",
            0,
        ),
        (&["reject"], "no.test", 1),
    ] {
        let ask = [
            "run",
            "--group",
            &group,
            "--",
            "/.bulkhead/bin/guest",
            "ask",
            "egress",
            host,
            "--wait",
        ];
        let mut agent = mesh.bulkhead(&ask).spawn();
        let asked = eventually("the agent has asked", || mesh.pending(&group).pop());
        mesh.bulkhead(&["change", decision[0], asked["id"].as_str().unwrap()])
            .args(&decision[1..])
            .ok();
        assert_eq!(agent.wait().unwrap().code(), Some(code), "{decision:?}");
    }
    let grants = mesh.json(&["grant", "list", "--group", &group]);
    assert_eq!(
        (grants.as_array().unwrap().len(), &grants[1]["uses_left"]),
        (2, &1.into())
    );
    assert!(
        grants[1]["session_id"]
            .as_str()
            .is_some_and(|session| !session.is_empty())
    );
}

#[test]
fn a_quorum_needs_distinct_people_and_removing_one_suspends_their_grants() {
    let mesh = Deployment::up(&[]);
    let key = mesh.dir.join("bob");
    let key = key.to_str().unwrap();
    Run::new("ssh-keygen", &["-q", "-t", "ecdsa", "-N", "", "-f", key]).ok();
    mesh.bulkhead(&["operator", "add", "bob", "--key", &format!("{key}.pub")])
        .ok();
    mesh.bulkhead(&["operator", "add", "carol"]).ok();
    mesh.bulkhead(&["operator", "add", "vera", "--role", "viewer"])
        .ok();
    mesh.bulkhead(&["operator", "quorum", "2"]).ok();

    let id = mesh.id_from(&[
        "change", "submit", "--group", "shared", "--kind", "image", "--value", BUSYBOX,
    ]);
    assert!(
        mesh.bulkhead(&["change", "pending", "--by", "vera"])
            .ok()
            .contains(&id)
    );
    mesh.bulkhead(&["change", "reject", &id, "--by", "vera"])
        .fails(&["viewer"]);
    for _ in 0..2 {
        mesh.bulkhead(&["change", "approve", &id, "--by", "alice"])
            .run();
        assert_eq!(mesh.json(&["change", "show", &id])["state"], "pending");
    }
    mesh.shell("shared", "runsc", "true").fails(&["shared"]);

    // Bob's key is only in an agent, which lives as long as this one command.
    let with_agent =
        format!("ssh-add -q {key} && rm {key} && bulkhead change approve {id} --by bob");
    mesh.command("ssh-agent", &["sh", "-c", &with_agent]).ok();
    let session = mesh.session("shared", "runsc");

    mesh.bulkhead(&["operator", "rm", "bob"]).ok();
    eventually("the sandbox is stopped", || {
        (mesh.json(&["session", "show", &session])["stop_reason"] == "revoked").then_some(())
    });
    assert_eq!(mesh.shell("shared", "runsc", "true").run().code, 127);

    // A decision made while an enforcer is down reaches it before it serves again.
    let id = mesh.id_from(&[
        "change", "submit", "--group", "shared", "--kind", "image", "--value", BUSYBOX,
    ]);
    for approver in ["alice", "carol"] {
        mesh.bulkhead(&["change", "approve", &id, "--by", approver])
            .ok();
    }
    mesh.shell("shared", "runsc", "true").ok();
    docker(&["stop", &mesh.container("isolator")]).ok();
    mesh.bulkhead(&["grant", "revoke", &format!("{id}.0")])
        .fails(&["isolator"]);
    mesh.bulkhead(&["up"]).ok();
    assert_eq!(mesh.shell("shared", "runsc", "true").run().code, 127);

    // And an edit to the audit log is named.
    mesh.bulkhead(&["audit", "verify"]).ok();
    docker(&["stop", &mesh.container("gateway")]).ok();
    let cut = "import sqlite3; db = sqlite3.connect('/bulkhead/state/gateway/state.db'); \
               db.execute('DELETE FROM audit_records WHERE sequence = 3'); db.commit(); db.close()";
    mesh.with_volumes(&format!("python3 -c \"{cut}\"")).ok();
    mesh.bulkhead(&["up"]).ok();
    let verified = mesh.bulkhead(&["audit", "verify", "--json"]).run();
    let verdict: serde_json::Value = serde_json::from_slice(&verified.stdout).unwrap();
    assert_eq!(
        (verified.code, &verdict["first_bad_sequence"]),
        (1, &3.into())
    );
}
