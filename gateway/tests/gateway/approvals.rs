//! From a proposal to what the enforcers honour.

use std::fs;

use bulkhead_grants::operators::Role;
use bulkhead_grants::{
    Change, ChangeId, Deployment, DeploymentId, Grant, Namespace, Posture, Proposal, Rule,
    SessionId, SigningKey,
};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::submit_change_request::{Draft, Source};
use bulkhead_proto::gateway::v1::{
    ChangeState, ListChangesRequest, NarrowChangeRequest, WatchChangesRequest,
};
use bulkhead_testkit::eventually;
use jiff::{SignedDuration, Timestamp};

use crate::world::{GROUP, World, egress, first_grant};

fn persona(text: &str) -> Rule {
    Rule::Persona(text.into())
}

fn set_quorum(world: &World, quorum: usize) {
    let quorum = quorum.try_into().unwrap();
    let deployment = Deployment {
        quorum,
        ..world.fixture.deployment.clone()
    };
    world.write_trust("deployment.toml", &deployment.to_toml());
}

#[tokio::test]
async fn a_change_is_held_until_approved_and_ends_when_revoked() {
    let world = World::start(Posture::Hardened).await;
    let alice = world.alice();
    let change = world.hold(egress("docs")).await;
    let watch = alice
        .changes()
        .watch_changes(WatchChangesRequest::default())
        .await;
    let mut watch = watch.unwrap().into_inner();
    let mut next = async || {
        watch
            .message()
            .await
            .unwrap()
            .unwrap()
            .change
            .unwrap()
            .state()
    };
    assert_eq!(next().await, ChangeState::Pending);
    world.assert_enforced([]).await;

    let approved = world.approve(&change).await.unwrap();
    assert_eq!(
        (approved.state(), &*approved.decided_by),
        (ChangeState::Approved, "alice")
    );
    assert_eq!(next().await, ChangeState::Approved);
    world.assert_enforced([first_grant(&change)]).await;
    assert_refused!(
        alice.reject(change.id()).await,
        FailedPrecondition,
        "grant revoke"
    );

    alice.revoke(&first_grant(&change)).await.unwrap();
    alice.revoke(&first_grant(&change)).await.unwrap();
    world.approve(&change).await.unwrap();
    world.assert_enforced([]).await;
    let kinds: Vec<_> = alice
        .records("")
        .await
        .into_iter()
        .map(|record| record.kind)
        .collect();
    assert_eq!(
        kinds,
        [
            "change.submitted",
            "change.signed",
            "change.approved",
            "grant.revoked"
        ]
    );
}

#[tokio::test]
async fn only_the_callers_own_signature_over_that_change_approves_it() {
    let world = World::start(Posture::Hardened).await;
    let (alice, bobs_key) = (world.alice(), world.add_approver("bob"));
    let change = world.hold(egress("docs")).await;
    let id = change.id().as_str();

    assert_refused!(
        alice.approve_with(id, "").await,
        FailedPrecondition,
        "ssh-keygen -Y sign"
    );
    assert_refused!(
        alice.approve(&change, &bobs_key).await,
        PermissionDenied,
        "bob's"
    );
    assert_refused!(
        alice.approve(&change, &SigningKey::generate()).await,
        PermissionDenied,
        "approver"
    );
    let other = world.fixture.key.sign(Namespace::Change, b"other").unwrap();
    assert_refused!(
        alice.approve_with(id, &other).await,
        PermissionDenied,
        "exact bytes"
    );

    let unknown = ChangeId::of(b"unknown");
    assert_refused!(
        alice.approve_with(unknown.as_str(), &other).await,
        NotFound,
        "no change"
    );
    assert_refused!(alice.reject(&unknown).await, NotFound, "no change");
    assert_refused!(
        alice.revoke(&first_grant(&change)).await,
        NotFound,
        "no grant"
    );
    world.assert_enforced([]).await;
}

#[tokio::test]
async fn in_the_demo_a_token_alone_approves_and_a_policy_applies_once() {
    let world = World::start(Posture::Demo).await;
    let bob = world.client(&world.issue("bob", Role::Operator));
    let draft = Draft {
        group: GROUP.into(),
        kind: "egress".into(),
        value: "a.example.test".into(),
        ..Draft::default()
    };
    let first = bob
        .submit_from(Source::Draft(draft))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        bob.approve_with(&first.id, "").await.unwrap().approved_by,
        ["bob"]
    );

    let policy = || {
        Source::Policy(format!(
            "group = '{GROUP}'\n[[egress]]\nhost = 'b.example.test'"
        ))
    };
    let second = bob.submit_from(policy()).await.unwrap().unwrap();
    let approved = bob.approve_with(&second.id, "").await.unwrap();
    assert_eq!(
        (approved.summary.len(), approved.summary),
        (2, second.summary)
    );
    world.assert_enforced([format!("{}.0", second.id)]).await;
    assert_eq!(bob.submit_from(policy()).await.unwrap(), None);
}

#[tokio::test]
async fn a_document_must_be_recent_for_this_deployment_and_the_callers_own() {
    let world = World::start(Posture::Hardened).await;
    let (alice, change) = (world.alice(), world.change(egress("docs")));
    let proposal = || change.proposal().clone();

    let bob = world.client(&world.issue("bob", Role::Operator));
    assert_refused!(bob.submit(&change).await, PermissionDenied, "requester");
    let foreign = Change::new(DeploymentId::generate(), proposal()).unwrap();
    assert_refused!(
        alice.submit(&foreign).await,
        InvalidArgument,
        "another deployment"
    );
    let confined = world.fixture.change(Proposal {
        session: Some(SessionId::generate()),
        ..proposal()
    });
    assert_refused!(alice.submit(&confined).await, InvalidArgument, "no session");
    for (hours, words) in [(-2, "an hour ago"), (2, "future")] {
        let mut json: serde_json::Value = serde_json::from_slice(change.bytes()).unwrap();
        json["created_at"] = (Timestamp::now() + SignedDuration::from_hours(hours))
            .to_string()
            .into();
        let redated = Change::parse(json.to_string().into()).unwrap();
        assert_refused!(alice.submit(&redated).await, InvalidArgument, words);
    }
    assert_eq!(alice.pending("").await, []);
}

#[tokio::test]
async fn a_quorum_counts_distinct_people() {
    let world = World::start(Posture::Hardened).await;
    set_quorum(&world, 2);
    let (second_key, bobs_key) = (world.add_approver("alice"), world.add_approver("bob"));
    let change = world.hold(egress("docs")).await;

    world.approve(&change).await.unwrap();
    let twice = world.alice().approve(&change, &second_key).await.unwrap();
    assert_eq!((twice.state(), twice.quorum), (ChangeState::Pending, 2));
    world.assert_enforced([]).await;

    let bob = world.client(&world.issue("bob", Role::Operator));
    assert_eq!(
        bob.approve(&change, &bobs_key).await.unwrap().approved_by,
        ["alice", "bob"]
    );
    world.assert_enforced([first_grant(&change)]).await;
}

#[tokio::test]
async fn the_demo_key_counts_once_towards_a_quorum() {
    let world = World::start(Posture::Demo).await;
    set_quorum(&world, 2);
    let id = world.hold(egress("docs")).await.id().to_string();
    world.alice().approve_with(&id, "").await.unwrap();
    let bob = world.client(&world.issue("bob", Role::Operator));
    assert_refused!(
        bob.approve_with(&id, "").await,
        FailedPrecondition,
        "counts once"
    );
}

#[tokio::test]
async fn a_rejected_change_can_never_be_replayed_to_an_enforcer() {
    let world = World::start(Posture::Hardened).await;
    let change = world.hold(egress("docs")).await;
    world.alice().reject(change.id()).await.unwrap();

    assert_eq!(
        world.alice().submit(&change).await.unwrap().state(),
        ChangeState::Rejected
    );
    assert_refused!(
        world.approve(&change).await,
        FailedPrecondition,
        "already rejected"
    );
    world
        .fixture
        .apply(Service::EgressProxy, &[&change], &[])
        .await;
    world.assert_enforced([]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_decisions_end_in_one_state_that_is_the_one_enforced() {
    let world = World::start(Posture::Hardened).await;
    let (alice, mut expected) = (world.alice(), Vec::new());
    for round in 0..20 {
        let change = world.hold(egress(format!("h{round}"))).await;
        let rejecter = world.alice();
        let (approved, rejected) =
            tokio::join!(world.approve(&change), rejecter.reject(change.id()));
        assert_ne!(approved.is_ok(), rejected.is_ok());
        assert_eq!(
            alice.state(&change).await == ChangeState::Approved,
            approved.is_ok()
        );
        expected.extend(approved.map(|_| first_grant(&change)));
    }
    world.assert_enforced(expected).await;
}

#[tokio::test]
async fn only_a_true_narrowing_is_held_and_approving_it_supersedes_the_original() {
    let world = World::start(Posture::Hardened).await;
    let bob = world.client(&world.issue("bob", Role::Operator));
    let original = world
        .hold(Grant {
            uses: Some(5),
            ..egress("docs").into()
        })
        .await;

    let narrows = Some(original.id().clone());
    for (rule, uses) in [
        (egress("docs"), None),
        (egress("docs"), Some(6)),
        (egress("evil"), Some(1)),
    ] {
        let grants = vec![Grant {
            uses,
            ..rule.into()
        }];
        let wider = Proposal {
            grants,
            narrows: narrows.clone(),
            ..original.proposal().clone()
        };
        assert_refused!(
            bob.submit(&world.fixture.change(wider)).await,
            InvalidArgument,
            "narrower copy"
        );
    }
    let request = NarrowChangeRequest {
        id: original.id().to_string(),
        uses: 1,
        ..Default::default()
    };
    let copy = bob
        .changes()
        .narrow_change(request)
        .await
        .unwrap()
        .into_inner()
        .change
        .unwrap();
    let copy = Change::parse(copy.document).unwrap();
    world.approve(&copy).await.unwrap();

    assert_refused!(
        world.approve(&original).await,
        FailedPrecondition,
        "superseded"
    );
    assert_eq!(bob.grants(false).await[0].uses_left, Some(1));
    world.assert_enforced([first_grant(&copy)]).await;
}

#[tokio::test]
async fn an_older_revision_of_a_setting_is_superseded() {
    let world = World::start(Posture::Hardened).await;
    let late_to_arrive = world.change(persona("oldest"));
    let waiting = world.hold(persona("older")).await;
    let newest = world.grant(persona("newest")).await;
    assert_eq!(world.alice().state(&waiting).await, ChangeState::Superseded);

    world.alice().submit(&late_to_arrive).await.unwrap();
    assert_refused!(
        world.approve(&late_to_arrive).await,
        FailedPrecondition,
        "newer revision"
    );
    assert_eq!(
        world.alice().state(&late_to_arrive).await,
        ChangeState::Superseded
    );
    world.assert_enforced([first_grant(&newest)]).await;
}

#[tokio::test]
async fn a_stale_change_expires_and_the_rest_survive_a_restart_in_pages() {
    let mut world = World::start(Posture::Hardened).await;
    let mut changes = Vec::new();
    for name in ["stale", "a", "b", "c"] {
        changes.push(world.hold(egress(name)).await);
    }
    world
        .sql("UPDATE changes SET expires = 1 WHERE position = 1")
        .await;
    assert_refused!(
        world.approve(&changes[0]).await,
        FailedPrecondition,
        "expired"
    );
    world.restart(Service::Gateway).await;

    let mut request = ListChangesRequest {
        state: ChangeState::Pending.into(),
        page_size: 2,
        ..Default::default()
    };
    let mut listed = Vec::new();
    for is_last in [false, true] {
        let page = world
            .alice()
            .changes()
            .list_changes(request.clone())
            .await
            .unwrap()
            .into_inner();
        assert_eq!(page.next_page_token.is_empty(), is_last);
        listed.extend(page.changes.into_iter().map(|change| change.id));
        request.page_token = page.next_page_token;
    }
    assert_eq!(
        listed,
        [3, 2, 1].map(|index| changes[index].id().to_string())
    );
}

#[tokio::test]
async fn a_decision_made_while_an_enforcer_is_down_reaches_it_before_it_serves() {
    let mut world = World::start(Posture::Hardened).await;
    let (revoked, approved) = (
        world.grant(egress("a")).await,
        world.hold(egress("b")).await,
    );
    world.down(Service::EgressProxy).await;

    let words = "recorded, but the egress-proxy is down";
    assert_refused!(
        world.alice().revoke(&first_grant(&revoked)).await,
        Unavailable,
        words
    );
    assert_refused!(world.approve(&approved).await, Unavailable, words);
    assert_eq!(
        world.enforced(Service::Keyvault).await,
        [first_grant(&approved)].into()
    );
    world.up(Service::EgressProxy).await;
    world.assert_enforced([first_grant(&approved)]).await;
    world.approve(&approved).await.unwrap();
}

#[tokio::test]
async fn a_change_that_an_enforcer_had_to_refuse_is_sent_again_when_the_approvers_change() {
    let mut world = World::start(Posture::Hardened).await;
    let change = world.hold(egress("docs")).await;
    world.down(Service::Isolator).await;
    world.approve(&change).await.unwrap_err();
    set_quorum(&world, 2);
    world.restart(Service::Gateway).await;
    world.assert_enforced([]).await;

    set_quorum(&world, 1);
    let has_it = async || world.enforced(Service::Isolator).await.pop_first();
    assert_eq!(
        eventually("the isolator has it", has_it).await,
        first_grant(&change)
    );
}

#[tokio::test]
async fn what_a_change_ended_stays_ended_where_that_change_no_longer_verifies() {
    let mut world = World::start(Posture::Hardened).await;
    let (removed, kept) = (
        world.grant(egress("a")).await,
        world.grant(egress("b")).await,
    );
    world.grant(persona("replaced")).await;
    let only_alice = fs::read_to_string(world.fixture.layout.trust().join("approvers")).unwrap();
    let (key, bob) = (
        world.add_approver("bob"),
        world.client(&world.issue("bob", Role::Operator)),
    );

    let mut proposal = world.fixture.proposal(GROUP, [persona("newer")]);
    proposal.removes = vec![first_grant(&removed).parse().unwrap()];
    let change = world.fixture.change(proposal);
    world.alice().submit(&change).await.unwrap();
    world.down(Service::Isolator).await;
    bob.approve(&change, &key).await.unwrap_err();

    world.write_trust("approvers", &only_alice);
    world.restart(Service::Gateway).await;
    world.assert_enforced([first_grant(&kept)]).await;
}

#[tokio::test]
async fn seeds_are_verified_and_imported_once() {
    let mut world = World::new(Posture::Demo);
    let (signed, forged) = (world.change(egress("a")), world.change(egress("b")));
    let sign =
        |key: &SigningKey, change: &Change| key.sign(Namespace::Change, change.bytes()).unwrap();
    let (secret, secret_signature) =
        world
            .fixture
            .secret("demo", &["https://a.example.test"], "key");
    let seed = world.fixture.layout.trust().join("seed");
    fs::create_dir(&seed).unwrap();
    for (name, document, signature) in [
        (
            "a.change",
            signed.bytes(),
            sign(&world.fixture.key, &signed),
        ),
        (
            "b.change",
            forged.bytes(),
            sign(&SigningKey::generate(), &forged),
        ),
        ("c.secret", &secret, secret_signature),
    ] {
        fs::write(seed.join(name), document).unwrap();
        fs::write(seed.join(format!("{name}.sig")), signature).unwrap();
    }
    world.start_all().await;
    world.assert_enforced([first_grant(&signed)]).await;
    assert_eq!(world.books.open().secrets_set, 1);

    world.alice().revoke(&first_grant(&signed)).await.unwrap();
    world.restart(Service::Gateway).await;
    world.assert_enforced([]).await;
    assert_eq!(world.books.open().secrets_set, 1);
    assert_eq!(world.alice().records("change.approved").await.len(), 1);
}
