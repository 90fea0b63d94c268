//! Sending spans and metrics to the collector. Nothing else ever waits for this: what does not
//! fit in a queue is dropped.

use std::time::Duration;

use opentelemetry::Context;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};
use opentelemetry_sdk::trace::{Span, SpanData, SpanProcessor};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::DISCARDED;
use crate::{Channel, Mesh, Service};

/// These label the log lines within a span, and only repeat what the span says.
const LOG_FIELDS: [&str; 2] = ["trace_id", "session"];
const MAX_QUEUED_SPANS: usize = 4096;
const MAX_BATCH_SPANS: usize = 512;
/// How long a span waits for others to share its batch.
const LINGER: Duration = Duration::from_millis(200);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough to outlast the collector's own start.
const ATTEMPTS: u32 = 5;
const RETRY: Duration = Duration::from_secs(1);
const METRICS_INTERVAL: Duration = Duration::from_secs(10);

pub(super) fn queue() -> (Queue<SpanData>, Exporter) {
    let (queue, spans) = mpsc::channel(MAX_QUEUED_SPANS);
    (Queue(queue), Exporter { spans })
}

/// The far end of this process's spans.
pub struct Exporter {
    spans: mpsc::Receiver<SpanData>,
}

impl Exporter {
    /// Exports for as long as the current runtime lives.
    pub fn start(self, mesh: &Mesh) {
        let (queue, metrics) = mpsc::channel(1);
        let reader = PeriodicReader::builder(Queue(queue)).with_interval(METRICS_INTERVAL);
        let provider = SdkMeterProvider::builder().with_reader(reader.build());
        opentelemetry::global::set_meter_provider(provider.build());

        let collector = mesh.connect(Service::Collector);
        tokio::spawn(send_spans(self.spans, collector.clone()));
        tokio::spawn(send_metrics(metrics, collector));
    }
}

async fn send_spans(mut queue: mpsc::Receiver<SpanData>, collector: Channel) {
    let mut client = TraceServiceClient::new(collector);
    let mut was_heard = true;
    while let Some(first) = queue.recv().await {
        if queue.len() < MAX_BATCH_SPANS {
            sleep(LINGER).await;
        }
        let rest = std::iter::from_fn(|| queue.try_recv().ok());
        let batch = request(std::iter::once(first).chain(rest).take(MAX_BATCH_SPANS));
        let is_heard = deliver(&mut client, batch).await;
        if was_heard && !is_heard {
            tracing::warn!("the collector does not answer; spans are dropped until it does");
        }
        was_heard = is_heard;
    }
}

/// The collector fills in the resource, from the caller's certificate.
fn request(spans: impl Iterator<Item = SpanData>) -> ExportTraceServiceRequest {
    let scope = ScopeSpans {
        spans: spans.map(Into::into).collect(),
        ..Default::default()
    };
    ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans {
            scope_spans: vec![scope],
            ..Default::default()
        }],
    }
}

async fn deliver(
    client: &mut TraceServiceClient<Channel>,
    batch: ExportTraceServiceRequest,
) -> bool {
    for _ in 0..ATTEMPTS {
        if let Ok(Ok(_)) = timeout(EXPORT_TIMEOUT, client.export(batch.clone())).await {
            return true;
        }
        sleep(RETRY).await;
    }
    false
}

/// Totals are cumulative, so the next report makes up for one that is lost.
async fn send_metrics(mut queue: mpsc::Receiver<ExportMetricsServiceRequest>, collector: Channel) {
    let mut client = MetricsServiceClient::new(collector);
    while let Some(report) = queue.recv().await {
        let _ = timeout(EXPORT_TIMEOUT, client.export(report)).await;
    }
}

#[derive(Debug)]
pub(super) struct Queue<T>(mpsc::Sender<T>);

impl SpanProcessor for Queue<SpanData> {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, mut span: SpanData) {
        span.attributes
            .retain(|pair| !LOG_FIELDS.contains(&pair.key.as_str()));
        let mut keys = span.attributes.iter().map(|pair| pair.key.as_str());
        if !keys.any(|key| key == DISCARDED) {
            let _ = self.0.try_send(span);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

impl PushMetricExporter for Queue<ExportMetricsServiceRequest> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let _ = self.0.try_send(metrics.into());
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        Temporality::Cumulative
    }
}
