//! The journal: nothing is sent before it is recorded, and each entry counts once.

use bulkhead_grants::Api;
use bulkhead_mesh::Service;
use bulkhead_proto::egress::v1::{CloseSessionRequest, OpenSessionRequest};
use bulkhead_proto::enforcer::v1::DrainOutboxRequest;
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_testkit::eventually;
use serde_json::json;

use crate::models::{MESSAGES, message};
use crate::sandbox::Reply;
use crate::world::{GROUP, PROXY, World};

async fn granted() -> World {
    let world = World::new().await;
    world.grant(world.site(|_| {})).await;
    world.grant(world.model(Api::Anthropic, |_| {})).await;
    world
}

async fn call(world: &World) -> Reply {
    world.sandbox.post(MESSAGES, message(json!({}))).await
}

/// Kills the proxy after one call, of which the database has nothing. Returns the entries, which
/// are its reservation and then its settlement.
async fn kill_before_a_fold(world: &mut World) -> [Vec<u8>; 2] {
    world.hold_journal().await;
    assert_eq!(call(world).await.status, 200);
    let both = async || entries(world).try_into().ok();
    let entries = eventually("the call is settled", both).await;
    world.kill().await;
    world.release_journal().await;
    entries
}

fn entries(world: &World) -> Vec<Vec<u8>> {
    let mut entries = Vec::new();
    for mut file in world.read_journal() {
        while let Some(length) = file.first_chunk() {
            let rest = file.split_off(8 + u32::from_le_bytes(*length) as usize);
            entries.push(std::mem::replace(&mut file, rest));
        }
    }
    // By the first field, which is the entry's number.
    entries.sort_by_key(|entry| entry[9]);
    entries
}

/// How many calls are on record as allowed, as ended, and in the usage, once `ended` have.
async fn counts(world: &World, ended: usize) -> (usize, usize, u64) {
    let usage = world.usage(ended).await;
    (
        world.events("request.allowed").await.len(),
        world.events("model.usage").await.len(),
        usage.iter().map(|row| row.requests).sum(),
    )
}

#[tokio::test]
async fn what_cannot_be_recorded_is_not_sent() {
    let world = granted().await;
    world.jam_journal().await;
    for refused in [world.sandbox.get(&world.url("/")).await, call(&world).await] {
        assert_eq!(refused.rule(), "audit_unavailable");
        assert!(refused.text.contains("free disk space"), "{}", refused.text);
    }
    assert_eq!(world.server.connections(), 0);

    world.release_journal().await;
    assert_eq!(call(&world).await.status, 200);
    assert_eq!(counts(&world, 1).await, (1, 1, 1));
    assert_eq!(world.events("request.failed").await.len(), 2);
}

#[tokio::test]
async fn entries_outlive_a_kill_and_count_once_however_often_they_are_replayed() {
    let mut world = granted().await;
    let [reservation, settlement] = kill_before_a_fold(&mut world).await;
    for _ in 0..2 {
        world.write_journal(&[settlement.clone(), reservation.clone()]);
        world.restart("").await;
        assert_eq!(counts(&world, 1).await, (1, 1, 1));
        world.kill().await;
    }
    world.restart("").await;
    call(&world).await;
    assert_eq!(counts(&world, 2).await, (2, 2, 2));
}

#[tokio::test]
async fn a_call_whose_settlement_is_torn_stays_charged_its_reservation() {
    let mut world = granted().await;
    let mut file = kill_before_a_fold(&mut world).await.concat();
    file.pop();
    world.write_journal(&[file, Vec::new()]);
    world.restart("").await;
    assert_eq!(counts(&world, 0).await, (1, 0, 1));
    call(&world).await;
    assert_eq!(counts(&world, 1).await, (2, 1, 2));
}

#[tokio::test]
async fn a_settlement_whose_reservation_was_lost_refunds_nothing() {
    let mut world = granted().await;
    let [_, settlement] = kill_before_a_fold(&mut world).await;
    world.write_journal(&[Vec::new(), settlement]);
    world.restart("").await;
    assert_eq!(counts(&world, 0).await, (0, 0, 0));
    call(&world).await;
    assert_eq!(counts(&world, 1).await, (1, 1, 1));
}

#[tokio::test]
async fn a_session_that_is_opened_again_has_spent_what_is_only_in_the_journal() {
    // Time stands still, so nothing is folded unasked.
    let (world, _clock) = World::with_clock().await;
    let once = world.model(Api::Anthropic, |rule| rule.requests_per_minute = 1);
    world.grant(once).await;
    assert_eq!(call(&world).await.status, 200);

    let (session_id, group) = (world.sandbox.id.to_string(), GROUP.to_owned());
    let close = CloseSessionRequest {
        session_id: session_id.clone(),
    };
    world.api().close_session(close).await.unwrap();
    let open = OpenSessionRequest { session_id, group };
    world.api().open_session(open).await.unwrap();
    assert_eq!(call(&world).await.rule(), "rate_limit");
}

#[tokio::test]
async fn a_waiting_gateway_gets_a_request_without_asking_again() {
    let world = granted().await;
    let mut gateway =
        EnforcerServiceClient::new(world.fixture.mesh(Service::Gateway).connect(PROXY));
    call(&world).await;
    let waiting = DrainOutboxRequest {
        stored_sequence: 0,
        wait: true,
    };
    let events = gateway
        .drain_outbox(waiting)
        .await
        .unwrap()
        .into_inner()
        .events;
    assert_eq!(events[0].kind, "request.allowed");
}
