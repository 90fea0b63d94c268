//! A span for a path on which microseconds count.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::SystemTime;

use opentelemetry::global::{self, BoxedSpan, BoxedTracer};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use super::{DISCARDED, SCOPE, TRACEPARENT};

static TRACER: LazyLock<BoxedTracer> = LazyLock::new(|| global::tracer(SCOPE));

/// Unlike a span of `tracing`, it is never the current one, and it can be filled in after its end.
pub struct PlainSpan(BoxedSpan);

impl PlainSpan {
    /// A call to the outside, in a new trace unless it has a parent. That must never come from a
    /// sandbox.
    pub fn client(traceparent: Option<&str>) -> Self {
        let parent = traceparent.map(super::context_of).unwrap_or_default();
        let builder = SpanBuilder::from_name("").with_kind(SpanKind::Client);
        Self(builder.start_with_context(&*TRACER, &parent))
    }

    /// As [`super::trace_id`].
    pub fn trace_id(&self) -> String {
        let span = Some(self.0.span_context()).filter(|span| span.is_valid());
        span.map_or_else(String::new, |span| span.trace_id().to_string())
    }

    /// As [`super::traceparent`].
    pub fn traceparent(&self) -> String {
        let context = Context::new().with_remote_span_context(self.0.span_context().clone());
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&context, &mut carrier);
        carrier.remove(TRACEPARENT).unwrap_or_default()
    }

    /// It must be no part of a prompt, a body or a secret.
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.set_attribute(KeyValue::new(key, value));
    }

    /// `kind` is a short code, never a message.
    pub fn fail(&mut self, kind: impl Into<Value>) {
        self.set("error.type", kind);
        self.0.set_status(Status::error(""));
    }

    pub fn export(mut self, name: String, ended: SystemTime) {
        self.0.update_name(name);
        self.0.end_with_timestamp(ended);
    }

    pub fn discard(mut self) {
        self.set(DISCARDED, true);
    }
}
