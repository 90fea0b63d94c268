//! A service's own exporter. A process has only one, so this is one test.

use bulkhead_mesh::{Service, telemetry};
use bulkhead_testkit::eventually;
use tracing::Instrument;

use crate::support::{Collector, text};

#[tokio::test]
async fn spans_arrive_with_their_status_and_session_but_no_log_line() {
    let collector = Collector::start(None).await;
    telemetry::init().start(&collector.fixture.mesh(Service::Isolator));

    telemetry::discard(&tracing::info_span!("discarded"));
    let work = tracing::info_span!("work");
    telemetry::set_session(&work, "abc");
    work.in_scope(|| tracing::error!(secret = "canary", "a log line"));
    let unknown = collector.trace(1).instrument(work.clone()).await;
    assert!(unknown.is_err());
    // It stays alive, as it would in a task that was spawned in it.
    telemetry::end(&work);

    let whole = async || {
        let spans = collector.trace_by_id(telemetry::trace_id_of(&work)).await;
        spans.ok().filter(|spans| spans.len() == 2)
    };
    let spans = eventually("both spans arrive", whole).await;
    let (root, call) = (&spans[0], &spans[1]);
    assert_eq!((&*root.service, root.failed), ("isolator", false));
    assert_eq!(
        root.attributes,
        [("session.id".into(), "abc".into())].into()
    );
    assert_eq!((&call.parent_id, call.failed), (&root.id, false));
    assert_eq!(call.attributes["rpc.response.status_code"], "NOT_FOUND");
    assert_eq!(call.attributes["session.id"], "abc");
    // Neither the discarded span, nor this test's own reads and exports.
    assert_eq!(collector.search(text("")).await.unwrap().traces.len(), 1);
}
