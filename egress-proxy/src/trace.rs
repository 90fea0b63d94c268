//! The span and the metrics of a request. Of all that a sandbox sends, they take only the method,
//! the origin, the path and the model's name.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bulkhead_grants::{Api, GrantId, Method, Origin, text};
use bulkhead_mesh::telemetry::metrics::{Counter, Histogram};
use bulkhead_mesh::telemetry::{self, KeyValue};
use bulkhead_model::{Call, Spent};
use bytes::Bytes;
use http::Response;
use http::request::Parts;
use http_body::{Body as HttpBody, Frame, SizeHint};
use tracing::Span;

use crate::audit::Subject;
use crate::content::Body;
use crate::lock;
use crate::refusal::Refusal;
use crate::sessions::Session;

const MAX_URL_CHARS: usize = 400;
const MAX_MODEL_CHARS: usize = 100;
/// How many of a session's blocked requests are remembered, and for how long.
const MAX_BLOCKED: usize = 64;
const RETRY_WINDOW: Duration = Duration::from_secs(3600);
const GROUP: &str = "bulkhead.group";
const VERDICT: &str = "bulkhead.verdict";

static VERDICTS: LazyLock<Counter<u64>> = LazyLock::new(|| {
    let meter = telemetry::meter();
    let counter = meter.u64_counter("bulkhead.egress.verdicts");
    counter.with_unit("{request}").build()
});
static TOKENS: LazyLock<Histogram<u64>> = LazyLock::new(|| {
    let (meter, bounds) = (telemetry::meter(), (0..14).map(|power| 4_f64.powi(power)));
    let histogram = meter.u64_histogram("gen_ai.client.token.usage");
    let histogram = histogram.with_boundaries(bounds.collect());
    histogram.with_unit("{token}").build()
});
static CALL_DURATION: LazyLock<Histogram<f64>> =
    LazyLock::new(|| telemetry::seconds("gen_ai.client.operation.duration"));
static FIRST_CHUNK: LazyLock<Histogram<f64>> =
    LazyLock::new(|| telemetry::seconds("gen_ai.client.operation.time_to_first_chunk"));

/// The requests of one session that an approval could allow, oldest first.
#[derive(Default)]
pub struct Blocked(VecDeque<BlockedRequest>);

struct BlockedRequest {
    likeness: u64,
    traceparent: String,
    at: Instant,
}

/// One request's span. Dropping it ends the span.
pub struct Trace {
    pub span: Span,
    session: Arc<Session>,
    likeness: u64,
    /// Set for a call that spends tokens.
    model: Option<(Api, String)>,
    judged: bool,
    sent: Option<Instant>,
    answered: bool,
}

impl Trace {
    /// Starts a new trace, unless the request repeats one that this session had blocked. No header
    /// is read: a sandbox never picks its trace.
    pub fn begin(session: &Arc<Session>, inside: Option<&Origin>, head: &Parts) -> Self {
        let span = tracing::info_span!(
            parent: None,
            "egress",
            otel.kind = "client",
            bulkhead.group = %session.group,
            session = %session.id,
        );
        let mut likeness = DefaultHasher::new();
        (&head.method, inside, head.uri.authority(), head.uri.path()).hash(&mut likeness);
        let likeness = likeness.finish();
        if let Some(blocked) = lock(&session.blocked).find(likeness) {
            telemetry::follow(&span, &blocked.traceparent);
        }
        telemetry::set_session(&span, session.id.as_str());
        Self {
            span,
            session: session.clone(),
            likeness,
            model: None,
            judged: false,
            sent: None,
            answered: false,
        }
    }

    pub fn calls_model(&mut self, api: Api, call: &Call) {
        let model = call.model().filter(|_| call.is_metered());
        self.model = model.map(|model| (api, text::excerpt(model, MAX_MODEL_CHARS)));
    }

    /// The request is about to be sent.
    pub fn allowed(&mut self, subject: &Subject, grant: &GrantId) {
        self.describe(subject, "allowed");
        telemetry::set(&self.span, "bulkhead.grant.id", grant.to_string());
        let attributes = [KeyValue::new(VERDICT, "allowed"), group(&self.session)];
        VERDICTS.add(1, &attributes);
        let mut blocked = lock(&self.session.blocked);
        blocked.0.retain(|each| each.likeness != self.likeness);
        self.sent = Some(Instant::now());
    }

    pub fn refused(&mut self, subject: &Subject, refusal: &Refusal) {
        self.describe(subject, verdict(refusal));
        if refusal.proposal.is_some() {
            lock(&self.session.blocked).remember(self.likeness, &self.span);
        }
    }

    /// Keeps the span open, and current, for as long as the reply lasts.
    pub fn answer(mut self, response: Response<Body>) -> Response<Body> {
        self.answered = true;
        let status = response.status().as_u16();
        telemetry::set(&self.span, "http.response.status_code", i64::from(status));
        if status >= 400 {
            telemetry::fail(&self.span, status.to_string());
        }
        response.map(|body| {
            Body::new(Traced {
                body,
                has_begun: false,
                trace: self,
            })
        })
    }

    fn describe(&mut self, subject: &Subject, verdict: &'static str) {
        if std::mem::replace(&mut self.judged, true) {
            return;
        }
        let span = &self.span;
        let known = subject.method.as_str().parse::<Method>().is_ok();
        let known = known || subject.method == http::Method::CONNECT;
        let method = if known {
            subject.method.as_str()
        } else {
            "_OTHER"
        };
        let mut name = if known { method } else { "HTTP" }.to_owned();
        telemetry::set(span, VERDICT, verdict);
        telemetry::set(span, "http.request.method", method.to_owned());
        if let Some(origin) = &subject.origin {
            let url = text::excerpt(&format!("{origin}{}", subject.path), MAX_URL_CHARS);
            telemetry::set(span, "url.full", url);
            telemetry::set(span, "server.address", origin.host.to_string());
            telemetry::set(span, "server.port", i64::from(origin.port));
            name += &format!(" {}", origin.host);
        }
        if let Some((api, model)) = &self.model {
            for (key, value) in gen_ai(*api, model) {
                telemetry::set(span, key, value);
            }
            name = format!("chat {model}");
        }
        telemetry::rename(span, name);
    }

    /// For a model call that was sent, measures the time since.
    fn measure(&self, histogram: &Histogram<f64>) -> Option<f64> {
        let (seconds, (api, model)) = (self.sent?.elapsed().as_secs_f64(), self.model.as_ref()?);
        histogram.record(seconds, &model_attributes(&self.session, *api, model));
        Some(seconds)
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        // A CONNECT that the proxy answers itself has no verdict. The requests inside it do.
        if !self.judged {
            telemetry::discard(&self.span);
        } else if !self.answered {
            telemetry::fail(&self.span, "sandbox_hung_up");
        }
        self.measure(&CALL_DURATION);
        telemetry::end(&self.span);
    }
}

/// Counts a refusal, which may come in the middle of a reply, and fails the current span.
pub fn note_refusal(session: &Session, refusal: &Refusal) {
    telemetry::fail(&Span::current(), refusal.rule);
    let rule = KeyValue::new("error.type", refusal.rule);
    let verdict = KeyValue::new(VERDICT, verdict(refusal));
    VERDICTS.add(1, &[verdict, group(session), rule]);
}

/// Counts what the current span's call was charged.
pub fn note_usage(session: &Session, api: Api, model: &str, spent: Spent) {
    let model = text::excerpt(model, MAX_MODEL_CHARS);
    for (kind, key, tokens) in [
        ("input", "gen_ai.usage.input_tokens", spent.input_tokens),
        ("output", "gen_ai.usage.output_tokens", spent.output_tokens),
    ] {
        let tokens = tokens.min(crate::usage::MAX_CALL_TOKENS);
        telemetry::set(&Span::current(), key, tokens.cast_signed());
        let mut attributes = model_attributes(session, api, &model);
        attributes.push(KeyValue::new("gen_ai.token.type", kind));
        TOKENS.record(tokens, &attributes);
    }
}

impl Blocked {
    fn find(&mut self, likeness: u64) -> Option<&BlockedRequest> {
        self.0.retain(|each| each.at.elapsed() < RETRY_WINDOW);
        self.0.iter().find(|each| each.likeness == likeness)
    }

    fn remember(&mut self, likeness: u64, span: &Span) {
        if self.find(likeness).is_some() {
            return;
        }
        if self.0.len() == MAX_BLOCKED {
            self.0.pop_front();
        }
        self.0.push_back(BlockedRequest {
            likeness,
            traceparent: telemetry::traceparent(span),
            at: Instant::now(),
        });
    }
}

struct Traced {
    body: Body,
    has_begun: bool,
    trace: Trace,
}

impl HttpBody for Traced {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self {
            body,
            has_begun,
            trace,
        } = self.get_mut();
        let frame = trace.span.in_scope(|| Pin::new(body).poll_frame(context));
        if matches!(frame, Poll::Ready(Some(Ok(_))))
            && !std::mem::replace(has_begun, true)
            && let Some(seconds) = trace.measure(&FIRST_CHUNK)
        {
            telemetry::set(&trace.span, "gen_ai.response.time_to_first_chunk", seconds);
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Traced {
    /// Dropping a reply settles its charge, which belongs in the span.
    fn drop(&mut self) {
        let _entered = self.trace.span.enter();
        self.body = Body::default();
    }
}

fn verdict(refusal: &Refusal) -> &'static str {
    if refusal.is_verdict() {
        "blocked"
    } else {
        "failed"
    }
}

fn group(session: &Session) -> KeyValue {
    KeyValue::new(GROUP, session.group.to_string())
}

fn gen_ai(api: Api, model: &str) -> [(&'static str, String); 3] {
    [
        ("gen_ai.operation.name", "chat".to_owned()),
        ("gen_ai.provider.name", api.to_string()),
        ("gen_ai.request.model", model.to_owned()),
    ]
}

fn model_attributes(session: &Session, api: Api, model: &str) -> Vec<KeyValue> {
    let attributes = gen_ai(api, model).map(|(key, value)| KeyValue::new(key, value));
    attributes.into_iter().chain([group(session)]).collect()
}
