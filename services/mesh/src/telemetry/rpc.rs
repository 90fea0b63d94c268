//! The span of a gRPC call, and how its trace travels with it.

use std::sync::LazyLock;
use std::time::Instant;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Histogram;
use tonic::body::Body;
use tonic::service::Interceptor;
use tonic::{Code, Request, Status};
use tracing::field::Empty;
use tracing::{Instrument, Span};

use super::TRACEPARENT;

const BAGGAGE: &str = "baggage";
const SESSION_BAGGAGE: &str = "session.id=";
/// Long polls and upkeep, which would crowd out everything else.
const NEVER_TRACED: [&str; 5] = ["Advance", "Check", "Drain", "Export", "Watch"];
/// Traced only as a step of something larger, so that looking leaves no traces to look at.
const READS: [&str; 6] = [
    "Get",
    "List",
    "Read",
    "Search",
    "ServerReflection",
    "Verify",
];
const STATUS_CODE: &str = "rpc.response.status_code";
const CODE_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

static DURATION: LazyLock<Histogram<f64>> =
    LazyLock::new(|| super::seconds("rpc.server.call.duration"));

/// The span of one served call, in its caller's trace. Only for callers that have authenticated:
/// a sandbox must never pick its trace.
pub fn rpc_span(path: &str, headers: &HeaderMap) -> Span {
    let method = path.trim_start_matches('/');
    let name = method.rsplit('/').next().unwrap_or_default();
    let is_among = |verbs: &[&str]| verbs.iter().any(|verb| name.starts_with(verb));
    let parent = header(headers, TRACEPARENT);
    if is_among(&NEVER_TRACED) || (is_among(&READS) && parent.is_none()) {
        return Span::none();
    }
    let span = tracing::info_span!(
        parent: None,
        "rpc",
        otel.name = method,
        otel.kind = "server",
        rpc.system.name = "grpc",
        rpc.method = method,
        trace_id = Empty,
    );
    super::follow(&span, parent.unwrap_or_default());
    span.record("trace_id", super::trace_id_of(&span));
    span
}

/// Takes the session that a member of the mesh says its call is about.
pub(crate) fn adopt_session(span: &Span, headers: &HeaderMap) {
    let session = header(headers, BAGGAGE).and_then(|item| item.strip_prefix(SESSION_BAGGAGE));
    if let Some(session) = session {
        super::set_session(span, session);
    }
}

/// Serves a call in its [`rpc_span`], which ends with the reply's last frame and takes its status.
pub fn traced<E: 'static>(
    span: Span,
    path: &str,
    reply: impl Future<Output = Result<Response<Body>, E>> + Send + 'static,
) -> BoxFuture<'static, Result<Response<Body>, E>> {
    if span.is_none() {
        return reply.boxed();
    }
    let mut call = Call {
        span: span.clone(),
        method: path.trim_start_matches('/').to_owned(),
        began: Instant::now(),
        code: Code::Cancelled,
    };
    Box::pin(async move {
        let (head, body) = reply.instrument(span).await?.into_parts();
        call.note_status(&head.headers);
        let body = body.map_frame(move |frame| {
            if let Some(trailers) = frame.trailers_ref() {
                call.note_status(trailers);
            }
            frame
        });
        Ok(Response::from_parts(head, Body::new(body)))
    })
}

/// A call in progress. Dropping it ends its span.
struct Call {
    span: Span,
    method: String,
    began: Instant,
    code: Code,
}

impl Call {
    fn note_status(&mut self, headers: &HeaderMap) {
        if let Some(code) = headers.get(Status::GRPC_STATUS) {
            self.code = Code::from_bytes(code.as_bytes());
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let status = CODE_NAMES[self.code as usize];
        super::set(&self.span, STATUS_CODE, status);
        // By the conventions, a server that refuses a call has not failed.
        if matches!(
            self.code,
            Code::Unknown
                | Code::DeadlineExceeded
                | Code::Unimplemented
                | Code::Internal
                | Code::Unavailable
                | Code::DataLoss
        ) {
            super::fail(&self.span, status);
        }
        super::end(&self.span);
        let attributes = [
            KeyValue::new("rpc.system.name", "grpc"),
            KeyValue::new("rpc.method", std::mem::take(&mut self.method)),
            KeyValue::new(STATUS_CODE, status),
        ];
        DURATION.record(self.began.elapsed().as_secs_f64(), &attributes);
    }
}

/// Adds the current trace and session to each outgoing call.
#[derive(Clone, Copy, Debug)]
pub struct Propagate;

impl Interceptor for Propagate {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let span = Span::current();
        let parent = Some(super::traceparent(&span)).filter(|parent| !parent.is_empty());
        let baggage = super::session_of(&span).map(|id| format!("{SESSION_BAGGAGE}{id}"));
        for (name, value) in [(TRACEPARENT, parent), (BAGGAGE, baggage)] {
            if let Some(value) = value.and_then(|value| value.parse().ok()) {
                request.metadata_mut().insert(name, value);
            }
        }
        Ok(request)
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
