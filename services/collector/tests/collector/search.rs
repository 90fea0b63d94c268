//! Finding traces.

use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::SearchTracesRequest;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use tonic::Code;

use crate::support::{Collector, pair, span, text};

/// Three traces. The second has a failed child in the proxy, which arrives before its parent.
async fn three_traces() -> Collector {
    let collector = Collector::start(None).await;
    let child = Span {
        parent_span_id: span(2, 1).span_id,
        attributes: vec![
            pair("session.id", "abc"),
            pair("url.full", "https://Über.test/"),
        ],
        status: Some(Status {
            code: StatusCode::Error.into(),
            ..Default::default()
        }),
        ..span(2, 500)
    };
    collector
        .export(Service::EgressProxy, vec![child])
        .await
        .unwrap();
    collector.add([span(3, 1), span(1, 1), span(2, 1)]).await;
    collector
}

#[tokio::test]
async fn a_trace_is_summed_up_and_ordered_however_its_spans_arrive() {
    let collector = three_traces().await;
    let summary = collector.search(text("")).await.unwrap().traces.remove(1);
    assert_eq!(
        (&*summary.name, summary.span_count, summary.failed),
        ("step 1", 2, true)
    );
    assert_eq!(summary.services, ["egress-proxy", "gateway"]);
    assert_eq!(summary.session_id, "abc");
    assert_eq!(
        summary.start_time.map(|time| (time.seconds, time.nanos)),
        Some((2, 1))
    );
    assert_eq!(summary.duration.unwrap().nanos, 1499);

    let [root, child] = &collector.trace(2).await.unwrap()[..] else {
        panic!("expected two spans")
    };
    assert_eq!([&root.parent_id, &child.parent_id], ["", &root.id]);
    assert_eq!([root.failed, child.failed], [false, true]);
}

#[tokio::test]
async fn each_filter_narrows_the_list() {
    let collector = three_traces().await;
    for (search, found) in [
        (text(""), &[3, 2, 1][..]),
        (text("STEP 500"), &[2]),
        (text(" über.TEST "), &[2]),
        (text("0000000003"), &[3]),
        (text("url.full"), &[]),
        (
            SearchTracesRequest {
                service: "egress-proxy".into(),
                ..text("")
            },
            &[2],
        ),
        (
            SearchTracesRequest {
                session_id: "abc".into(),
                ..text("")
            },
            &[2],
        ),
        (
            SearchTracesRequest {
                session_id: "ab".into(),
                ..text("")
            },
            &[],
        ),
        (
            SearchTracesRequest {
                only_failed: true,
                ..text("")
            },
            &[2],
        ),
        (
            SearchTracesRequest {
                only_failed: true,
                ..text("0000000003")
            },
            &[],
        ),
    ] {
        assert_eq!(collector.find(search.clone()).await, found, "{search:?}");
    }
}

#[tokio::test]
async fn pages_neither_skip_nor_repeat_while_traces_arrive() {
    let collector = Collector::start(None).await;
    collector.add((1..=1200).map(|trace| span(trace, 1))).await;
    assert_eq!(collector.find(text("")).await.len(), 100);

    let mut search = SearchTracesRequest {
        page_size: u32::MAX,
        ..text("")
    };
    let first = collector.search(search.clone()).await.unwrap();
    assert_eq!(first.traces.len(), 1000);
    collector.add([span(2000, 1)]).await;
    search.page_token = first.next_page_token;
    assert_eq!(
        collector.find(search.clone()).await,
        Vec::from_iter((1..=200).rev())
    );
    assert_eq!(collector.search(search).await.unwrap().next_page_token, "");
}

#[tokio::test]
async fn bad_questions_are_refused() {
    let collector = three_traces().await;
    let bad_token = SearchTracesRequest {
        page_token: "12-zz".into(),
        ..text("")
    };
    for search in [bad_token, text(&"x".repeat(513))] {
        assert_eq!(
            collector.search(search).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    let status = collector.trace_by_id("02".into()).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
    assert_eq!(collector.trace(9).await.unwrap_err().code(), Code::NotFound);
}
