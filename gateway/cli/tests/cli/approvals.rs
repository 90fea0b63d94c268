use std::fs;
use std::process::{Child, Stdio};

use bulkhead_grants::{Change, DeploymentId, Rule, SigningKey};
use bulkhead_proto::gateway::v1 as pb;

use crate::host::{Host, Ran, SESSION, approved_by, pending, start_of, wait_until};

#[test]
fn a_submitted_change_is_held_and_then_signed_by_its_printed_id() {
    let host = Host::new();
    let held = host.hold([]);
    let submitted = host
        .run("change submit --kind persona --group dev --by alice")
        .succeeds();
    assert!(submitted.stderr.contains("using the default persona"));
    assert!(held.approvals.all().is_empty());

    let listed = host.run("change pending").succeeds().stdout;
    let id = listed.lines().next().unwrap();
    assert!(submitted.stdout.contains(id));
    let approved = host
        .run(&format!("change approve {id} --by alice --json"))
        .json();
    assert_eq!(approved["state"], "approved");
    let persona = Rule::Persona(Rule::DEFAULT_PERSONA.into());
    assert_eq!(held.signed(&host).proposal().grants, [persona.into()]);
}

#[test]
fn a_substituted_document_is_neither_shown_nor_signed() {
    let host = Host::new();
    let (asked, other) = (host.request_for("good.test"), host.request_for("evil.test"));
    let held = host.hold([]);
    for id in [asked.id(), other.id()] {
        let change = Some(pb::Change {
            id: id.to_string(),
            ..pending(&other)
        });
        host.gateway
            .always("GetChange", pb::GetChangeResponse { change });
        for verb in ["show", "approve"] {
            let ran = host.run(&format!("change {verb} {}", asked.id()));
            assert_eq!(ran.fails(1, "another document").stdout, "");
        }
    }
    assert!(held.approvals.all().is_empty());
}

#[test]
fn a_change_for_another_deployment_is_neither_shown_nor_signed() {
    let host = Host::new();
    let proposal = host.request_for("good.test").proposal().clone();
    let foreign = Change::new(DeploymentId::generate(), proposal).unwrap();
    let held = host.hold([pending(&foreign)]);
    for verb in ["show", "approve"] {
        host.run(&format!("change {verb} {}", foreign.id()))
            .fails(1, "another deployment");
    }
    assert!(held.approvals.all().is_empty());
}

#[test]
fn every_view_is_read_from_the_documents_and_not_from_the_gateways_summary() {
    let host = Host::new();
    let old = host.request_for("old.test");
    let mut proposal = host.request_for("new.test").proposal().clone();
    proposal.removes = old.grants().map(|(id, _)| id).collect();
    let change = host.fixture.change(proposal);
    host.hold([pending(&change), approved_by(&old, &["alice"])]);
    host.list_grants_of(&[&old]);

    let show = format!("change show {}", change.id());
    for view in [&show, "change pending", "change history", "grant list"] {
        for flag in ["", "--json"] {
            let shown = host.run(&format!("{view} {flag}")).succeeds().stdout;
            assert!(
                shown.contains("old.test") && !shown.contains("forged"),
                "{shown}"
            );
        }
    }
    let shown = host.run(&show).stdout;
    assert!(shown.contains("- egress: GET, HEAD to old.test"), "{shown}");
    assert!(shown.contains("+ egress: GET, HEAD to new.test"), "{shown}");
    assert_eq!(
        host.run(&format!("{show} --document")).bytes,
        change.bytes()
    );

    let swapped = pb::Change {
        id: old.id().to_string(),
        ..pending(&host.request_for("harmless.test"))
    };
    host.hold([pending(&change), swapped]);
    host.run(&show).fails(1, "another document");
    host.run("change pending").fails(1, "another document");
}

#[test]
fn submit_takes_a_pending_twin_and_nothing_else_in_reply() {
    let host = Host::new();
    host.hold([]);
    let submit_against = |change: &Change, flags: &str| {
        let change = Some(pending(change));
        host.gateway
            .always("SubmitChange", pb::SubmitChangeResponse { change });
        host.run(&format!(
            "change submit --kind egress -g dev --value good.test --json {flags}"
        ))
    };
    let twin = host.request_for("good.test");
    assert_eq!(submit_against(&twin, "").json()["id"], twin.id().as_str());
    for narrower in ["--uses 1", "--expires 1h", &format!("--session {SESSION}")] {
        submit_against(&twin, narrower).fails(1, "a different change");
    }
    submit_against(&host.request_for("evil.test"), "").fails(1, "a different change");
}

#[test]
fn a_policy_file_that_is_in_force_changes_nothing() {
    let host = Host::new();
    let in_force = host.request_for("good.test");
    host.hold([approved_by(&in_force, &["alice"])]);
    host.list_grants_of(&[&in_force]);
    let policy = b"group = 'dev'\n[[egress]]\nhost = 'good.test'\n";
    let ran = host.pipe("change submit --file -", policy).succeeds();
    assert!(ran.stdout.contains("nothing to change"));
    assert!(!host.gateway.was_called("SubmitChange"));

    let emptied = host
        .pipe("change submit --file - --json", b"group = 'dev'")
        .json();
    assert_eq!(
        emptied["summary"][0],
        "- egress: GET, HEAD to good.test, any path"
    );
}

#[test]
fn the_gateway_pins_an_image_only_if_the_local_engine_cannot() {
    let host = Host::new();
    host.hold([]);
    let id = format!("sha256:{}", "ab".repeat(32));
    host.gateway
        .always("ResolveImage", pb::ResolveImageResponse { id: id.clone() });
    let submit = |image| {
        host.run(&format!(
            "change submit --kind image -g dev --value {image} --json"
        ))
    };

    let local = submit("bulkhead-test-busybox").succeeds();
    assert!(
        !local.stdout.contains(&id),
        "run scripts/test-images.sh first"
    );
    let remote = submit("bulkhead-test-absent").succeeds();
    assert!(remote.stdout.contains(&id) && remote.stderr.contains("the gateway's word"));
}

#[test]
fn a_grant_is_revoked_by_the_short_id_that_is_listed() {
    let host = Host::new();
    let change = host.request_for("good.test");
    host.hold([approved_by(&change, &["alice"])]);
    host.list_grants_of(&[&change]);
    let revoked = host.gateway.on("RevokeGrant", |_: pb::RevokeGrantRequest| {
        let grant = Some(pb::Grant::default());
        Ok(pb::RevokeGrantResponse { grant })
    });
    let short = format!("{}.0", start_of(change.id()));
    assert!(host.run("grant list").stdout.contains(&short));
    for id in [&short, start_of(change.id())] {
        host.run(&format!("grant revoke {id}")).succeeds();
    }
    let ids = Vec::from_iter(revoked.all().into_iter().map(|request| request.id));
    assert_eq!(ids, vec![format!("{}.0", change.id()); 2]);
}

#[test]
fn without_a_prompt_approve_needs_the_whole_id() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let held = host.hold([pending(&change)]);
    let approve = format!("change approve {}", start_of(change.id()));
    host.pipe(&approve, b"y\n").fails(1, "whole id");
    host.terminal(&format!("{approve} --yes"))
        .expect("whole id")
        .exits(1);
    assert!(held.approvals.all().is_empty());

    let mut pty = host.terminal(&approve);
    pty.expect("good.test")
        .expect("[y/N]")
        .press("y\n")
        .exits(0);
    assert_eq!(held.signed(&host).id(), change.id());
}

#[test]
fn a_yes_typed_before_the_question_is_no_answer() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let held = host.hold([pending(&change)]);
    let mut pty = host.terminal_after_typing(&format!("change approve {}", change.id()), "y\n");
    pty.expect("[y/N]").press("\n").exits(1);
    assert!(held.approvals.all().is_empty());
}

#[test]
fn a_prefix_must_match_exactly_one_id() {
    let host = Host::new();
    let changes: Vec<_> = (0..17).map(|_| host.request_for("good.test")).collect();
    let digit = |change: &Change| change.id().as_str()[..1].to_owned();
    let sharing =
        |one: &Change| Vec::from_iter(changes.iter().filter(|other| digit(other) == digit(one)));
    let alike = changes
        .iter()
        .map(sharing)
        .find(|alike| alike.len() > 1)
        .unwrap();
    host.hold([pending(alike[0]), pending(alike[1])]);

    host.run(&format!("change show {}", digit(alike[0])))
        .fails(1, "more than one change");
    let shown = host.run(&format!(
        "change show --json {}",
        start_of(alike[1].id()).to_uppercase()
    ));
    assert_eq!(shown.json()["id"], alike[1].id().as_str());

    host.hold([pending(alike[0])]);
    host.run(&format!("change reject {}", start_of(alike[1].id())))
        .fails(1, "no change starts");
}

#[test]
fn narrowing_signs_only_the_narrower_copy() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let held = host.hold([pending(&change)]);
    let approve = format!("change approve {} --once --for 1h --session", change.id());
    host.run(&approve).succeeds();

    let signed = held.signed(&host);
    let copy = signed.proposal();
    assert_eq!(copy.narrows.as_ref(), Some(change.id()));
    assert_eq!(copy.session, Some(SESSION.parse().unwrap()));
    assert_eq!(copy.grants[0].uses, Some(1));
    assert!(copy.grants[0].expires_at.is_some());

    let change = Some(pending(&change));
    host.gateway
        .always("SubmitChange", pb::SubmitChangeResponse { change });
    host.run(&approve).fails(1, "a different change");
    assert_eq!(held.approvals.all().len(), 1);
}

#[test]
fn an_approval_may_be_for_a_number_of_uses() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let held = host.hold([pending(&change)]);
    let approve = format!("change approve {} --uses 5", change.id());
    host.run(&approve).succeeds();
    assert_eq!(held.signed(&host).proposal().grants[0].uses, Some(5));
}

#[test]
fn a_decided_change_is_not_signed_and_a_short_quorum_is_reported() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let approve = format!("change approve {}", change.id());
    let held = host.hold([pending(&change)]);
    host.run(&format!("change reject {}", change.id()))
        .succeeds();
    host.run(&approve).fails(1, "is rejected");
    assert!(held.approvals.all().is_empty());

    host.hold([pending(&change)]);
    let change = Some(pb::Change {
        approved_by: vec!["alice".into()],
        quorum: 2,
        ..pending(&change)
    });
    host.gateway
        .always("ApproveChange", pb::ApproveChangeResponse { change });
    assert!(
        host.run(&approve)
            .succeeds()
            .stdout
            .contains("1 of 2 approvals")
    );
}

#[test]
fn a_key_that_is_not_the_operators_sends_no_signature() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let held = host.hold([pending(&change)]);
    fs::write(
        host.root.join("stranger"),
        SigningKey::generate().to_openssh(),
    )
    .unwrap();
    let ran = host.run(&format!("change approve {} --key stranger", change.id()));
    ran.fails(1, "does not list stranger as a key of alice");
    assert!(held.approvals.all().is_empty());
}

fn add_bob_with_his_own_key(host: &Host, passphrase: &str) {
    let mut keygen = host.program("ssh-keygen");
    keygen.args([
        "-q", "-t", "ed25519", "-a", "1", "-f", "bob", "-N", passphrase,
    ]);
    assert!(keygen.status().unwrap().success());
    host.run("operator add bob --key bob.pub").succeeds();
}

struct Agent(Child);

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_key_that_only_ssh_agent_holds_can_approve() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let held = host.hold([pending(&change)]);
    add_bob_with_his_own_key(&host, "");

    let socket = host.root.join("agent.sock");
    let mut agent = host.program("ssh-agent");
    let _agent = Agent(
        agent
            .arg("-Da")
            .arg(&socket)
            .stdout(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let approve = || {
        let mut command = host.command(&format!("change approve {} --by bob", change.id()));
        Ran::of(command.env("SSH_AUTH_SOCK", &socket).spawn().unwrap())
    };
    approve().fails(1, "ssh-add -l");

    let mut add = host.program("ssh-add");
    add.args(["-q", "bob"]).env("SSH_AUTH_SOCK", &socket);
    wait_until(
        || add.output().unwrap().status.success(),
        || "ssh-add".into(),
    );
    fs::remove_file(host.root.join("bob")).unwrap();
    approve().succeeds();
    assert_eq!(held.signed(&host).id(), change.id());
}

#[test]
fn a_key_with_a_passphrase_asks_for_it() {
    let host = Host::new();
    let change = host.request_for("good.test");
    let held = host.hold([pending(&change)]);
    add_bob_with_his_own_key(&host, "open sesame");

    let mut pty = host.terminal(&format!(
        "change approve {} -y --by bob --key bob",
        change.id()
    ));
    pty.expect("passphrase").press("open sesame\n").exits(0);
    assert_eq!(held.signed(&host).id(), change.id());
}

#[test]
fn padding_in_a_reason_cannot_start_a_line() {
    let host = Host::new();
    let mut proposal = host.request_for("good.test").proposal().clone();
    proposal.reason = format!("{}+ egress: forged", " ".repeat(97));
    let change = host.fixture.change(proposal);
    host.hold([pending(&change)]);

    let mut pty = host.terminal(&format!("change show {}", change.id()));
    pty.expect("good.test").exits(0);
    let screen = pty.screen();
    assert!(screen.lines().all(|line| line.len() <= 101), "{screen}");
    let forged = screen.lines().find(|line| line.contains("forged"));
    assert!(forged.unwrap().starts_with("  > "));
}
