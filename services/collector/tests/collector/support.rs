use bulkhead_collector::Upstream;
use bulkhead_grants::Posture;
use bulkhead_mesh::{Channel, Service};
use bulkhead_proto::collector::v1 as pb;
use bulkhead_proto::collector::v1::collector_service_client::CollectorServiceClient;
use bulkhead_proto::gateway::v1::{self as public, SearchTracesRequest};
use bulkhead_testkit::Fixture;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::metrics::v1::{Metric, ResourceMetrics, ScopeMetrics};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use tonic::Status;

/// Every export here claims this name.
const CLAIMED: &str = "impostor";

pub struct Collector {
    pub fixture: Fixture,
}

impl Collector {
    pub async fn start(upstream: Option<Upstream>) -> Self {
        let fixture = Fixture::new(Posture::Hardened);
        let mesh = fixture.mesh(Service::Collector);
        tokio::spawn(bulkhead_collector::serve(mesh, upstream));
        fixture.until_healthy(Service::Collector).await;
        Self { fixture }
    }

    pub fn channel(&self, caller: Service) -> Channel {
        self.fixture.mesh(caller).connect(Service::Collector)
    }

    pub async fn export(&self, caller: Service, spans: Vec<Span>) -> Result<(), Status> {
        let resource_spans = vec![ResourceSpans {
            resource: Some(claim()),
            scope_spans: vec![ScopeSpans {
                spans,
                ..Default::default()
            }],
            ..Default::default()
        }];
        let mut client = TraceServiceClient::new(self.channel(caller));
        client
            .export(ExportTraceServiceRequest { resource_spans })
            .await?;
        Ok(())
    }

    pub async fn add(&self, spans: impl IntoIterator<Item = Span>) {
        self.export(Service::Gateway, spans.into_iter().collect())
            .await
            .unwrap();
    }

    pub async fn report(&self, caller: Service, name: &str) {
        let metrics = vec![Metric {
            name: name.into(),
            ..Default::default()
        }];
        let resource_metrics = vec![ResourceMetrics {
            resource: Some(claim()),
            scope_metrics: vec![ScopeMetrics {
                metrics,
                ..Default::default()
            }],
            ..Default::default()
        }];
        let mut client = MetricsServiceClient::new(self.channel(caller));
        client
            .export(ExportMetricsServiceRequest { resource_metrics })
            .await
            .unwrap();
    }

    pub async fn search(
        &self,
        search: SearchTracesRequest,
    ) -> Result<pb::SearchTracesResponse, Status> {
        let mut client = CollectorServiceClient::new(self.channel(Service::Gateway));
        let search = Some(search);
        Ok(client
            .search_traces(pb::SearchTracesRequest { search })
            .await?
            .into_inner())
    }

    /// The numbers of the traces on the first page.
    pub async fn find(&self, search: SearchTracesRequest) -> Vec<u64> {
        let traces = self.search(search).await.unwrap().traces;
        traces
            .iter()
            .map(|trace| u64::from_str_radix(&trace.id, 16).unwrap())
            .collect()
    }

    pub async fn trace_by_id(&self, id: String) -> Result<Vec<public::Span>, Status> {
        let mut client = CollectorServiceClient::new(self.channel(Service::Gateway));
        Ok(client
            .get_trace(pb::GetTraceRequest { id })
            .await?
            .into_inner()
            .spans)
    }

    pub async fn trace(&self, number: u64) -> Result<Vec<public::Span>, Status> {
        self.trace_by_id(format!("{number:032x}")).await
    }
}

/// It starts `trace` seconds and `id` nanoseconds into 1970, and lasts a microsecond.
pub fn span(trace: u64, id: u64) -> Span {
    let start = trace * 1_000_000_000 + id;
    Span {
        trace_id: u128::from(trace).to_be_bytes().into(),
        span_id: id.to_be_bytes().into(),
        name: format!("step {id}"),
        start_time_unix_nano: start,
        end_time_unix_nano: start + 1000,
        ..Default::default()
    }
}

/// A span with 32 attributes that are as long as can be.
pub fn fat_span(trace: u64, id: u64) -> Span {
    let attribute = |index| pair(&format!("key {index}"), &"x".repeat(512));
    Span {
        attributes: (0..32).map(attribute).collect(),
        ..span(trace, id)
    }
}

pub fn pair(key: &str, value: &str) -> KeyValue {
    let value = Some(Value::StringValue(value.into()));
    KeyValue {
        key: key.into(),
        value: Some(AnyValue { value }),
        ..Default::default()
    }
}

pub fn text(text: &str) -> SearchTracesRequest {
    SearchTracesRequest {
        text: text.into(),
        ..Default::default()
    }
}

fn claim() -> Resource {
    Resource {
        attributes: vec![pair("service.name", CLAIMED)],
        ..Default::default()
    }
}
