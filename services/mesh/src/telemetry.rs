//! JSON logs, and W3C trace context from one service to the next.

use std::collections::HashMap;

use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tonic::service::Interceptor;
use tonic::{Request, Status};
use tracing::Span;
use tracing::field::Empty;
use tracing::level_filters::LevelFilter;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

use crate::Service;

const TRACEPARENT: &str = "traceparent";

/// Logs to stderr, a JSON object a line. `BULKHEAD_LOG` sets the filter.
pub fn init(service: Service) {
    let resource = Resource::builder_empty()
        .with_service_name(service.name())
        .build();
    let provider = SdkTracerProvider::builder().with_resource(resource).build();
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("BULKHEAD_LOG")
        .from_env_lossy();
    let logs = tracing_subscriber::fmt::layer()
        .json()
        .flatten_event(true)
        .with_span_list(false);
    // Filtered apart from the logs, so that a quiet log costs no audit record its trace id.
    let traces = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("bulkhead"))
        .with_filter(LevelFilter::INFO);
    // Tests run several services in one process; the first to arrive sets this up for all.
    let _ = tracing_subscriber::registry()
        .with(traces)
        .with(logs.with_writer(std::io::stderr).with_filter(filter))
        .try_init();
}

/// The span of one served call, in its caller's trace. Only for callers that have authenticated:
/// a sandbox must never pick its trace.
pub fn rpc_span(path: &str, headers: &HeaderMap) -> Span {
    let method = path.trim_start_matches('/');
    let span = tracing::info_span!(
        "rpc",
        otel.name = method,
        otel.kind = "server",
        rpc.system.name = "grpc",
        rpc.method = method,
        trace_id = Empty,
    );
    if let Some(parent) = headers
        .get(TRACEPARENT)
        .and_then(|value| value.to_str().ok())
    {
        let carrier = HashMap::from([(TRACEPARENT.to_owned(), parent.to_owned())]);
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
    span.record("trace_id", trace_id_of(&span));
    span
}

/// The current trace's id in hex, or nothing outside a trace.
pub fn trace_id() -> String {
    trace_id_of(&Span::current())
}

pub fn trace_id_of(span: &Span) -> String {
    let context = span.context();
    let span = context.span();
    let span = span.span_context();
    if span.is_valid() {
        span.trace_id().to_string()
    } else {
        String::new()
    }
}

/// Adds the current trace to each outgoing call.
#[derive(Clone, Copy, Debug)]
pub struct Propagate;

impl Interceptor for Propagate {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&Span::current().context(), &mut carrier);
        if let Some(parent) = carrier
            .get(TRACEPARENT)
            .and_then(|value| value.parse().ok())
        {
            request.metadata_mut().insert(TRACEPARENT, parent);
        }
        Ok(request)
    }
}
