//! What is kept of an export: bounded, and under its true sender's name.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_mesh::Service;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::metrics::v1::{ResourceMetrics, ScopeMetrics};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, Status};

const MAX_NAME_BYTES: usize = 128;
const MAX_ATTRIBUTES: usize = 32;
pub const MAX_VALUE_BYTES: usize = 512;
const TRACE_ID_BYTES: usize = 16;
const SPAN_ID_BYTES: usize = 8;
/// Only a resource may hold this, and only the collector writes resources.
const SERVICE_NAME: &str = "service.name";

/// The well-formed spans of an export.
pub fn spans(request: ExportTraceServiceRequest) -> Vec<Span> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    let now = u64::try_from(now.unwrap_or_default().as_nanos()).unwrap_or(u64::MAX);
    let resources = request.resource_spans.into_iter();
    let scopes = resources.flat_map(|resource| resource.scope_spans);
    let spans = scopes.flat_map(|scope| scope.spans);
    spans.filter_map(|each| span(each, now)).collect()
}

pub fn spans_from(service: Service, spans: Vec<Span>) -> ExportTraceServiceRequest {
    let scope = ScopeSpans {
        scope: Some(scope()),
        spans,
        ..Default::default()
    };
    ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans {
            resource: Some(resource(service)),
            scope_spans: vec![scope],
            ..Default::default()
        }],
    }
}

pub fn metrics_from(
    service: Service,
    request: ExportMetricsServiceRequest,
) -> ExportMetricsServiceRequest {
    let resources = request.resource_metrics.into_iter();
    let scopes = resources.flat_map(|resource| resource.scope_metrics);
    let scope = ScopeMetrics {
        scope: Some(scope()),
        metrics: scopes.flat_map(|scope| scope.metrics).collect(),
        ..Default::default()
    };
    ExportMetricsServiceRequest {
        resource_metrics: vec![ResourceMetrics {
            resource: Some(resource(service)),
            scope_metrics: vec![scope],
            ..Default::default()
        }],
    }
}

/// Built afresh, which leaves behind events, links and the status's message.
fn span(span: Span, now: u64) -> Option<Span> {
    let is_sound = span.trace_id.len() == TRACE_ID_BYTES
        && span.span_id.len() == SPAN_ID_BYTES
        && [0, SPAN_ID_BYTES].contains(&span.parent_span_id.len());
    // A span from the future would never age out of the window.
    let start = span.start_time_unix_nano.min(now);
    let mut keys = HashSet::new();
    let attributes = span.attributes.into_iter().filter_map(attribute);
    let attributes = attributes.filter(|pair| keys.insert(pair.key.clone()));
    is_sound.then(|| Span {
        trace_id: span.trace_id,
        span_id: span.span_id,
        parent_span_id: span.parent_span_id,
        flags: span.flags,
        name: cut(span.name, MAX_NAME_BYTES),
        kind: span.kind,
        start_time_unix_nano: start,
        end_time_unix_nano: span.end_time_unix_nano.clamp(start, now),
        attributes: attributes.take(MAX_ATTRIBUTES).collect(),
        status: span.status.map(|status| Status {
            code: status.code,
            ..Default::default()
        }),
        ..Default::default()
    })
}

fn attribute(pair: KeyValue) -> Option<KeyValue> {
    let value = match pair.value?.value? {
        Value::StringValue(text) => Value::StringValue(cut(text, MAX_VALUE_BYTES)),
        value @ (Value::BoolValue(_) | Value::IntValue(_) | Value::DoubleValue(_)) => value,
        _ => return None,
    };
    (pair.key != SERVICE_NAME).then(|| key_value(cut(pair.key, MAX_NAME_BYTES), value))
}

fn resource(service: Service) -> Resource {
    let attributes = [
        (SERVICE_NAME, service.name()),
        ("service.namespace", "bulkhead"),
        ("service.version", env!("CARGO_PKG_VERSION")),
    ];
    let pair = |(key, text): (&str, &str)| key_value(key.into(), Value::StringValue(text.into()));
    Resource {
        attributes: attributes.map(pair).into(),
        ..Default::default()
    }
}

fn scope() -> InstrumentationScope {
    InstrumentationScope {
        name: "bulkhead".to_owned(),
        ..Default::default()
    }
}

fn key_value(key: String, value: Value) -> KeyValue {
    KeyValue {
        key,
        value: Some(AnyValue { value: Some(value) }),
        ..Default::default()
    }
}

fn cut(mut text: String, max_bytes: usize) -> String {
    text.truncate(text.floor_char_boundary(max_bytes));
    text
}
