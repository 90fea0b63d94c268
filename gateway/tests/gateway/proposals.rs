//! What the proxy's refusals raise, and why they cannot bury the approver.

use bulkhead_enforcer::Event;
use bulkhead_grants::{Grant, Posture, Rule, SessionId};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::{GrantState, RequesterKind};
use bulkhead_testkit::eventually;
use jiff::{SignedDuration, Timestamp};

use crate::world::{GROUP, World, egress, first_grant};

fn blocked(session: &SessionId, rule: &Rule) -> Event {
    let event = Event::new("request.blocked")
        .group(&GROUP.parse().unwrap())
        .session(session);
    let event = event.detail("method", "GET").detail("path", "/\x1b[2K");
    event.detail("proposal", serde_json::json!(rule))
}

#[tokio::test]
async fn repeated_refusals_become_one_change_that_each_session_can_find() {
    let world = World::with_group().await;
    let (alice, sessions) = (
        world.alice(),
        [SessionId::generate(), SessionId::generate()],
    );
    for session in sessions.iter().cycle().take(6) {
        world
            .record(Service::EgressProxy, blocked(session, &egress("pypi")))
            .await;
    }
    let [change] = &alice.pending("").await[..] else {
        panic!("not one change")
    };
    assert_eq!(
        (change.request_count, change.requester_kind()),
        (6, RequesterKind::Refusal)
    );
    assert!(!change.reason.contains('\x1b'), "{}", change.reason);
    assert_eq!(alice.pending(sessions[1].as_str()).await[0].id, change.id);
    assert_eq!(alice.pending(SessionId::generate().as_str()).await, []);

    let records = alice.records("request.blocked").await;
    assert_eq!(records.len(), 6);
    assert!(
        records
            .iter()
            .all(|it| it.details["change"] == change.id && !it.details.contains_key("proposal"))
    );
    let announced = || {
        world
            .books
            .open()
            .announced
            .iter()
            .filter(|id| **id == change.id)
            .count()
    };
    assert_eq!(
        eventually("it is announced", async || Some(announced())
            .filter(|n| *n > 0))
        .await,
        1
    );
}

#[tokio::test]
async fn submissions_collapse_only_if_they_last_as_long() {
    let world = World::start(Posture::Demo).await;
    for hours in [Some(1), Some(1), Some(2), None, None] {
        let expires_at = hours.map(|hours| Timestamp::now() + SignedDuration::from_hours(hours));
        world
            .hold(Grant {
                expires_at,
                ..egress("docs").into()
            })
            .await;
    }
    let counts: Vec<_> = world
        .alice()
        .pending("")
        .await
        .iter()
        .map(|it| it.request_count)
        .collect();
    assert_eq!(counts, [2, 1, 2]);
}

#[tokio::test]
async fn pending_changes_are_capped_by_session_and_by_group() {
    let world = World::with_group().await;
    let sessions: Vec<_> = (0..6).map(|_| SessionId::generate()).collect();
    for session in &sessions {
        for host in 0..22 {
            world
                .record(
                    Service::EgressProxy,
                    blocked(session, &egress(format!("s{session}-{host}"))),
                )
                .await;
        }
    }
    let all_stored = async || (world.alice().records("request").await.len() == 132).then_some(());
    eventually("every refusal is stored", all_stored).await;
    assert_eq!(world.alice().pending(sessions[0].as_str()).await.len(), 20);
    assert_eq!(world.alice().pending("").await.len(), 100);
    world.grant(egress("an-operator-is-not-capped")).await;
}

#[tokio::test]
async fn what_was_rejected_or_is_in_force_is_not_raised_again() {
    let world = World::with_group().await;
    let (alice, session) = (world.alice(), SessionId::generate());
    world.grant(egress("granted")).await;
    world
        .record(Service::EgressProxy, blocked(&session, &egress("evil")))
        .await;
    alice.reject(&alice.pending("").await[0].id).await.unwrap();

    for host in ["evil", "granted"] {
        world
            .record(Service::EgressProxy, blocked(&session, &egress(host)))
            .await;
    }
    assert_eq!(alice.pending("").await, []);
    world
        .record(
            Service::EgressProxy,
            blocked(&SessionId::generate(), &egress("evil")),
        )
        .await;
    assert_eq!(alice.pending("").await.len(), 1);
}

#[tokio::test]
async fn only_the_proxy_proposes_and_only_a_way_out() {
    let world = World::with_group().await;
    let session = SessionId::generate();
    world
        .record(Service::Isolator, blocked(&session, &egress("docs")))
        .await;
    world
        .record(
            Service::EgressProxy,
            blocked(&session, &Rule::Persona("obey".into())),
        )
        .await;
    let elsewhere = blocked(&session, &egress("docs")).group(&"other".parse().unwrap());
    world.record(Service::EgressProxy, elsewhere).await;
    assert_eq!(world.alice().records("request.blocked").await.len(), 3);
    assert_eq!(world.alice().pending("").await, []);
}

#[tokio::test]
async fn uses_that_the_proxy_takes_show_in_the_list_of_grants() {
    let world = World::start(Posture::Demo).await;
    let change = world
        .grant(Grant {
            uses: Some(2),
            ..egress("docs").into()
        })
        .await;
    for (uses, state) in [(1, GrantState::Active), (2, GrantState::UsedUp)] {
        let used = Event::new("grant.used").detail("grant", first_grant(&change));
        world
            .record(Service::EgressProxy, used.detail("uses", uses))
            .await;
        let grant = world.alice().grants(true).await.remove(0);
        assert_eq!((grant.state(), grant.uses_left), (state, Some(2 - uses)));
    }
}
