//! The span and the metrics of a request. Of all that a sandbox sends, they take only the method,
//! the origin, the path and the model's name.
//!
//! They are made after the request has ended, many at a time, so that it does not wait for them.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use bulkhead_grants::{Api, GrantId, GroupName, Method, SessionId, text};
use bulkhead_mesh::telemetry::metrics::{Counter, Histogram};
use bulkhead_mesh::telemetry::{self, KeyValue, PlainSpan};
use bulkhead_model::Spent;
use http::StatusCode;
use tokio::sync::mpsc;

use crate::audit::Subject;
use crate::refusal::Refusal;
use crate::usage::MAX_CALL_TOKENS;

const MAX_URL_CHARS: usize = 400;
const MAX_MODEL_CHARS: usize = 100;
const MAX_WAITING: usize = 1024;
/// How long a report waits for others.
const LINGER: Duration = Duration::from_millis(50);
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

pub struct Reports(mpsc::Sender<Report>);

impl Reports {
    pub fn start() -> Self {
        let (sender, mut waiting) = mpsc::channel(MAX_WAITING);
        tokio::spawn(async move {
            while let Some(first) = waiting.recv().await {
                tokio::time::sleep(LINGER).await;
                let rest = std::iter::from_fn(|| waiting.try_recv().ok());
                let batch = std::iter::once(first).chain(rest).take(MAX_WAITING);
                batch.for_each(Report::publish);
            }
        });
        Self(sender)
    }

    pub fn send(&self, report: Report) {
        if let Err(unsent) = self.0.try_send(report) {
            unsent.into_inner().publish();
        }
    }
}

/// A request that has ended.
pub struct Report {
    pub span: PlainSpan,
    pub group: GroupName,
    pub session: SessionId,
    pub facts: Facts,
    pub ended: (Instant, SystemTime),
}

#[derive(Default)]
pub struct Facts {
    /// A CONNECT that the proxy answers itself has none. The requests inside it do.
    judged: Option<(Verdict, Subject)>,
    /// Set for a call that spends tokens.
    pub model: Option<(Api, String)>,
    pub grant: Option<GrantId>,
    pub sent: Option<Instant>,
    pub status: Option<StatusCode>,
    pub first_chunk: Option<Instant>,
    pub refused_by: Option<&'static str>,
    pub charged: Option<(String, Spent)>,
    pub is_discarded: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    Blocked,
    Failed,
}

/// Counted at once, as a refusal may have no request.
pub fn count_refusal(group: &GroupName, refusal: &Refusal) {
    let verdict = KeyValue::new(VERDICT, Verdict::of(refusal).name());
    let rule = KeyValue::new("error.type", refusal.rule);
    VERDICTS.add(1, &[verdict, group_attribute(group), rule]);
}

impl Report {
    fn publish(mut self) {
        let Some((verdict, subject)) = self.facts.judged.take() else {
            return self.span.discard();
        };
        if verdict == Verdict::Allowed {
            let verdict = KeyValue::new(VERDICT, verdict.name());
            VERDICTS.add(1, &[verdict, group_attribute(&self.group)]);
        }
        let mut name = self.describe_request(&subject);
        self.describe_outcome(verdict);
        if let Some((api, model)) = self.facts.model.take() {
            let model = text::excerpt(&model, MAX_MODEL_CHARS);
            self.describe_call(api, &model);
            name = format!("chat {model}");
        }
        if let (Some(api), Some((model, spent))) = (subject.api, self.facts.charged.take()) {
            self.describe_usage(api, &text::excerpt(&model, MAX_MODEL_CHARS), spent);
        }
        if self.facts.is_discarded {
            return self.span.discard();
        }
        self.span.export(name, self.ended.1);
    }

    /// Returns a name for the span.
    fn describe_request(&mut self, subject: &Subject) -> String {
        let (span, method) = (&mut self.span, subject.method.as_str());
        let is_known = method.parse::<Method>().is_ok() || subject.method == http::Method::CONNECT;
        let (method, name) = if is_known {
            (method, method)
        } else {
            ("_OTHER", "HTTP")
        };
        span.set(GROUP, self.group.to_string());
        span.set(telemetry::SESSION_ID, self.session.to_string());
        span.set("http.request.method", method.to_owned());
        let Some(origin) = &subject.origin else {
            return name.to_owned();
        };
        let url = format!("{origin}{}", subject.path);
        span.set("url.full", text::excerpt(&url, MAX_URL_CHARS));
        span.set("server.address", origin.host.to_string());
        span.set("server.port", i64::from(origin.port));
        format!("{name} {}", origin.host)
    }

    fn describe_outcome(&mut self, verdict: Verdict) {
        let (span, facts) = (&mut self.span, &self.facts);
        span.set(VERDICT, verdict.name());
        if let Some(grant) = &facts.grant {
            span.set("bulkhead.grant.id", grant.to_string());
        }
        let status = facts.status.map(|status| i64::from(status.as_u16()));
        if let Some(status) = status {
            span.set("http.response.status_code", status);
        }
        match (facts.refused_by, status) {
            (Some(rule), _) => span.fail(rule),
            (None, Some(status @ 400..)) => span.fail(status.to_string()),
            (None, Some(_)) => {}
            (None, None) => span.fail("sandbox_hung_up"),
        }
    }

    fn describe_call(&mut self, api: Api, model: &str) {
        for (key, value) in gen_ai(api, model) {
            self.span.set(key, value);
        }
        let Some(sent) = self.facts.sent else { return };
        let attributes = self.model_attributes(api, model);
        CALL_DURATION.record((self.ended.0 - sent).as_secs_f64(), &attributes);
        if let Some(heard) = self.facts.first_chunk {
            let seconds = (heard - sent).as_secs_f64();
            FIRST_CHUNK.record(seconds, &attributes);
            (self.span).set("gen_ai.response.time_to_first_chunk", seconds);
        }
    }

    fn describe_usage(&mut self, api: Api, model: &str, spent: Spent) {
        for (kind, key, tokens) in [
            ("input", "gen_ai.usage.input_tokens", spent.input_tokens),
            ("output", "gen_ai.usage.output_tokens", spent.output_tokens),
        ] {
            let tokens = tokens.min(MAX_CALL_TOKENS);
            self.span.set(key, tokens.cast_signed());
            let mut attributes = self.model_attributes(api, model);
            attributes.push(KeyValue::new("gen_ai.token.type", kind));
            TOKENS.record(tokens, &attributes);
        }
    }

    fn model_attributes(&self, api: Api, model: &str) -> Vec<KeyValue> {
        let attributes = gen_ai(api, model).map(|(key, value)| KeyValue::new(key, value));
        let group = group_attribute(&self.group);
        attributes.into_iter().chain([group]).collect()
    }
}

impl Facts {
    /// The first verdict stands.
    pub fn judge(&mut self, verdict: Verdict, subject: &Subject) {
        self.judged
            .get_or_insert_with(|| (verdict, subject.clone()));
    }
}

impl Verdict {
    pub fn of(refusal: &Refusal) -> Self {
        if refusal.is_verdict() {
            Self::Blocked
        } else {
            Self::Failed
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Blocked => "blocked",
            Self::Failed => "failed",
        }
    }
}

fn group_attribute(group: &GroupName) -> KeyValue {
    KeyValue::new(GROUP, group.to_string())
}

fn gen_ai(api: Api, model: &str) -> [(&'static str, String); 3] {
    [
        ("gen_ai.operation.name", "chat".to_owned()),
        ("gen_ai.provider.name", api.to_string()),
        ("gen_ai.request.model", model.to_owned()),
    ]
}
