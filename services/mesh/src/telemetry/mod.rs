//! JSON logs, spans and metrics, and W3C trace context from one service to the next.

mod export;
mod plain;
mod rpc;

use std::collections::HashMap;

use opentelemetry::metrics::{Histogram, Meter};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, Registry};

pub use self::export::Exporter;
pub use self::plain::PlainSpan;
pub(crate) use self::rpc::adopt_session;
pub use self::rpc::{Propagate, rpc_span, traced};
pub use opentelemetry::{KeyValue, metrics};

/// The attribute that holds a session's id.
pub const SESSION_ID: &str = "session.id";
const TRACEPARENT: &str = "traceparent";
const SCOPE: &str = "bulkhead";
/// Marks a span that is not to be exported.
const DISCARDED: &str = "bulkhead.discarded";
const SECONDS: [f64; 15] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0,
];

/// Logs to stderr, a JSON object a line. `BULKHEAD_LOG` sets the filter. Spans go nowhere until
/// the result is started.
pub fn init() -> Exporter {
    let (queue, exporter) = export::queue();
    // No caller can hide its calls by marking its trace as unsampled.
    let provider = SdkTracerProvider::builder()
        .with_sampler(Sampler::AlwaysOn)
        .with_span_processor(queue)
        .build();
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("BULKHEAD_LOG")
        .from_env_lossy();
    let logs = tracing_subscriber::fmt::layer()
        .json()
        .flatten_event(true)
        .with_span_list(false);
    // Filtered apart from the logs, so that a quiet log costs no audit record its trace id, and
    // so that no log line becomes part of a span.
    let only_spans = filter_fn(|item| item.is_span() && *item.level() <= Level::INFO);
    let traces = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer(SCOPE))
        .with_location(false)
        .with_target(false)
        .with_threads(false)
        .with_tracked_inactivity(false)
        .with_filter(only_spans.with_max_level_hint(LevelFilter::INFO));
    // Tests run several services in one process; the first to arrive sets this up for all.
    let subscriber = tracing_subscriber::registry()
        .with(traces)
        .with(logs.with_writer(std::io::stderr).with_filter(filter));
    if subscriber.try_init().is_ok() {
        opentelemetry::global::set_tracer_provider(provider);
    }
    exporter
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

/// A span's place in its trace, from which later work can [`follow`]. Empty outside a trace.
pub fn traceparent(span: &Span) -> String {
    let mut carrier = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut carrier);
    carrier.remove(TRACEPARENT).unwrap_or_default()
}

/// Makes a new span the child of another, if that is a valid `traceparent`. It must never come
/// from a sandbox.
pub fn follow(span: &Span, traceparent: &str) {
    let parent = context_of(traceparent);
    if parent.span().span_context().is_valid() {
        let _ = span.set_parent(parent);
    }
}

fn context_of(traceparent: &str) -> opentelemetry::Context {
    let carrier = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
    TraceContextPropagator::new().extract_with_context(&opentelemetry::Context::new(), &carrier)
}

/// It must be no part of a prompt, a body or a secret.
pub fn set(span: &Span, key: &'static str, value: impl Into<opentelemetry::Value>) {
    span.set_attribute(key, value);
}

/// Names the session that a span is about. Mesh calls made within it carry the name on.
pub fn set_session(span: &Span, session: &str) {
    span.with_subscriber(|(id, dispatch)| {
        let stored = dispatch.downcast_ref::<Registry>()?.span(id)?;
        let mut extensions = stored.extensions_mut();
        extensions.replace(SessionLabel(session.to_owned()))
    });
    set(span, SESSION_ID, session.to_owned());
}

/// The session that this span or the nearest one around it is about.
fn session_of(span: &Span) -> Option<String> {
    let session = span.with_subscriber(|(id, dispatch)| {
        let mut scope = dispatch.downcast_ref::<Registry>()?.span(id)?.scope();
        scope.find_map(|span| Some(span.extensions().get::<SessionLabel>()?.0.clone()))
    });
    session.flatten()
}

struct SessionLabel(String);

/// `kind` is a short code, never a message.
pub fn fail(span: &Span, kind: impl Into<opentelemetry::Value>) {
    set(span, "error.type", kind);
    span.set_status(opentelemetry::trace::Status::error(""));
}

/// Ends a span now. Otherwise it ends when it was last left, and is exported only once every task
/// that was spawned in it has ended.
pub fn end(span: &Span) {
    span.context().span().end();
}

/// Keeps a span from being exported.
pub fn discard(span: &Span) {
    set(span, DISCARDED, true);
}

/// Makes instruments. One that is made before the [`Exporter`] starts records nothing.
pub fn meter() -> Meter {
    opentelemetry::global::meter(SCOPE)
}

/// A histogram of durations.
pub fn seconds(name: &'static str) -> Histogram<f64> {
    let meter = meter();
    let histogram = meter.f64_histogram(name).with_unit("s");
    histogram.with_boundaries(SECONDS.to_vec()).build()
}
