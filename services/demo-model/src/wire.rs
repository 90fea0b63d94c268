//! What the three dialects share.

use axum::Json;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::conversation::Conversation;
use crate::script::Reply;

/// The time on every reply, fixed so that equal requests get equal bytes.
pub const CREATED: u64 = 1_767_225_600;
const BYTES_PER_TOKEN: usize = 4;
const DELTA_CHARS: usize = 24;

/// One API's way to write a conversation down.
pub trait Dialect {
    const VENDOR: Vendor;
    /// The field of a request that holds the conversation.
    const HISTORY: &str;

    fn read(request: &Value) -> Conversation<'_>;
    fn whole(answer: &Answer) -> Value;
    /// The same answer as server-sent events.
    fn stream(answer: &Answer) -> String;
}

pub struct Answer<'a> {
    pub request: &'a Value,
    pub reply: Reply,
    /// Grows with the conversation.
    pub serial: usize,
    pub input_tokens: usize,
}

impl Answer<'_> {
    /// An id that no other turn of this conversation has.
    pub fn id(&self, prefix: &str) -> String {
        format!("{prefix}demo{:06}", self.serial)
    }

    pub fn output_tokens(&self) -> usize {
        match &self.reply {
            Reply::Text(text) => text.len().div_ceil(BYTES_PER_TOKEN),
            Reply::Call(call) => 1 + tokens_in(&call.arguments),
        }
    }
}

/// One token for each four bytes of every string, rounded up, and one for any other value.
pub fn tokens_in(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len().div_ceil(BYTES_PER_TOKEN),
        Value::Array(items) => items.iter().map(tokens_in).sum(),
        Value::Object(fields) => fields.values().map(tokens_in).sum(),
        _ => 1,
    }
}

/// Cuts text into pieces, so that a client has to put a stream together.
pub fn deltas(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = text.char_indices().nth(DELTA_CHARS);
        let piece;
        (piece, text) = text.split_at(end.map_or(text.len(), |(end, _)| end));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

/// A server-sent event that is named for its data's `type`.
pub fn named_event(data: &Value) -> String {
    let name = data["type"].as_str().unwrap_or_default();
    format!("event: {name}\ndata: {data}\n\n")
}

#[derive(Clone, Copy)]
pub enum Vendor {
    Anthropic,
    OpenAi,
}

impl Vendor {
    /// Whose shapes a client expects.
    pub fn of(uri: &Uri, headers: &HeaderMap) -> Self {
        if uri.path().starts_with("/v1/messages") || headers.contains_key("anthropic-version") {
            return Self::Anthropic;
        }
        Self::OpenAi
    }

    pub fn error(self, status: StatusCode, message: &str) -> Response {
        let (kind, code) = match status {
            StatusCode::UNAUTHORIZED => ("authentication_error", Some("invalid_api_key")),
            StatusCode::NOT_FOUND => ("not_found_error", Some("unknown_url")),
            StatusCode::PAYLOAD_TOO_LARGE => ("request_too_large", None),
            _ => ("invalid_request_error", None),
        };
        let body = match self {
            Self::Anthropic => {
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
            Self::OpenAi => json!({"error": {
                "message": message, "type": "invalid_request_error", "param": null, "code": code,
            }}),
        };
        (status, Json(body)).into_response()
    }
}
