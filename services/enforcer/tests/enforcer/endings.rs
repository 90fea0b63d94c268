//! A grant that has ended stays ended, and its end allows nothing more.

use std::time::Duration;

use bulkhead_enforcer::Event;
use bulkhead_enforcer::GrantState::{Active, Expired, Revoked, Superseded, UsedUp};
use bulkhead_grants::{Grant, Kind, Limits, Rule, Workspace};
use futures::future::join_all;
use jiff::Timestamp;

use crate::support::{Rig, dev, egress, first};

fn counted(uses: u64) -> Grant {
    Grant {
        uses: Some(uses),
        ..egress()
    }
}

#[tokio::test]
async fn replaying_a_revoked_change_restores_nothing_even_after_a_restart() {
    let rig = Rig::start().await;
    let change = rig.grant(egress()).await;
    tokio::join!(rig.until_ended(&change), rig.revoke(first(&change)));
    rig.approve(&[&change]).await;
    assert_eq!(rig.state(&change).await, Some(Revoked));

    let rig = rig.restart().await;
    rig.approve(&[&change]).await;
    assert_eq!(rig.state(&change).await, Some(Revoked));
}

#[tokio::test]
async fn a_revocation_holds_against_a_change_that_arrives_later() {
    let rig = Rig::start().await;
    let (by_change, by_grant) = (rig.change(egress()), rig.change(egress()));
    rig.revoke(by_change.id()).await;
    rig.revoke(first(&by_grant)).await;
    let rig = rig.restart().await;
    rig.approve(&[&by_change, &by_grant]).await;
    assert_eq!(rig.state(&by_change).await, Some(Revoked));
    assert_eq!(rig.state(&by_grant).await, Some(Revoked));
    assert!(rig.send(vec![], vec!["junk".into()]).await.is_err());
}

#[tokio::test]
async fn a_revocation_holds_when_the_disk_fails() {
    let rig = Rig::start().await;
    let change = rig.grant(egress()).await;
    rig.database.durable().close().await;
    let revocations = vec![change.id().to_string()];
    assert!(rig.send(vec![], revocations).await.is_err());
    assert_eq!(rig.state(&change).await, Some(Revoked));
}

#[tokio::test]
async fn a_removal_outlives_its_own_change_and_stays_in_its_group() {
    let rig = Rig::start().await;
    let old = rig.grant(egress()).await;
    for (group, expected) in [("ops", Active), ("dev", Revoked)] {
        let mut removal = rig.fixture.proposal(group, [egress()]);
        removal.removes.push(first(&old));
        let removal = rig.fixture.change(removal);
        rig.approve(&[&removal]).await;
        rig.revoke(removal.id()).await;
        assert_eq!(rig.state(&old).await, Some(expected));
    }
}

#[tokio::test]
async fn a_setting_never_falls_back_to_an_older_revision() {
    let rig = Rig::start().await;
    let older = rig.change(Rule::Workspace(Workspace::Disk));
    let newer = rig.grant(Rule::Workspace(Workspace::Scratch)).await;
    rig.approve(&[&older]).await;
    assert_eq!(rig.state(&newer).await, Some(Active));

    rig.revoke(newer.id()).await;
    let rig = rig.restart().await;
    rig.approve(&[&older]).await;
    assert_eq!(rig.state(&older).await, Some(Superseded));
    let grants = rig.ledger.grants().await.unwrap();
    assert!(grants.setting(&dev(), None, Kind::Workspace).is_none());
}

#[tokio::test]
async fn removing_limits_raises_none_of_them() {
    let rig = Rig::start().await;
    let limits = async || rig.ledger.grants().await.unwrap().limits(&dev());
    let lowered = Limits {
        processes: 32,
        ..Limits::DEFAULT
    };
    let mixed = Limits {
        memory_bytes: 8 << 30,
        ..lowered
    };
    let change = rig.grant(Rule::Limits(mixed)).await;
    assert_eq!(limits().await, mixed);
    rig.revoke(change.id()).await;
    assert_eq!(limits().await, lowered);
}

#[tokio::test]
async fn an_expiry_ends_running_work_unprompted() {
    let rig = Rig::start().await;
    let brief = Grant {
        expires_at: Some(Timestamp::now() + Duration::from_millis(500)),
        ..egress()
    };
    let change = rig.grant(brief).await;
    rig.until_ended(&change).await;
    assert_eq!(rig.state(&change).await, Some(Expired));
    assert_eq!(rig.spend(&first(&change)).await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_use_is_taken_once_however_many_race_for_it() {
    let rig = Rig::start().await;
    let change = rig.grant(counted(5)).await;
    let spend = |_| {
        let (ledger, outbox, id) = (rig.ledger.clone(), rig.outbox.clone(), first(&change));
        tokio::spawn(async move {
            ledger
                .spend(&id, &outbox, Event::new("grant.used"))
                .await
                .unwrap()
        })
    };
    let taken = join_all((0..40).map(spend)).await;
    let mut taken: Vec<_> = taken.into_iter().filter_map(Result::unwrap).collect();
    taken.sort();
    assert_eq!(taken, [1, 2, 3, 4, 5]);
    assert_eq!(rig.state(&change).await, Some(UsedUp));
}

#[tokio::test]
async fn uses_survive_a_restart_and_a_replay_and_never_fall() {
    let rig = Rig::start().await;
    let change = rig.grant(counted(2)).await;
    let id = first(&change);
    assert_eq!(rig.spend(&id).await.unwrap(), Some(1));

    let rig = rig.restart().await;
    rig.approve(&[&change]).await;
    rig.ledger.note_uses(&id, 0).await.unwrap();
    assert_eq!(rig.spend(&id).await.unwrap(), Some(2));
    assert_eq!(rig.spend(&id).await.unwrap(), None);
}

#[tokio::test]
async fn a_use_is_stored_with_its_event_or_not_at_all() {
    let rig = Rig::start().await;
    let id = first(&rig.grant(counted(2)).await);
    let edit = async |sql| {
        sqlx::query(sql)
            .execute(rig.database.durable())
            .await
            .unwrap()
    };
    edit("CREATE TRIGGER a BEFORE INSERT ON outbox BEGIN SELECT raise(FAIL, 'full'); END").await;
    rig.spend(&id).await.unwrap_err();
    edit("DROP TRIGGER a").await;

    let rig = rig.restart().await;
    rig.approve(&[]).await;
    assert_eq!(rig.spend(&id).await.unwrap(), Some(1));
    let (events, _) = rig.outbox.after(0).await.unwrap();
    assert_eq!((events.len(), &*events[0].details["uses"]), (1, "1"));
}
