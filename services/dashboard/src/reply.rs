//! All that the API sends: JSON in which every string is escaped.

use std::error::Error as _;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bulkhead_grants::Invalid;
use bulkhead_grants::text::{escape, excerpt};
use serde_json::{Value, json};
use tonic::{Code, Status};

const MAX_ERROR_CHARS: usize = 2000;

pub type Result<T = Reply> = std::result::Result<T, Error>;

/// Escaping here, and not field by field, means that no new field can be forgotten.
pub struct Reply(pub Value);

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        Json(escaped(self.0)).into_response()
    }
}

fn escaped(value: Value) -> Value {
    match value {
        Value::String(text) => escape(&text).into(),
        Value::Array(items) => items.into_iter().map(escaped).collect(),
        Value::Object(fields) => {
            let field = |(name, value): (String, _)| (escape(&name).into_owned(), escaped(value));
            fields.into_iter().map(field).collect()
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => value,
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("open the link that `bulkhead up` or `bulkhead dashboard` printed")]
    NotLoggedIn,
    #[error("the dashboard answers only at http://127.0.0.1:{0}")]
    OtherHost(u16),
    #[error("the dashboard answers only its own page")]
    OtherOrigin,
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    Conflict(String),
    #[error("{0:#}")]
    Unsigned(anyhow::Error),
    #[error("the gateway took too long; check it with `bulkhead status`")]
    TimedOut,
    #[error("cannot reach the gateway: {0}; start it with `bulkhead up`")]
    Unreachable(String),
    #[error("{}", .0.message())]
    Gateway(Status),
}

impl From<Status> for Error {
    /// A status that the gateway sent has no source; one that the connection caused has.
    fn from(status: Status) -> Self {
        match std::iter::successors(status.source(), |&cause| cause.source()).last() {
            Some(cause) => Self::Unreachable(cause.to_string()),
            None if status.message().is_empty() => {
                Self::Gateway(Status::new(status.code(), status.code().description()))
            }
            None => Self::Gateway(status),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::NotLoggedIn => StatusCode::UNAUTHORIZED,
            Self::OtherHost(_) | Self::OtherOrigin | Self::Unsigned(_) => StatusCode::FORBIDDEN,
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Self::Gateway(status) if status.code() == Code::NotFound => StatusCode::NOT_FOUND,
            Self::Gateway(status) if status.code() == Code::InvalidArgument => {
                StatusCode::BAD_REQUEST
            }
            Self::Unreachable(_) | Self::Gateway(_) => StatusCode::BAD_GATEWAY,
        };
        let error = excerpt(&self.to_string(), MAX_ERROR_CHARS);
        (status, Reply(json!({ "error": error }))).into_response()
    }
}

pub fn timestamp(seconds: i64) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds, nanos: 0 }
}

/// Milliseconds since 1970.
pub fn time(time: Option<prost_types::Timestamp>) -> Option<f64> {
    time.map(|time| milliseconds(time.seconds, time.nanos))
}

/// Milliseconds.
pub fn duration(duration: Option<prost_types::Duration>) -> f64 {
    duration.map_or(0.0, |span| milliseconds(span.seconds, span.nanos))
}

fn milliseconds(seconds: i64, nanos: i32) -> f64 {
    seconds as f64 * 1e3 + f64::from(nanos) / 1e6
}

/// An enum's value in lower case, without its prefix: `OutOfMemory` is "out of memory". It is
/// empty for `Unspecified`.
pub fn words(value: impl std::fmt::Debug) -> String {
    let mut words = String::new();
    for letter in format!("{value:?}").replace("Unspecified", "").chars() {
        if letter.is_ascii_uppercase() && !words.is_empty() {
            words.push(' ');
        }
        words.push(letter.to_ascii_lowercase());
    }
    words
}
