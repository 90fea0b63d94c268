//! Audit events, as the gateway drains them over the mesh.

use bulkhead_enforcer::{Enforcer, Event};
use bulkhead_mesh::{AccessTable, Channel, Service};
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use bulkhead_proto::enforcer::v1::{ApplyRequest, DrainOutboxRequest, DrainOutboxResponse};
use tonic::service::Routes;
use tonic::{Code, Status};

use crate::support::Rig;

const ACCESS: AccessTable = &[
    (
        Service::Gateway,
        "/bulkhead.enforcer.v1.EnforcerService/Apply",
    ),
    (
        Service::Gateway,
        "/bulkhead.enforcer.v1.EnforcerService/DrainOutbox",
    ),
];

struct Gateway(EnforcerServiceClient<Channel>);

impl Gateway {
    /// Serves the rig, whose attempts to act on a decision end in `acted`.
    async fn of(rig: &Rig, acted: Result<(), Status>) -> Self {
        let (mesh, act) = (rig.mesh.clone(), move || std::future::ready(acted.clone()));
        let server = Enforcer::server(&mesh, rig.ledger.clone(), rig.outbox.clone(), act);
        tokio::spawn(async move { mesh.serve(ACCESS, Routes::new(server)).await });
        rig.fixture.until_healthy(rig.mesh.service).await;
        let channel = rig.fixture.mesh(Service::Gateway).connect(rig.mesh.service);
        Self(EnforcerServiceClient::new(channel))
    }

    async fn drain(&self, stored_sequence: u64, wait: bool) -> DrainOutboxResponse {
        let request = DrainOutboxRequest {
            stored_sequence,
            wait,
        };
        let reply = self.0.clone().drain_outbox(request).await;
        reply.unwrap().into_inner()
    }
}

fn kinds(reply: &DrainOutboxResponse) -> Vec<&str> {
    reply.events.iter().map(|event| &*event.kind).collect()
}

#[tokio::test]
async fn events_wait_in_order_across_restarts_until_they_are_stored() {
    let rig = Rig::start().await;
    rig.outbox.record(Event::new("a")).await.unwrap();
    let rig = rig.restart().await;
    let transaction = rig.database.begin_durable().await.unwrap();
    let committed = rig.outbox.commit(transaction, Event::new("b"));
    committed.await.unwrap();

    let gateway = Gateway::of(&rig, Ok(())).await;
    let reply = gateway.drain(0, false).await;
    assert_eq!(kinds(&reply), ["a", "b"]);
    assert_eq!(gateway.drain(0, false).await, reply);
    gateway.drain(reply.events[0].sequence, false).await;
    assert_eq!(kinds(&gateway.drain(0, false).await), ["b"]);
}

#[tokio::test]
async fn numbers_that_a_power_loss_took_back_are_not_used_again() {
    let rig = Rig::start().await;
    rig.outbox.record(Event::new("lost")).await.unwrap();
    let stored = rig.outbox.after(0).await.unwrap().0[0].sequence;
    let undo = sqlx::raw_sql("DELETE FROM outbox; UPDATE sqlite_sequence SET seq = seq - 1");
    undo.execute(rig.database.durable()).await.unwrap();

    let rig = rig.restart().await;
    rig.outbox.record(Event::new("new")).await.unwrap();
    let gateway = Gateway::of(&rig, Ok(())).await;
    assert_eq!(kinds(&gateway.drain(stored, false).await), ["new"]);
}

#[tokio::test]
async fn a_backlog_drains_in_batches_and_a_huge_event_cannot_block_it() {
    let rig = Rig::start().await;
    let huge = Event::new("huge").detail("path", "é".repeat(3 << 20));
    rig.outbox.record(huge).await.unwrap();
    for n in 0..600 {
        let event = Event::new("small").detail("n", n);
        rig.outbox.record(event).await.unwrap();
    }
    let gateway = Gateway::of(&rig, Ok(())).await;
    let head = gateway.drain(0, false).await;
    let tail = gateway.drain(head.events.last().unwrap().sequence, false);
    let tail = tail.await;
    assert!(head.more && !tail.more);
    assert_eq!(head.events.len() + tail.events.len(), 601);
    assert_eq!(tail.events.last().unwrap().details["n"], "599");
}

#[tokio::test]
async fn a_drain_waits_for_an_event_but_not_while_the_enforcer_is_behind() {
    let rig = Rig::start().await;
    let gateway = Gateway::of(&rig, Ok(())).await;
    assert!(!gateway.drain(0, true).await.caught_up);

    rig.approve(&[]).await;
    let record = async {
        gateway.drain(0, false).await;
        rig.outbox.record(Event::new("late")).await.unwrap();
    };
    let (reply, ()) = tokio::join!(gateway.drain(0, true), record);
    assert_eq!(kinds(&reply), ["late"]);
    assert!(reply.caught_up);
}

#[tokio::test]
async fn a_decision_fails_unless_the_enforcer_has_acted_on_it() {
    let rig = Rig::start().await;
    let mut gateway = Gateway::of(&rig, Err(Status::aborted("still running"))).await;
    let status = gateway.0.apply(ApplyRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), Code::Aborted);
}
