//! The audit log, and what tampering with it shows.

use bulkhead_enforcer::Event;
use bulkhead_grants::{Posture, SessionId};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::{AuditRecord, ReadRecordsRequest};
use bulkhead_testkit::eventually;

use crate::world::World;

async fn record_requests(world: &World, numbers: std::ops::RangeInclusive<u32>) {
    for number in numbers {
        world
            .record(
                Service::EgressProxy,
                Event::new("request.allowed").detail("n", number),
            )
            .await;
    }
}

async fn ten_anchored_records() -> World {
    let world = World::start(Posture::Demo).await;
    record_requests(&world, 1..=10).await;
    eventually("they are anchored", async || {
        (world.books.open().audit_head.0 == 10).then_some(())
    })
    .await;
    let verdict = world.alice().verify().await;
    assert_eq!(
        (
            verdict.intact,
            verdict.first_sequence,
            verdict.last_sequence
        ),
        (true, 1, 10)
    );
    assert_eq!(
        verdict.head_hash,
        hex::encode(world.books.open().audit_head.1)
    );
    world
}

async fn assert_broken(world: &World, first_bad: u64, words: &str) {
    let verdict = world.alice().verify().await;
    assert_eq!(
        (verdict.intact, verdict.first_bad_sequence),
        (false, first_bad),
        "{verdict:?}"
    );
    assert!(verdict.problem.contains(words), "{verdict:?}");
}

#[tokio::test]
async fn verify_names_the_first_record_that_was_tampered_with() {
    // Each edit is earlier in the chain than the last, so each is the first bad record in turn.
    let world = ten_anchored_records().await;
    for (tampering, first_bad, words) in [
        (
            "INSERT INTO audit_records SELECT 11, record, hash, 0, kind, '', '' FROM audit_records LIMIT 1",
            11,
            "added",
        ),
        (
            "DELETE FROM audit_records WHERE sequence > 8",
            9,
            "tail was cut",
        ),
        (
            "UPDATE audit_records SET record = replace(record, '\"7\"', '\"0\"')",
            7,
            "edited",
        ),
        (
            "UPDATE audit_records SET kind = 'hidden.away' WHERE sequence = 6",
            6,
            "filters",
        ),
        (
            "UPDATE audit_records SET session_id = 'x' WHERE sequence = 5",
            5,
            "filters",
        ),
        (
            "UPDATE audit_records SET time = 0 WHERE sequence = 4",
            4,
            "filters",
        ),
        ("DELETE FROM audit_records WHERE sequence = 3", 3, "gap"),
        ("DELETE FROM audit_records WHERE sequence = 1", 1, "gap"),
    ] {
        world.sql(tampering).await;
        assert_broken(&world, first_bad, words).await;
    }
}

#[tokio::test]
async fn a_chain_that_is_sound_in_itself_must_still_reach_the_keyvaults_head() {
    let world = ten_anchored_records().await;
    world
        .sql(
            "DELETE FROM audit_records WHERE sequence > 7;
             UPDATE audit_head SET sequence = 7, hash = (SELECT hash FROM audit_records WHERE sequence = 7)",
        )
        .await;
    assert_broken(&world, 8, "tail was cut").await;
    record_requests(&world, 21..=25).await;
    assert_broken(&world, 10, "forked").await;
    assert_eq!(world.books.open().audit_head.0, 10);
}

#[tokio::test]
async fn retention_bounds_the_log_and_a_cut_start_still_shows() {
    let mut world = World::new(Posture::Demo);
    world.settings.audit_max_records = 100;
    world.start_all().await;
    record_requests(&world, 1..=350).await;
    let verdict = eventually("it is pruned", async || {
        let verdict = world.alice().verify().await;
        assert!(verdict.intact, "{verdict:?}");
        (verdict.last_sequence > 350 && verdict.last_sequence - verdict.first_sequence < 100)
            .then_some(verdict)
    })
    .await;
    world.restart(Service::Gateway).await;
    assert!(world.alice().verify().await.intact);

    world
        .sql("DELETE FROM audit_records WHERE sequence = (SELECT min(sequence) FROM audit_records)")
        .await;
    assert_broken(&world, verdict.first_sequence, "gap").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_event_is_stored_once_across_restarts_and_racing_readers() {
    let mut world = World::start(Posture::Demo).await;
    for (round, party) in (0..).zip([Service::Gateway, Service::EgressProxy, Service::Gateway]) {
        let (alice, first) = (world.alice(), round * 200 + 1);
        let readers = futures::future::join_all((0..8).map(|_| alice.records("none")));
        tokio::join!(record_requests(&world, first..=first + 99), readers);
        world.down(party).await;
        record_requests(&world, first + 100..=first + 199).await;
        world.start_all().await;
    }
    let all_stored =
        async || Some(world.alice().records("request").await).filter(|all| all.len() >= 600);
    let records = eventually("every event is stored", all_stored).await;
    let numbers: Vec<u32> = records
        .iter()
        .map(|record| record.details["n"].parse().unwrap())
        .collect();
    assert_eq!(numbers, Vec::from_iter(1..=600));
    assert!(world.alice().verify().await.intact);
}

#[tokio::test]
async fn records_are_filtered_and_followed() {
    let world = ten_anchored_records().await;
    let (alice, session) = (world.alice(), SessionId::generate());
    let started = || {
        Event::new("sandbox.started")
            .session(&session)
            .group(&"g".parse().unwrap())
    };
    world.record(Service::Isolator, started()).await;
    let all = alice.records("").await;

    let any = ReadRecordsRequest::default;
    let sequences =
        |records: Vec<AuditRecord>| records.iter().map(|it| it.sequence).collect::<Vec<_>>();
    for (request, expected) in [
        (
            ReadRecordsRequest {
                session_id: session.to_string(),
                ..any()
            },
            vec![11],
        ),
        (
            ReadRecordsRequest {
                group: "g".into(),
                ..any()
            },
            vec![11],
        ),
        (
            ReadRecordsRequest {
                kind: "request".into(),
                last: 2,
                ..any()
            },
            vec![9, 10],
        ),
        (
            ReadRecordsRequest {
                kind: "req".into(),
                ..any()
            },
            vec![],
        ),
        (
            ReadRecordsRequest {
                after_sequence: 9,
                ..any()
            },
            vec![10, 11],
        ),
        (
            ReadRecordsRequest {
                before_sequence: 9,
                last: 3,
                ..any()
            },
            vec![6, 7, 8],
        ),
        (
            ReadRecordsRequest {
                before_sequence: 1,
                ..any()
            },
            vec![],
        ),
        (
            ReadRecordsRequest {
                start_time: all[2].time,
                end_time: all[4].time,
                ..any()
            },
            vec![3, 4],
        ),
    ] {
        assert_eq!(
            sequences(alice.read(request.clone()).await),
            expected,
            "{request:?}"
        );
    }

    let follow = ReadRecordsRequest {
        kind: "sandbox".into(),
        follow: true,
        ..any()
    };
    let backwards = ReadRecordsRequest {
        before_sequence: 9,
        ..follow.clone()
    };
    let refusal = alice.audit().read_records(backwards).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::InvalidArgument);
    let mut frames = alice
        .audit()
        .read_records(follow)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        sequences(frames.message().await.unwrap().unwrap().records),
        [11]
    );
    world.record(Service::Isolator, started()).await;
    assert_eq!(
        sequences(frames.message().await.unwrap().unwrap().records),
        [12]
    );
}

#[tokio::test]
async fn an_enforcer_cannot_speak_for_the_gateway_or_write_without_bound() {
    let world = World::start(Posture::Demo).await;
    world
        .record(Service::EgressProxy, Event::new("change.approved"))
        .await;
    let huge = (0..100).fold(Event::new("request.failed"), |event, key| {
        event.detail(&key.to_string(), "é".repeat(3000))
    });
    world.record(Service::EgressProxy, huge).await;

    let records = world.alice().records("").await;
    assert_eq!(
        (&*records[0].kind, &*records[0].service),
        ("event.malformed", "egress-proxy")
    );
    assert_eq!(
        records[1].details.values().map(String::len).sum::<usize>(),
        32 * 2048
    );
}
