//! Escaping and paging.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bulkhead_proto::gateway::v1 as pb;

use crate::support::{Rig, Seen, change, pending};

#[tokio::test]
async fn hidden_characters_arrive_as_escapes_in_values_keys_and_errors() {
    let rig = Rig::new(None).await;
    let asked = change("docs.test", "a\u{202e}b\n+ c");
    rig.gateway.holds(pending(&asked));
    let shown = rig.get(&format!("/api/changes/{}", asked.id())).await.ok();
    assert_eq!(shown["reason"], r"a\u{202e}b\n+ c");

    let spans = vec![pb::Span {
        attributes: [("k\u{200b}".into(), "v\u{1b}".into())].into(),
        ..Default::default()
    }];
    rig.gateway
        .always("GetTrace", pb::GetTraceResponse { spans });
    let spans = rig.get("/api/traces/x").await.ok();
    assert_eq!(spans[0]["attributes"][r"k\u{200b}"], r"v\u{1b}");
    rig.get("/api/status")
        .await
        .fails(502, r"no GetStatus\\u{1b}");
}

/// A log of as many records as the counter says.
fn log(rig: &Rig, length: u64) -> (Arc<AtomicU64>, Seen<pb::ReadRecordsRequest>) {
    let length = Arc::new(AtomicU64::new(length));
    let shared = length.clone();
    let reads = rig
        .gateway
        .on("ReadRecords", move |request: pb::ReadRecordsRequest| {
            let newest = match request.before_sequence {
                0 => shared.load(Ordering::SeqCst),
                before => before - 1,
            };
            let record = |sequence| pb::AuditRecord {
                sequence,
                ..Default::default()
            };
            let oldest = newest.saturating_sub(request.last.into()) + 1;
            let records = (oldest..=newest).map(record).collect();
            vec![pb::ReadRecordsResponse { records }]
        });
    (length, reads)
}

/// A page's sequence numbers, and the next one's token.
async fn page(rig: &Rig, token: &str) -> (Vec<u64>, String) {
    let page = rig.get(&format!("/api/records?page={token}")).await.ok();
    let items = page["items"].as_array().unwrap().iter();
    let sequences = items.map(|item| item["sequence"].as_u64().unwrap());
    (sequences.collect(), page["next"].as_str().unwrap().into())
}

#[tokio::test]
async fn paging_shows_each_record_once_while_the_log_grows() {
    for (length, growth) in [(0, 0), (50, 0), (51, 0), (100, 1), (175, 30), (175, 3000)] {
        let rig = Rig::new(None).await;
        let (log, _) = log(&rig, length);
        let (mut seen, mut next) = page(&rig, "").await;
        while !next.is_empty() {
            log.fetch_add(growth, Ordering::SeqCst);
            let (sequences, token) = page(&rig, &next).await;
            seen.extend(sequences);
            next = token;
        }
        assert_eq!(seen, Vec::from_iter((1..=length).rev()), "{growth}");
    }
}

#[tokio::test]
async fn a_page_of_a_long_log_asks_only_for_its_end() {
    let rig = Rig::new(None).await;
    let (_, reads) = log(&rig, 100_000);
    let (_, next) = page(&rig, "").await;
    assert_eq!(page(&rig, &next).await.0[0], 99_950);
    let asked: Vec<_> = reads.lock().unwrap().iter().map(|it| it.last).collect();
    assert_eq!(asked, [51, 51]);
    rig.get("/api/records?page=x").await.fails(409, "newest");
}
