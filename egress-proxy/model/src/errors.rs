//! Why a call was turned away, and how to say so in a provider's own shapes.

use bulkhead_grants::{Api, Extra, text};
use serde_json::{Value, json};

use crate::Call;
use crate::needs::Needs;

const MAX_QUOTED_CHARS: usize = 80;
const MAX_NAMED_NEEDS: usize = 4;

/// A request that could not be judged. The message is escaped and bounded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(String);

impl Malformed {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn about(name: &str, problem: &str) -> Self {
        Self(format!("{} {problem}", quote(name)))
    }
}

/// A request that a grant does not allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// `model_` and then `api`, `path`, `name`, `field`, `tool` or `source`.
    pub rule: &'static str,
    /// Escaped and bounded. It names what the grant lacks.
    pub message: String,
}

impl Refusal {
    pub(crate) fn of(unmet: &Needs) -> Option<Self> {
        let has_path = unmet
            .extras
            .iter()
            .any(|need| matches!(need, Extra::Path(_)));
        let rule = match (unmet.models.first(), unmet.extras.first()) {
            (None, None) => return None,
            _ if has_path => "model_path",
            (Some(_), _) => "model_name",
            (_, Some(Extra::Tool(_))) => "model_tool",
            (_, Some(Extra::Source(_))) => "model_source",
            (_, Some(_)) => "model_field",
        };
        // Only `*` covers a call that leaves the choice of model to the server.
        let models = unmet.models.iter().map(|name| match name.as_str() {
            "" => "\"*\" (the call names no model)".to_owned(),
            name => quote(name),
        });
        let extras = unmet.extras.iter().map(|extra| quote(&extra.to_string()));
        let lacks = [list(models, "models"), list(extras, "allow")];
        let lacks: Vec<_> = lacks.into_iter().flatten().collect();
        let message = format!(
            "this call is not allowed: its [[model]] grant would need {}",
            lacks.join(", and ")
        );
        Some(Self { rule, message })
    }
}

fn list(names: impl ExactSizeIterator<Item = String>, key: &str) -> Option<String> {
    let more = match names.len() {
        0 => return None,
        1..=MAX_NAMED_NEEDS => String::new(),
        count => format!(" and {} more", count - MAX_NAMED_NEEDS),
    };
    let names: Vec<_> = names.take(MAX_NAMED_NEEDS).collect();
    Some(format!("{}{more} in `{key}`", names.join(", ")))
}

/// Text from the sandbox, which cannot end its own quotation.
pub(crate) fn quote(name: &str) -> String {
    let name = text::excerpt(name, MAX_QUOTED_CHARS);
    format!("\"{}\"", name.replace('"', "\\u{22}"))
}

/// The JSON body of an error reply, in the shape that `api`'s clients show to their users.
pub fn error_body(api: Api, status: u16, rule: &str, message: &str) -> Vec<u8> {
    error(api, status, rule, message).to_string().into_bytes()
}

/// An event that makes a client raise `message`, to end a stream that has already begun.
///
/// It starts with a blank line, which ends any event that was cut short.
pub fn stream_error(call: &Call, message: &str) -> Vec<u8> {
    const RULE: &str = "stream_interrupted";
    let mut data = error(call.api, 502, RULE, message);
    let name = match call.api {
        Api::Anthropic => "event: error\n",
        // Codex reads `response.error`; the SDKs raise on any event that has an `error`.
        Api::OpenAi if call.target.path().starts_with("/v1/responses") => {
            data["type"] = json!("response.failed");
            data["response"] = json!({"status": "failed", "error": data["error"]});
            "event: response.failed\n"
        }
        Api::OpenAi => "",
    };
    format!("\n\n{name}data: {data}\n\n").into_bytes()
}

fn error(api: Api, status: u16, rule: &str, message: &str) -> Value {
    let kind = match (status, api) {
        (401, _) => "authentication_error",
        (403, _) => "permission_error",
        (404, _) => "not_found_error",
        (413, Api::Anthropic) => "request_too_large",
        (429, _) => "rate_limit_error",
        (500.., Api::Anthropic) => "api_error",
        (500.., Api::OpenAi) => "server_error",
        _ => "invalid_request_error",
    };
    match api {
        Api::Anthropic => {
            json!({"type": "error", "error": {"type": kind, "message": message, "code": rule}})
        }
        Api::OpenAi => {
            json!({"error": {"message": message, "type": kind, "param": null, "code": rule}})
        }
    }
}
