//! The providers' hosts, and the headers that may reach them.

use bulkhead_grants::{Api, Host};

use crate::lists::{List, covers};

const ANTHROPIC_HOSTS: List = &["api.anthropic.com"];
const OPENAI_HOSTS: List = &["api.openai.com", "*.api.openai.com"];

/// Hosts that serve models too, but not from `/v1` on a server that we can assume.
const OTHER_HOSTS: List = &[
    "*.api.anthropic.com",
    "*.openai.azure.com",
    "*.services.ai.azure.com",
    "*aiplatform.googleapis.com",
    "api.cerebras.ai",
    "api.deepseek.com",
    "api.fireworks.ai",
    "api.groq.com",
    "api.mistral.ai",
    "api.perplexity.ai",
    "api.together.xyz",
    "api.x.ai",
    "bedrock-runtime*.amazonaws.com",
    "chatgpt.com",
    "claude.ai",
    "generativelanguage.googleapis.com",
    "openrouter.ai",
    "*.openrouter.ai",
];

/// The API that a provider's own host serves from `/v1`.
pub fn provider_api(host: &Host) -> Option<Api> {
    match host.name()? {
        name if covers(ANTHROPIC_HOSTS, name) => Some(Api::Anthropic),
        name if covers(OPENAI_HOSTS, name) => Some(Api::OpenAi),
        _ => None,
    }
}

/// Whether a host is known to serve models, so that only a model grant may reach it.
pub fn is_provider_host(host: &Host) -> bool {
    provider_api(host).is_some() || host.name().is_some_and(|name| covers(OTHER_HOSTS, name))
}

/// Whether a header from the sandbox goes upstream.
///
/// None that holds a credential, picks an account or changes how the body is read does. So the
/// caller sets `content-type: application/json` itself: one body can be both JSON and a form.
pub fn forwards_request_header(api: Api, name: &str) -> bool {
    let own: List = match api {
        Api::Anthropic => &["anthropic-beta", "anthropic-version", "x-app"],
        Api::OpenAi => &["openai-beta", "originator"],
    };
    let mut forwarded = ["accept", "user-agent"].iter().chain(own);
    forwarded.any(|header| header.eq_ignore_ascii_case(name))
}
