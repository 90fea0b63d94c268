//! The audit events of a request, and the bound on how many refusals one session can record.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use bulkhead_enforcer::Event;
use bulkhead_grants::{Api, Origin, text};
use http::Method;

use crate::refusal::Refusal;
use crate::sessions::Session;
use crate::trace::Trace;
use crate::{lock, report};

const WINDOW: Duration = Duration::from_secs(600);
const MAX_REFUSALS: u32 = 200;
/// Of one rule, origin and proposal, so that a retry loop cannot crowd out a new refusal.
const MAX_REPEATS: u32 = 20;
const MAX_PATH_CHARS: usize = 512;

/// What is known so far about a request.
#[derive(Clone, Default)]
pub struct Subject {
    pub method: Method,
    pub origin: Option<Origin>,
    /// Never with the query.
    pub path: String,
    /// Set for a model call.
    pub api: Option<Api>,
}

impl Session {
    pub fn event(&self, kind: &str) -> Event {
        Event::new(kind).group(&self.group).session(&self.id)
    }

    pub fn request_event(&self, kind: &str, subject: &Subject) -> Event {
        let origin = subject.origin.as_ref().map(Origin::to_string);
        self.event(kind)
            .detail("method", text::excerpt(subject.method.as_str(), 16))
            .detail("origin", origin.unwrap_or_default())
            .detail("path", text::excerpt(&subject.path, MAX_PATH_CHARS))
    }

    /// Records that a request was blocked or failed, unless the session has had its share.
    pub fn record_refusal(&self, subject: &Subject, refusal: &Refusal, trace: Option<&Trace>) {
        report::count_refusal(&self.group, refusal);
        if let Some(trace) = trace {
            trace.refused(subject, refusal);
        }
        let proposal = refusal.proposal.as_ref();
        let proposal = proposal.and_then(|rule| serde_json::to_string(rule).ok());
        let mut likeness = DefaultHasher::new();
        (refusal.rule, &subject.origin, &proposal).hash(&mut likeness);
        let Some(unrecorded) = lock(&self.refusals).admit(likeness.finish(), Instant::now()) else {
            return trace.into_iter().for_each(Trace::discard);
        };
        let kind = if refusal.is_verdict() {
            "request.blocked"
        } else {
            "request.failed"
        };
        let mut event = self
            .request_event(kind, subject)
            .detail("rule", refusal.rule)
            .detail("message", &refusal.message);
        if let Some(trace) = trace {
            event = trace.link(event);
        }
        if let Some(proposal) = proposal {
            let traceparent = trace.map(Trace::traceparent).unwrap_or_default();
            event = event.detail("proposal", proposal);
            event = event.detail("traceparent", traceparent);
        }
        if unrecorded > 0 {
            event = event.detail("unrecorded", unrecorded);
        }
        if let Err(error) = self.proxy.journal.record(event) {
            let (session, rule) = (&self.id, refusal.rule);
            return tracing::error!(%session, rule, "a refusal went unrecorded: {error}");
        }
        if refusal.proposal.is_some() {
            // At once, as someone may be waiting to approve it.
            drop(self.proxy.journal.fold());
        }
    }
}

#[derive(Default)]
pub struct RefusalQuota {
    window_start: Option<Instant>,
    recorded: u32,
    repeats: HashMap<u64, u32>,
    unrecorded: u64,
}

impl RefusalQuota {
    /// If this refusal may be recorded, how many were left out since the last one that was.
    fn admit(&mut self, likeness: u64, now: Instant) -> Option<u64> {
        if self.window_start.is_none_or(|start| now - start >= WINDOW) {
            (self.window_start, self.recorded) = (Some(now), 0);
            self.repeats.clear();
        }
        if self.recorded >= MAX_REFUSALS || self.repeats.get(&likeness) >= Some(&MAX_REPEATS) {
            self.unrecorded += 1;
            return None;
        }
        self.recorded += 1;
        *self.repeats.entry(likeness).or_default() += 1;
        Some(std::mem::take(&mut self.unrecorded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_distinct_refusals_is_counted_but_not_recorded() {
        let (mut quota, now) = (RefusalQuota::default(), Instant::now());
        let recorded = (0..1000).filter_map(|likeness| quota.admit(likeness, now));
        assert_eq!(recorded.count(), 200);
        assert_eq!(quota.admit(0, now + WINDOW), Some(800));
    }
}
