//! Who may call, and under what name.

use bulkhead_collector::ACCESS;
use bulkhead_mesh::Service;
use bulkhead_proto::collector::v1::collector_service_client::CollectorServiceClient;
use bulkhead_proto::collector::v1::{GetTraceRequest, SearchTracesRequest};
use opentelemetry_proto::tonic::trace::v1::Span;
use tonic::Code;

use crate::support::{Collector, pair, span};

#[test]
fn the_table_has_a_row_for_every_rpc() {
    let own = ACCESS
        .iter()
        .filter(|(_, rpc)| !rpc.starts_with("/opentelemetry."));
    let own: Vec<_> = own.copied().collect();
    bulkhead_testkit::assert_table_covers(own.leak(), &["bulkhead.collector.v1"]);
}

#[tokio::test]
async fn a_span_takes_its_service_from_the_certificate() {
    let collector = Collector::start(None).await;
    for (trace, service) in (1..).zip(Service::ALL) {
        let attributes = vec![pair("service.name", "impostor")];
        let claiming = Span {
            attributes,
            ..span(trace, 1)
        };
        collector.export(service, vec![claiming]).await.unwrap();

        let kept = collector.trace(trace).await.unwrap().remove(0);
        assert_eq!(kept.service, service.name());
        assert_eq!(kept.attributes, [].into());
    }
}

#[tokio::test]
async fn only_the_gateway_reads() {
    let collector = Collector::start(None).await;
    for caller in Service::MEMBERS {
        let mut client = CollectorServiceClient::new(collector.channel(caller));
        let refusals = [
            client
                .search_traces(SearchTracesRequest::default())
                .await
                .err(),
            client.get_trace(GetTraceRequest::default()).await.err(),
        ];
        for refusal in refusals {
            let is_denied = refusal.is_some_and(|status| status.code() == Code::PermissionDenied);
            assert_eq!(is_denied, caller != Service::Gateway, "{caller}");
        }
    }
}
