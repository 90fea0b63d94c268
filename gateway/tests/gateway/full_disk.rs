//! Decisions that are made when the gateway cannot write.

use bulkhead_grants::Posture;
use bulkhead_proto::gateway::v1::ChangeState;
use bulkhead_testkit::eventually;

use crate::world::{World, egress, first_grant};

const FILL: &str = "CREATE TRIGGER no_room BEFORE INSERT ON revocations
    BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END";
const FREE: &str = "DROP TRIGGER no_room";
const UNRECORDED: &str = "holds at every enforcer, but is not recorded";

#[tokio::test]
async fn a_revocation_that_cannot_be_recorded_still_reaches_the_enforcers() {
    let world = World::start(Posture::Hardened).await;
    let (alice, grant) = (world.alice(), first_grant(&world.grant(egress("a")).await));
    world.sql(FILL).await;
    assert_refused!(alice.revoke(&grant).await, Unavailable, UNRECORDED);
    world.assert_enforced([]).await;
    assert_eq!(alice.records("grant.revoked").await.len(), 0);

    world.sql(FREE).await;
    alice.revoke(&grant).await.unwrap();
    assert_eq!(alice.records("grant.revoked").await.len(), 1);
}

#[tokio::test]
async fn a_rejection_that_cannot_be_recorded_still_voids_the_change() {
    let world = World::start(Posture::Hardened).await;
    let (alice, change) = (world.alice(), world.hold(egress("a")).await);
    world.sql(FILL).await;
    assert_refused!(alice.reject(change.id()).await, Unavailable, UNRECORDED);

    world.sql(FREE).await;
    let _ = world.approve(&change).await;
    assert_eq!(alice.state(&change).await, ChangeState::Approved);
    world.assert_enforced([]).await;
}

#[tokio::test]
async fn a_grant_that_is_enforced_shows_once_the_gateways_own_ledger_has_room() {
    let world = World::start(Posture::Hardened).await;
    let (alice, change) = (world.alice(), world.hold(egress("a")).await);
    let fill = "CREATE TRIGGER no_room BEFORE INSERT ON ledger_changes
        BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END";
    world.sql(fill).await;
    assert_refused!(world.approve(&change).await, Unavailable, "is recorded");
    assert_eq!(alice.grants(false).await, []);

    world.sql(FREE).await;
    let listed = eventually("it is listed", async || alice.grants(false).await.pop()).await;
    assert_eq!(listed.id, first_grant(&change));
}
