//! What it takes for a grant to count.

use std::num::NonZeroUsize;

use bulkhead_enforcer::GrantState::{Active, Restored, Revoked, Suspended};
use bulkhead_enforcer::LedgerError;
use bulkhead_grants::{
    Change, ChangeId, Deployment, DeploymentId, Namespace, SessionId, SigningKey, Trust,
};
use bulkhead_proto::enforcer::v1::{ApplyRequest, SignedChange};
use jiff::Timestamp;

use crate::support::{Rig, dev, egress, first};

#[tokio::test]
async fn unsigned_altered_and_foreign_changes_are_refused_and_the_rest_are_kept() {
    let rig = Rig::start().await;
    let signed = || rig.fixture.signed(&rig.change(egress()));
    let (mut unsigned, mut altered, mut strangers) = (signed(), signed(), signed());
    unsigned.signatures.clear();
    let text = String::from_utf8(altered.document).unwrap();
    altered.document = text.replace("a.test", "b.test").into_bytes();
    let signature = SigningKey::generate().sign(Namespace::Change, &strangers.document);
    strangers.signatures = vec![signature.unwrap()];
    let proposal = rig.fixture.proposal("dev", [egress()]);
    let foreign = Change::new(DeploymentId::generate(), proposal).unwrap();
    let bad = [unsigned, altered, strangers, rig.fixture.signed(&foreign)];

    let good = rig.change(egress());
    let all = [&bad[..], &[rig.fixture.signed(&good)]].concat();
    let refused = rig.send(all, vec![]).await.unwrap();
    for SignedChange { document, .. } in &bad {
        assert!(refused.contains_key(ChangeId::of(document).as_str()));
    }
    let grants = rig.ledger.grants().await.unwrap();
    let held: Vec<_> = grants.all().map(|held| held.id().clone()).collect();
    assert_eq!(held, [first(&good)]);
}

#[tokio::test]
async fn a_grant_reaches_only_its_group_and_session() {
    let rig = Rig::start().await;
    let (own, other) = (SessionId::generate(), SessionId::generate());
    let mut proposal = rig.fixture.proposal("dev", [egress()]);
    proposal.session = Some(own.clone());
    rig.approve(&[&rig.fixture.change(proposal)]).await;

    let grants = rig.ledger.grants().await.unwrap();
    assert_eq!(grants.active(&dev(), Some(&own)).count(), 1);
    assert_eq!(grants.active(&dev(), Some(&other)).count(), 0);
    assert_eq!(grants.active(&dev(), None).count(), 0);
    let ops = "ops".parse().unwrap();
    assert_eq!(grants.active(&ops, Some(&own)).count(), 0);
}

#[tokio::test]
async fn nothing_is_honoured_after_a_restart_until_the_gateway_has_sent_everything() {
    let rig = Rig::start().await;
    let change = rig.grant(egress()).await;
    let rig = rig.restart().await;
    rig.ledger.apply(ApplyRequest::default()).await.unwrap();

    let spent = rig.spend(&first(&change)).await;
    assert!(matches!(spent, Err(LedgerError::NotCaughtUp)));
    let grants = rig.ledger.grants().await;
    assert!(matches!(grants, Err(LedgerError::NotCaughtUp)));

    let (waited, ()) = tokio::join!(rig.state(&change), rig.revoke(change.id()));
    assert_eq!(waited, Some(Revoked));
}

#[tokio::test]
async fn removing_a_key_suspends_its_grants_and_ends_their_work_until_it_returns() {
    let rig = Rig::start().await;
    let change = rig.grant(egress()).await;
    let approvers = rig.edit(Trust::APPROVERS_FILE, "");
    rig.until_ended(&change).await;
    assert_eq!(rig.state(&change).await, Some(Suspended));

    let rig = rig.restart().await;
    rig.approve(&[]).await;
    assert_eq!(rig.state(&change).await, Some(Suspended));
    rig.set_approvers(&approvers).await;
    assert_eq!(rig.state(&change).await, Some(Active));
}

#[tokio::test]
async fn raising_the_quorum_suspends_a_grant_until_another_person_signs() {
    let rig = Rig::start().await;
    let (change, bob) = (rig.grant(egress()).await, SigningKey::generate());
    let deployment = Deployment {
        quorum: NonZeroUsize::new(2).unwrap(),
        ..rig.fixture.deployment.clone()
    };
    rig.edit(Trust::DEPLOYMENT_FILE, &deployment.to_toml());
    let (alices, bobs) = (rig.fixture.key.public_key(), bob.public_key());
    rig.set_approvers(&format!("alice {alices}\nbob {bobs}"))
        .await;
    assert_eq!(rig.state(&change).await, Some(Suspended));

    let mut signed = rig.fixture.signed(&change);
    let second = bob.sign(Namespace::Change, change.bytes()).unwrap();
    signed.signatures.push(second);
    rig.send(vec![signed], vec![]).await.unwrap();
    let rig = rig.restart().await;
    rig.approve(&[]).await;
    assert_eq!(rig.state(&change).await, Some(Active));
}

#[tokio::test]
async fn a_grant_that_another_approver_has_signed_since_outlasts_the_first_key() {
    let rig = Rig::start().await;
    let (change, bob) = (rig.grant(egress()).await, SigningKey::generate());
    let (alices, bobs) = (rig.fixture.key.public_key(), bob.public_key());
    rig.set_approvers(&format!("alice {alices}\nbob {bobs}"))
        .await;
    let mut signed = rig.fixture.signed(&change);
    let second = bob.sign(Namespace::Change, change.bytes()).unwrap();
    signed.signatures.push(second);
    rig.send(vec![signed], vec![]).await.unwrap();

    rig.set_approvers(&format!("bob {bobs}")).await;
    assert_eq!(rig.state(&change).await, Some(Active));
}

#[tokio::test]
async fn unreadable_approvers_suspend_everything_and_revocations_still_land() {
    let rig = Rig::start().await;
    let (kept, revoked) = (rig.grant(egress()).await, rig.grant(egress()).await);
    let approvers = rig.set_approvers("not a key").await;
    assert_eq!(rig.state(&kept).await, Some(Suspended));
    rig.revoke(revoked.id()).await;

    rig.set_approvers(&approvers).await;
    assert_eq!(rig.state(&kept).await, Some(Active));
    assert_eq!(rig.state(&revoked).await, Some(Revoked));
}

#[tokio::test]
async fn a_removal_that_cannot_be_judged_fails_the_call_and_the_catch_up() {
    let rig = Rig::start().await;
    let old = rig.grant(egress()).await;
    let mut removal = rig.fixture.proposal("dev", [egress()]);
    removal.removes.push(first(&old));
    let removal = rig.fixture.change(removal);

    let rig = rig.restart().await;
    let approvers = rig.set_approvers("half-saved").await;
    let sent = rig.send(vec![rig.fixture.signed(&removal)], vec![]).await;
    assert!(sent.unwrap_err().to_string().contains("approvers"));
    rig.set_approvers(&approvers).await;
    assert!(!rig.ledger.is_caught_up());

    rig.approve(&[&removal]).await;
    assert_eq!(rig.state(&old).await, Some(Revoked));
}

#[tokio::test]
async fn after_a_restore_only_fresh_approvals_count() {
    let rig = Rig::start().await;
    let (held, replayed) = (rig.grant(egress()).await, rig.change(egress()));
    let deployment = Deployment {
        restored_at: Some(Timestamp::now()),
        ..rig.fixture.deployment.clone()
    };
    rig.edit(Trust::DEPLOYMENT_FILE, &deployment.to_toml());
    let fresh = rig.change(egress());
    rig.approve(&[&held, &replayed, &fresh]).await;
    assert_eq!(rig.state(&held).await, Some(Restored));
    assert_eq!(rig.state(&replayed).await, Some(Restored));
    assert_eq!(rig.state(&fresh).await, Some(Active));
}
