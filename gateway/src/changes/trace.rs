//! One trace for each change, from the request that raised it to its effect.

use std::sync::Arc;

use bulkhead_grants::{Change, ChangeId, SessionId};
use bulkhead_mesh::telemetry;
use tracing::{Instrument, Span};

use super::{Changes, Raised};
use crate::error::Result;
use crate::store::Write;

const CHANGE_ID: &str = "bulkhead.change.id";

impl Changes {
    /// Holds a change for a session, if it may. Call [`Self::publish`] after the commit. `cause` is
    /// the `traceparent` of the refused request, if there was one.
    pub async fn raise(
        &self,
        write: &mut Write,
        session: &SessionId,
        change: Change,
        cause: &str,
    ) -> Result<Raised> {
        let span = tracing::info_span!(parent: None, "raise change");
        telemetry::follow(&span, cause);
        telemetry::set_session(&span, session.as_str());
        let raised = self.hold_for(write, session, change);
        let raised = raised.instrument(span.clone()).await;
        let (outcome, id) = match &raised {
            Ok(Raised::New(change)) => ("new", Some(change.id())),
            Ok(Raised::Repeated(id)) => ("repeated", Some(id)),
            Ok(Raised::InForce(id)) => ("in_force", Some(id)),
            Ok(Raised::Rejected(id)) => ("rejected", Some(id)),
            Ok(Raised::TooMany) => ("too_many", None),
            Err(_) => ("failed", None),
        };
        telemetry::set(&span, "bulkhead.change.outcome", outcome);
        if let Some(id) = id {
            telemetry::set(&span, CHANGE_ID, id.to_string());
        }
        raised
    }

    /// Does `work` in the trace in which a change, or its original, was proposed.
    pub async fn traced<T>(
        self: Arc<Self>,
        step: &'static str,
        id: ChangeId,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let origin = sqlx::query_as(
            "SELECT traceparent, raised_by FROM changes
             WHERE id = (SELECT original FROM changes WHERE id = ?)",
        );
        let origin = origin.bind(id.as_str());
        // No decision fails for the sake of its trace.
        let origin = origin.fetch_one(self.store.readers()).await;
        let (proposed, session): (String, Option<String>) = origin.unwrap_or_default();

        let span = tracing::info_span!("change", otel.name = step);
        telemetry::follow(&span, &proposed);
        for span in [&span, &Span::current()] {
            telemetry::set(span, CHANGE_ID, id.to_string());
            if let Some(session) = &session {
                telemetry::set_session(span, session);
            }
        }
        let result = work.instrument(span.clone()).await;
        if let Err(error) = &result {
            telemetry::fail(&span, format!("{:?}", error.code()));
        }
        telemetry::end(&span);
        result
    }
}

/// Where a change that is proposed now begins its trace.
pub(super) fn begin(id: &ChangeId) -> String {
    let span = Span::current();
    telemetry::set(&span, CHANGE_ID, id.to_string());
    telemetry::traceparent(&span)
}
