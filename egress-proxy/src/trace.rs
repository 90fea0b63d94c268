//! What is noted of a request as it goes, for its [`Report`], and which trace it belongs to.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_enforcer::Event;
use bulkhead_grants::{Api, GrantId, Origin};
use bulkhead_mesh::telemetry::{self, PlainSpan};
use bulkhead_model::{Call, Spent};
use http::StatusCode;
use http::request::Parts;
use tracing::Span;

use crate::audit::Subject;
use crate::lock;
use crate::refusal::Refusal;
use crate::report::{Facts, Report, Verdict};
use crate::sessions::Session;

/// How many of a session's blocked requests are remembered, and for how long.
const MAX_BLOCKED: usize = 64;
const RETRY_WINDOW: Duration = Duration::from_secs(3600);

/// One request's span, which ends when the last clone is dropped.
#[derive(Clone)]
pub struct Trace(Arc<Shared>);

struct Shared {
    session: Arc<Session>,
    likeness: u64,
    /// Until it is reported.
    span: Option<PlainSpan>,
    facts: Mutex<Facts>,
}

impl Trace {
    /// Starts a new trace, unless the request repeats one that this session had blocked. No header
    /// is read: a sandbox never picks its trace.
    pub fn begin(session: &Arc<Session>, inside: Option<&Origin>, head: &Parts) -> Self {
        let mut likeness = DefaultHasher::new();
        (&head.method, inside, head.uri.authority(), head.uri.path()).hash(&mut likeness);
        let likeness = likeness.finish();
        let span = PlainSpan::client(lock(&session.blocked).traceparent(likeness));
        Self(Arc::new(Shared {
            session: session.clone(),
            likeness,
            span: Some(span),
            facts: Mutex::default(),
        }))
    }

    /// Puts an audit event in this trace.
    pub fn link(&self, event: Event) -> Event {
        let id = self.0.span.as_ref().map(PlainSpan::trace_id);
        event.trace(id.unwrap_or_default())
    }

    pub fn traceparent(&self) -> String {
        let traceparent = self.0.span.as_ref().map(PlainSpan::traceparent);
        traceparent.unwrap_or_default()
    }

    /// Makes a new span, and the mesh calls within it, a step of this request.
    pub fn adopt(&self, step: Span) -> Span {
        telemetry::follow(&step, &self.traceparent());
        telemetry::set_session(&step, self.0.session.id.as_str());
        step
    }

    pub fn calls_model(&self, api: Api, call: &Call) {
        let model = call.model().filter(|_| call.is_metered());
        self.facts().model = model.map(|model| (api, model.to_owned()));
    }

    /// The request is about to be sent.
    pub fn allowed(&self, subject: &Subject, grant: &GrantId) {
        lock(&self.0.session.blocked).forget(self.0.likeness);
        let mut facts = self.facts();
        facts.judge(Verdict::Allowed, subject);
        facts.grant = Some(grant.clone());
        facts.sent = Some(Instant::now());
    }

    /// This may come after it was allowed, even in the middle of its reply.
    pub fn refused(&self, subject: &Subject, refusal: &Refusal) {
        if refusal.proposal.is_some() {
            lock(&self.0.session.blocked).remember(self.0.likeness, self.traceparent());
        }
        let mut facts = self.facts();
        facts.judge(Verdict::of(refusal), subject);
        facts.refused_by = Some(refusal.rule);
    }

    pub fn answered(&self, status: StatusCode) {
        self.facts().status = Some(status);
    }

    /// Some of the reply's body has come.
    pub fn heard(&self) {
        self.facts().first_chunk.get_or_insert_with(Instant::now);
    }

    /// `model` is the name that the usage record has for it.
    pub fn charged(&self, model: &str, spent: Spent) {
        self.facts().charged = Some((model.to_owned(), spent));
    }

    pub fn discard(&self) {
        self.facts().is_discarded = true;
    }

    fn facts(&self) -> MutexGuard<'_, Facts> {
        lock(&self.0.facts)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Some(span) = self.span.take() else { return };
        self.session.proxy.reports.send(Report {
            span,
            group: self.session.group.clone(),
            session: self.session.id.clone(),
            facts: std::mem::take(&mut lock(&self.facts)),
            ended: (Instant::now(), SystemTime::now()),
        });
    }
}

/// The requests of one session that an approval could allow, oldest first.
#[derive(Default)]
pub struct Blocked(VecDeque<BlockedRequest>);

struct BlockedRequest {
    likeness: u64,
    traceparent: String,
    at: Instant,
}

impl Blocked {
    fn traceparent(&mut self, likeness: u64) -> Option<&str> {
        self.0.retain(|each| each.at.elapsed() < RETRY_WINDOW);
        let found = self.0.iter().find(|each| each.likeness == likeness)?;
        Some(&found.traceparent)
    }

    fn remember(&mut self, likeness: u64, traceparent: String) {
        if self.traceparent(likeness).is_some() {
            return;
        }
        if self.0.len() == MAX_BLOCKED {
            self.0.pop_front();
        }
        self.0.push_back(BlockedRequest {
            likeness,
            traceparent,
            at: Instant::now(),
        });
    }

    fn forget(&mut self, likeness: u64) {
        self.0.retain(|each| each.likeness != likeness);
    }
}
