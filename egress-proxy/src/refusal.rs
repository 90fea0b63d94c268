//! Why a request went no further, and how the sandbox is told.

use std::fmt::Display;

use bulkhead_enforcer::LedgerError;
use bulkhead_grants::{Api, Rule, text};
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Response, StatusCode};

use crate::content::{self, Body};
use crate::journal::JournalError;

const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("Bulkhead [{rule}]: {message}")]
pub struct Refusal {
    pub status: StatusCode,
    /// A short code.
    pub rule: &'static str,
    /// The cause, then the remedy.
    pub message: String,
    /// The narrowest useful rule that would allow the request.
    pub proposal: Option<Box<Rule>>,
}

impl Refusal {
    /// Policy said no. The status is 403, the only one that agents neither retry nor hide.
    pub fn blocked(rule: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, rule, message)
    }

    /// A part of Bulkhead is not working, so nothing may leave.
    pub fn unavailable(rule: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, rule, message)
    }

    /// The request was allowed, but the server did not answer it.
    pub fn upstream(rule: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, rule, message)
    }

    pub fn new(status: StatusCode, rule: &'static str, message: impl Display) -> Self {
        Self {
            status,
            rule,
            message: text::excerpt(&message.to_string(), MAX_MESSAGE_CHARS),
            proposal: None,
        }
    }

    pub fn proposing(mut self, rule: Option<Rule>) -> Self {
        self.proposal = rule.filter(|rule| rule.validate().is_ok()).map(Box::new);
        self
    }

    /// Whether this is a verdict, which a retry cannot change, and not a fault.
    pub fn is_verdict(&self) -> bool {
        self.status.is_client_error()
    }

    /// In the provider's error shape for a model call, and otherwise as text, which git shows.
    pub fn into_response(self, api: Option<Api>) -> Response<Body> {
        let mut message = self.to_string();
        if self.proposal.is_some() {
            message += ". To allow it, an operator approves it from `bulkhead change pending`";
        }
        let (content_type, body) = match api {
            Some(api) => {
                let status = self.status.as_u16();
                let body = bulkhead_model::error_body(api, status, self.rule, &message);
                ("application/json", body)
            }
            None => ("text/plain; charset=utf-8", (message + "\n").into_bytes()),
        };
        let mut response = Response::new(content::full(body.into()));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert("x-bulkhead-rule", HeaderValue::from_static(self.rule));
        if self.is_verdict() {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

impl From<LedgerError> for Refusal {
    fn from(error: LedgerError) -> Self {
        Self::unavailable("grants_unavailable", error)
    }
}

impl From<JournalError> for Refusal {
    fn from(error: JournalError) -> Self {
        Self::unavailable("audit_unavailable", error)
    }
}
