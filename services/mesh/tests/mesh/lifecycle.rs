//! Traces, shutdown and coming back.

use std::process::Command;

use bulkhead_mesh::{Service, telemetry};
use bulkhead_proto::enforcer::v1::DrainOutboxRequest;
use bulkhead_proto::enforcer::v1::enforcer_service_client::EnforcerServiceClient;
use tokio::task::JoinHandle;
use tonic::Code;
use tracing::Instrument;

use crate::support::{Site, call, until};

/// Starts a call that the server holds open. The task says whether it was answered.
async fn held_call(site: &Site) -> JoinHandle<bool> {
    let mut client = EnforcerServiceClient::new(site.channel(Service::Gateway));
    let request = DrainOutboxRequest::default();
    let task = tokio::spawn(async move { client.drain_outbox(request).await.is_ok() });
    site.probe.begun.notified().await;
    task
}

#[tokio::test]
async fn a_call_joins_its_callers_trace() {
    let site = Site::new();
    site.serve().await;
    let span = tracing::info_span!("caller");
    let trace = telemetry::trace_id_of(&span);
    assert_eq!(trace.len(), 32);

    let channel = site.channel(Service::Gateway);
    assert_eq!(call(channel.clone()).instrument(span).await.unwrap(), trace);
    assert_eq!(call(channel).await.unwrap(), "", "a read starts no trace");
}

/// The filter is read once a process, so the test above is run again in another.
#[test]
fn a_quiet_log_keeps_its_traces() {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "lifecycle::a_call_joins_its_callers_trace"])
        .env("BULKHEAD_LOG", "error")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

#[tokio::test]
async fn shutdown_lets_a_call_finish() {
    let site = Site::new();
    let (mesh, serving) = site.serve().await;
    let idle = site.channel(Service::Gateway);
    call(idle.clone()).await.unwrap();
    let held = held_call(&site).await;

    mesh.shutdown.cancel();
    tokio::task::yield_now().await;
    assert!(!serving.is_finished());
    site.probe.release.notify_one();
    assert!(held.await.unwrap());
    serving.await.unwrap().unwrap();
    assert!(call(idle).await.is_err());
}

#[tokio::test]
async fn shutdown_does_not_wait_for_ever_on_a_call() {
    let site = Site::new();
    let (mesh, serving) = site.serve().await;
    let _held = held_call(&site).await;
    mesh.shutdown.cancel();
    until(async || serving.is_finished()).await;
    serving.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_channel_fails_while_its_server_is_down_and_recovers_by_itself() {
    let site = Site::new();
    let channel = site.channel(Service::Gateway);
    let status = call(channel.clone()).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);

    // The second round starts over the first one's stale socket.
    for _ in 0..2 {
        let (mesh, serving) = site.serve().await;
        until(async || call(channel.clone()).await.is_ok()).await;
        mesh.shutdown.cancel();
        serving.await.unwrap().unwrap();
    }
}
