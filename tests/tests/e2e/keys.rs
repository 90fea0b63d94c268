//! The master key, session keys and backups, on deployments of their own.

use std::fs;

use bulkhead_tests::{BUSYBOX, Deployment, Run, docker};
use serde_json::Value;

const PASSPHRASE: &str = "correct horse battery\n";

fn chat(mesh: &Deployment, message: &str) -> Run {
    mesh.bulkhead(&["chat", "--group", "dev-agent", message])
}

fn ids(list: &Value) -> Vec<&str> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item["id"].as_str().unwrap())
        .collect()
}

#[test]
fn no_state_or_log_holds_chat_text_or_a_secret_and_rm_destroys_the_sessions_key() {
    let mesh = Deployment::up(&["--demo"]);
    let (said, secret) = ("chat-canary-7d41", "sk-secret-canary-90be");
    mesh.bulkhead(&["secret", "set", "canary", "--host", "api.provider.test"])
        .stdin(secret)
        .ok();
    assert!(chat(&mesh, said).ok().contains(said));
    let used_secret = mesh
        .with_volumes("cat /bulkhead/identity/demo-model/key")
        .ok();
    let session = ids(&mesh.json(&["session", "list"]))[0].to_owned();

    let sealed_keys = || {
        let count = "import sqlite3; print(*sqlite3.connect('state.db').execute(\
                     'SELECT count(*) FROM session_keys WHERE sealed IS NOT NULL').fetchone())";
        mesh.with_volumes(&format!(
            "cd /tmp; cp /bulkhead/state/keyvault/state.db* .; python3 -c \"{count}\""
        ))
        .ok()
    };
    let files_holding = |text: &str| {
        let search = format!(
            "grep -rlF -D skip '{text}' /bulkhead/state /bulkhead/master /bulkhead/home || true"
        );
        mesh.with_volumes(&search).ok()
    };
    let assert_absent = || {
        let logs = ["gateway", "isolator", "keyvault", "egress-proxy"]
            .map(|service| docker(&["logs", &mesh.container(service)]).run().stderr);
        for canary in [said, secret, &used_secret] {
            assert_eq!(files_holding(canary), "");
            assert!(!logs.concat().contains(canary));
        }
        // The search does find what is stored in the clear.
        assert!(files_holding(&session).contains("/state/gateway/"));
    };

    assert_absent();
    assert_eq!(sealed_keys(), "1");
    mesh.bulkhead(&["session", "rm", &session]).ok();
    assert_eq!(sealed_keys(), "0");
    assert_absent();
}

#[test]
fn the_master_key_rotates_and_goes_under_a_passphrase_with_nothing_lost() {
    let mesh = Deployment::up(&["--demo"]);
    let old_recipient = mesh.read("trust/recipient");
    mesh.bulkhead(&["master-key", "rotate"]).ok();
    assert_ne!(mesh.read("trust/recipient"), old_recipient);
    chat(&mesh, "hello").ok();
    mesh.bulkhead(&["secret", "set", "later", "--host", "api.provider.test"])
        .stdin("value")
        .ok();

    mesh.bulkhead(&["master-key", "seal"])
        .stdin(PASSPHRASE)
        .ok();
    assert!(
        mesh.with_volumes("head -n 1 /bulkhead/master/master.key")
            .ok()
            .starts_with("age-encryption.org")
    );
    docker(&["stop", &mesh.container("keyvault")]).ok();
    assert!(
        mesh.bulkhead(&["up", "--demo"])
            .ok()
            .contains("bulkhead unseal")
    );
    chat(&mesh, "hello").fails(&["sealed", "bulkhead unseal"]);
    mesh.bulkhead(&["unseal"])
        .stdin("wrong horse battery")
        .fails(&["passphrase"]);
    mesh.bulkhead(&["unseal"]).stdin(PASSPHRASE).ok();
    chat(&mesh, "hello").ok();

    mesh.with_volumes("rm /bulkhead/master/master.key").ok();
    docker(&["stop", &mesh.container("keyvault")]).ok();
    mesh.bulkhead(&["up", "--demo"])
        .fails(&["keyvault", "master key", "restore"]);
    mesh.with_volumes("test ! -e /bulkhead/master/master.key")
        .ok();
}

#[test]
fn a_restore_revives_nothing_until_it_is_approved_afresh() {
    let mesh = Deployment::up(&["--demo"]);
    let file = mesh.dir.join("backup.age");
    let (file, identity) = (file.to_str().unwrap(), mesh.dir.join("identity.txt"));
    let identity = identity.to_str().unwrap();
    mesh.bulkhead(&["operator", "add", "bob"]).ok();
    let group = mesh.group(&format!("image = \"{BUSYBOX}\""));
    let session = mesh.session(&group, "runsc");

    Run::new("age-keygen", &["-o", identity]).ok();
    mesh.bulkhead(&[
        "backup",
        file,
        "--recipient",
        &Run::new("age-keygen", &["-y", identity]).ok(),
    ])
    .ok();
    mesh.bulkhead(&["exec", &session, "--", "true"]).ok();
    let listed = Run::new(
        "sh",
        &[
            "-c",
            r#"age --decrypt --identity "$0" "$1" | tar t"#,
            identity,
            file,
        ],
    )
    .ok();
    assert!(
        listed.contains("master/master.key") && listed.contains("state/gateway/state.db"),
        "{listed}"
    );

    // Since the backup: a grant is revoked and an operator removed.
    let image = ids(&mesh.json(&["grant", "list", "--group", &group]))[0].to_owned();
    mesh.bulkhead(&["grant", "revoke", &image]).ok();
    mesh.bulkhead(&["operator", "rm", "bob"]).ok();

    let restore =
        |mesh: &Deployment, file: &str| mesh.bulkhead(&["restore", file, "--identity", identity]);
    restore(&mesh, file).fails(&["--force"]);
    let (whole, cut) = (fs::read(file).unwrap(), format!("{file}.cut"));
    fs::write(&cut, &whole[..whole.len() - 1]).unwrap();
    restore(&mesh, &cut)
        .args(&["--force"])
        .fails(&["check the file"]);
    chat(&mesh, "untouched").ok();

    restore(&mesh, file).args(&["--force"]).ok();
    assert!(
        !mesh.read("trust/approvers").contains("bob")
            && !mesh.read("trust/operators.toml").contains("bob")
    );
    let elsewhere = Deployment::unstarted();
    let check = |mesh: &Deployment| {
        assert_eq!(ids(&mesh.json(&["grant", "list"])), [""; 0]);
        chat(mesh, "hello").fails(&["model"]);
        assert_eq!(mesh.pending(&group).len(), 1);
        mesh.bulkhead(&[
            "change",
            "approve",
            mesh.pending("dev-agent")[0]["id"].as_str().unwrap(),
        ])
        .ok();
        assert!(chat(mesh, "marco").ok().contains("marco"));
        assert_eq!(
            mesh.shell(&group, "runsc", "true").run().code,
            127,
            "the revoked image came back"
        );
        mesh.bulkhead(&["audit", "verify"]).ok();
    };
    check(&mesh);

    // The same deployment cannot be on one engine twice.
    mesh.bulkhead(&["down"]).ok();
    restore(&elsewhere, file).ok();
    check(&elsewhere);
}

#[test]
fn a_backup_under_a_passphrase_opens_with_that_alone() {
    let mesh = Deployment::up(&[]);
    let file = mesh.dir.join("backup.age");
    let file = file.to_str().unwrap();
    mesh.bulkhead(&["secret", "set", "kept", "--host", "api.provider.test"])
        .stdin("value")
        .ok();
    mesh.bulkhead(&["backup", file]).stdin(PASSPHRASE).ok();
    mesh.bulkhead(&["backup", file])
        .stdin(PASSPHRASE)
        .fails(&["exists"]);
    mesh.bulkhead(&["down", "--purge"]).ok();

    mesh.bulkhead(&["restore", file])
        .stdin("wrong horse battery")
        .fails(&["passphrase"]);
    assert!(!mesh.home.exists());
    let said = mesh.bulkhead(&["restore", file]).stdin(PASSPHRASE).ok();
    assert!(said.contains("as they were at the backup: kept."), "{said}");
    assert_eq!(mesh.json(&["secret", "list"])[0]["name"], "kept");
    assert_eq!(mesh.json(&["audit", "verify"])["checked_by"], "cli");
}

#[test]
fn a_hardened_home_that_lost_its_volumes_keeps_its_people() {
    let mesh = Deployment::up(&[]);
    let settings = "trust/deployment.toml";
    let before = mesh.read(settings).replace("quorum = 1", "quorum = 2");
    fs::write(mesh.home.join(settings), &before).unwrap();
    let own = |file| format!("operators/{}/{file}", mesh.read("operators/default"));
    let people = || ["trust/approvers", &own("token"), &own("key")].map(|file| mesh.read(file));
    let (people_before, recipient) = (people(), mesh.read("trust/recipient"));

    mesh.bulkhead(&["down"]).ok();
    let project = format!("label=com.docker.compose.project={}", mesh.read("project"));
    let volumes = docker(&["volume", "ls", "--quiet", "--filter", &project]).ok();
    let volumes: Vec<_> = volumes.lines().collect();
    docker(&["volume", "rm"]).args(&volumes).ok();
    mesh.bulkhead(&["up"]).ok();

    let said = docker(&["logs", &mesh.container("init")]).ok();
    assert!(said.contains("started afresh"), "{said}");
    assert_eq!(people(), people_before);
    assert_ne!(mesh.read("trust/recipient"), recipient);
    let after = mesh.read(settings);
    assert!(after != before && after.contains("quorum = 2"), "{after}");
}
