//! Passing telemetry on.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;

use bulkhead_collector::{BadSetting, Upstream};
use bulkhead_grants::Posture;
use bulkhead_mesh::Service;
use bulkhead_testkit::{Fixture, eventually};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::span::Event;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use prost::Message;
use tokio::net::TcpListener;

use crate::endpoint::{Endpoint, Seen};
use crate::support::{Collector, fat_span, pair, span};

const PROTOCOLS: [&str; 2] = ["grpc", "http/protobuf"];
const HEADERS: &str = "authorization=Basic%20canary==, x-tenant = one";

async fn forwarding_to(endpoint: &Endpoint, protocol: &str) -> Collector {
    let url = format!("{}/otlp/", endpoint.url);
    let mut upstream = Upstream::parse(&url, protocol, HEADERS).unwrap();
    upstream.roots = endpoint.roots.clone();
    Collector::start(Some(upstream)).await
}

async fn first_to(endpoint: &Endpoint, path: &str) -> Seen {
    eventually(path, async || {
        let seen = endpoint.seen.lock().unwrap();
        seen.iter().find(|seen| seen.path == path).cloned()
    })
    .await
}

fn forwarded_spans(endpoint: &Endpoint) -> Vec<Span> {
    let seen = endpoint.seen.lock().unwrap().clone();
    let requests = seen
        .into_iter()
        .map(|seen| ExportTraceServiceRequest::decode(seen.message).unwrap());
    let resources = requests.flat_map(|request| request.resource_spans);
    resources
        .flat_map(|resource| resource.scope_spans)
        .flat_map(|scope| scope.spans)
        .collect()
}

async fn until_it_has_failed(endpoint: &Endpoint) {
    let has_failed = async || (endpoint.failures.load(Ordering::SeqCst) > 0).then_some(());
    eventually("an attempt fails", has_failed).await;
}

#[tokio::test]
async fn both_signals_go_by_either_protocol_with_the_headers_and_the_true_sender() {
    let grpc = [
        "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
        "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    ];
    let http = ["/otlp/v1/traces", "/otlp/v1/metrics"];
    for (scheme, protocol, paths) in [
        ("http", "grpc", grpc),
        ("https", "grpc", grpc),
        ("http", "", http),
        ("https", "http/protobuf", http),
    ] {
        let endpoint = Endpoint::start(scheme).await;
        let collector = forwarding_to(&endpoint, protocol).await;
        collector
            .export(Service::Keyvault, vec![span(1, 1)])
            .await
            .unwrap();
        collector.report(Service::Isolator, "a.metric").await;

        let (traces, metrics) = (
            first_to(&endpoint, paths[0]).await,
            first_to(&endpoint, paths[1]).await,
        );
        for headers in [&traces.headers, &metrics.headers] {
            assert_eq!(
                [&headers["authorization"], &headers["x-tenant"]],
                ["Basic canary==", "one"]
            );
        }
        let traces = ExportTraceServiceRequest::decode(traces.message)
            .unwrap()
            .resource_spans
            .remove(0);
        assert_eq!(
            traces.resource.unwrap().attributes[0],
            pair("service.name", "keyvault")
        );
        assert_eq!(traces.scope_spans[0].spans, [span(1, 1)]);
        let metrics = ExportMetricsServiceRequest::decode(metrics.message)
            .unwrap()
            .resource_metrics
            .remove(0);
        assert_eq!(
            metrics.resource.unwrap().attributes[0],
            pair("service.name", "isolator")
        );
        assert_eq!(metrics.scope_metrics[0].metrics[0].name, "a.metric");
    }
}

#[tokio::test]
async fn events_and_status_messages_are_left_behind() {
    let endpoint = Endpoint::start("http").await;
    let collector = forwarding_to(&endpoint, "").await;
    let events = vec![Event {
        name: "a log line".into(),
        ..Default::default()
    }];
    let status = |message: &str| {
        Some(Status {
            code: 2,
            message: message.into(),
        })
    };
    collector
        .add([Span {
            events,
            status: status("a quoted body"),
            ..span(1, 1)
        }])
        .await;

    first_to(&endpoint, "/otlp/v1/traces").await;
    assert_eq!(
        forwarded_spans(&endpoint),
        [Span {
            status: status(""),
            ..span(1, 1)
        }]
    );
}

#[tokio::test]
async fn an_endpoint_that_no_public_authority_vouches_for_is_sent_nothing() {
    for protocol in PROTOCOLS {
        let endpoint = Endpoint::start("https").await;
        let collector =
            Collector::start(Upstream::parse(&endpoint.url, protocol, HEADERS).ok()).await;
        collector.add([span(1, 1)]).await;
        until_it_has_failed(&endpoint).await;
        assert_eq!(forwarded_spans(&endpoint), []);
    }
}

#[tokio::test]
async fn what_an_endpoint_missed_while_it_was_down_is_sent_again() {
    for protocol in PROTOCOLS {
        let endpoint = Endpoint::start("http").await;
        endpoint.is_down.store(true, Ordering::SeqCst);
        let collector = forwarding_to(&endpoint, protocol).await;
        for trace in 1..=3 {
            collector.add([span(trace, 1)]).await;
        }
        until_it_has_failed(&endpoint).await;
        endpoint.is_down.store(false, Ordering::SeqCst);

        let all = async || Some(forwarded_spans(&endpoint)).filter(|spans| spans.len() >= 3);
        assert_eq!(
            eventually("all arrive", all).await,
            [1, 2, 3].map(|trace| span(trace, 1))
        );
    }
}

#[tokio::test]
async fn a_silent_endpoint_holds_up_neither_exports_nor_the_window() {
    for protocol in PROTOCOLS {
        let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", silent.local_addr().unwrap());
        let collector = Collector::start(Upstream::parse(&url, protocol, "").ok()).await;
        // More than the queue holds.
        for trace in 1..=20 {
            collector.add((1..=60).map(|id| fat_span(trace, id))).await;
        }
        assert_eq!(collector.trace(20).await.unwrap().len(), 60);
    }
}

#[test]
fn bad_settings_are_named() {
    for (endpoint, protocol, headers, expected) in [
        ("otlp.test:4317", "", "", BadSetting::Endpoint),
        (
            "https://user:canary@otlp.test",
            "",
            "",
            BadSetting::Endpoint,
        ),
        (
            "https://otlp.test/?key=canary",
            "",
            "",
            BadSetting::Endpoint,
        ),
        ("https://otlp.test", "http/json", "", BadSetting::Protocol),
        (
            "https://otlp.test",
            "",
            "Bearer canary",
            BadSetting::Headers,
        ),
        ("https://otlp.test", "", "a=b%0D%0Ac", BadSetting::Headers),
    ] {
        assert_eq!(
            Upstream::parse(endpoint, protocol, headers).err(),
            Some(expected)
        );
    }
}

#[tokio::test]
async fn the_binary_keeps_its_window_through_a_bad_setting_and_does_not_log_it() {
    let fixture = Fixture::new(Posture::Hardened);
    let mut child = Command::new(env!("CARGO_BIN_EXE_bulkhead-collector"))
        .env_clear()
        .env("BULKHEAD_ROOT", fixture.layout.trust().parent().unwrap())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9")
        .env("OTEL_EXPORTER_OTLP_HEADERS", "Bearer canary")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    fixture.until_healthy(Service::Collector).await;
    let collector = Collector { fixture };
    collector.add([span(1, 1)]).await;
    let kept = collector.trace(1).await;
    child.kill().unwrap();
    child.wait().unwrap();

    assert_eq!(kept.unwrap().len(), 1);
    let log: String = BufReader::new(child.stderr.unwrap())
        .lines()
        .map(Result::unwrap)
        .collect();
    assert!(
        log.contains("OTEL_EXPORTER_OTLP_HEADERS must be") && !log.contains("canary"),
        "{log}"
    );
}
