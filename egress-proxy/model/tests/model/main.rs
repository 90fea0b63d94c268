#![allow(clippy::unwrap_used)]

mod ambiguity;
mod grants;
mod lists;
mod meter;
mod properties;
mod wire;

use bulkhead_grants::{Api, ModelRule};
use bulkhead_model::{Call, Malformed};
use serde_json::{Value, json};

type Endpoint = (Api, &'static str);

const MESSAGES: Endpoint = (Api::Anthropic, "/v1/messages");
const CHAT: Endpoint = (Api::OpenAi, "/v1/chat/completions");
const RESPONSES: Endpoint = (Api::OpenAi, "/v1/responses");

/// A grant for any model, with these entries in `allow`.
fn rule(api: Api, allow: &[&str]) -> ModelRule {
    ModelRule {
        allow: allow.iter().map(|entry| entry.parse().unwrap()).collect(),
        ..ModelRule::new(api, "https://model.test".parse().unwrap())
    }
}

fn post((api, path): Endpoint, body: &str) -> Result<Call, Malformed> {
    Call::inspect(api, "POST", path, body.as_bytes())
}

/// A call with these fields, to the model `m` unless they name another.
fn call(endpoint: Endpoint, mut fields: Value) -> Call {
    let model = fields.as_object_mut().unwrap().entry("model");
    model.or_insert(json!("m"));
    post(endpoint, &fields.to_string()).unwrap()
}

/// The entries that `allow` must have for a call with these fields, sorted.
fn needs(endpoint: Endpoint, fields: Value) -> Vec<String> {
    let (call, bare) = (call(endpoint, fields), rule(endpoint.0, &[]));
    let wider = call.widen(&bare).unwrap();
    assert_eq!(call.fits(&wider), Ok(()));
    assert_eq!(call.fits(&bare).is_ok(), wider.allow.is_empty());
    let mut entries: Vec<_> = wider.allow.iter().map(ToString::to_string).collect();
    entries.sort();
    entries
}

/// The fields of a request whose only content is this block.
fn with_block(endpoint: Endpoint, block: Value) -> Value {
    let history = if endpoint == RESPONSES {
        "input"
    } else {
        "messages"
    };
    json!({history: [{"role": "user", "content": [block]}]})
}
