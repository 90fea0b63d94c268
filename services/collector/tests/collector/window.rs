//! What is kept, and how much.

use opentelemetry_proto::tonic::trace::v1::Span;
use tonic::Code;

use crate::support::{Collector, fat_span, pair, span, text};

#[tokio::test]
async fn the_window_keeps_its_newest_120_000_spans() {
    let collector = Collector::start(None).await;
    for batch in 0..13 {
        let traces = (1..=2500).map(|trace| batch * 2500 + trace);
        collector
            .add(traces.flat_map(|trace| (1..=4).map(move |id| span(trace, id))))
            .await;
    }
    assert_eq!(
        collector.trace(2500).await.unwrap_err().code(),
        Code::NotFound
    );
    assert_eq!(collector.trace(2501).await.unwrap().len(), 4);
    assert_eq!(
        collector.find(text(&format!("{:032x}", 2501))).await,
        [2501]
    );
}

#[tokio::test]
async fn large_spans_fill_the_window_sooner() {
    let collector = Collector::start(None).await;
    for trace in 1..=80 {
        collector.add((1..=60).map(|id| fat_span(trace, id))).await;
    }
    let kept = collector.find(text("")).await;
    assert!((60..70).contains(&kept.len()), "{kept:?}");
    assert_eq!(kept[0], 80);
}

#[tokio::test]
async fn a_trace_stops_growing_while_it_fits_in_one_reply() {
    let collector = Collector::start(None).await;
    collector.add((1..=2100).map(|id| span(1, id))).await;
    assert_eq!(collector.trace(1).await.unwrap().len(), 2000);

    for batch in [1..=150, 151..=300] {
        collector.add(batch.map(|id| fat_span(2, id))).await;
    }
    assert!(collector.trace(2).await.unwrap().len() < 100);
}

#[tokio::test]
async fn names_and_attributes_are_cut_to_size() {
    let collector = Collector::start(None).await;
    let long = "€".repeat(1000);
    let attribute = |index| pair(&format!("{index:03}{long}"), &long);
    let attributes = (0..100).map(attribute).collect();
    collector
        .add([Span {
            name: long.clone(),
            attributes,
            ..span(1, 1)
        }])
        .await;

    let kept = collector.trace(1).await.unwrap().remove(0);
    assert_eq!((kept.name.len(), kept.attributes.len()), (126, 32));
    for (key, value) in kept.attributes {
        assert_eq!((key.len(), value.len()), (126, 510));
    }
}

#[tokio::test]
async fn malformed_and_repeated_spans_add_nothing() {
    let collector = Collector::start(None).await;
    collector
        .add([
            span(1, 1),
            span(1, 1),
            Span {
                span_id: vec![2; 1000],
                ..span(1, 2)
            },
            Span {
                parent_span_id: vec![3; 1000],
                ..span(1, 3)
            },
            Span {
                trace_id: vec![4],
                ..span(1, 4)
            },
        ])
        .await;
    assert_eq!(collector.find(text("")).await, [1]);
    assert_eq!(collector.trace(1).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_span_from_the_future_does_not_stay_the_newest() {
    let collector = Collector::start(None).await;
    for (trace, start_time_unix_nano) in [(1, u64::MAX - 1), (2, u64::MAX - 2)] {
        collector
            .add([Span {
                start_time_unix_nano,
                ..span(trace, 1)
            }])
            .await;
    }
    assert_eq!(collector.find(text("")).await, [2, 1]);
}
