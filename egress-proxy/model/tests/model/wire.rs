//! Paths, headers, hosts and error shapes.

use bulkhead_grants::Api::{Anthropic, OpenAi};
use bulkhead_model::{
    error_body, forwards_request_header, is_provider_host, provider_api, stream_error,
};
use serde_json::{Value, json};

use crate::{CHAT, MESSAGES, RESPONSES, call};

#[test]
fn the_upstream_path_follows_each_apis_custom() {
    let beta = (Anthropic, "/v1/messages?beta=true");
    for (endpoint, base, expected) in [
        (beta, "", "/v1/messages?beta=true"),
        (MESSAGES, "/v1/", "/v1/messages"),
        (MESSAGES, "/api", "/api/v1/messages"),
        (CHAT, "", "/v1/chat/completions"),
        (RESPONSES, "/api/v1", "/api/v1/responses"),
        (CHAT, "/v1beta/openai/", "/v1beta/openai/chat/completions"),
    ] {
        let base = format!("https://model.test{base}").parse().unwrap();
        assert_eq!(call(endpoint, json!({})).upstream_path(&base), expected);
    }
}

#[test]
fn no_header_that_names_an_account_or_steers_the_request_is_forwarded() {
    let held = "authorization x-api-key api-key x-goog-api-key cookie openai-organization \
        openai-project anthropic-workspace-id anthropic-user-profile-id host content-type \
        x-http-method-override x-forwarded-host accept-encoding upgrade";
    for name in held.split(' ') {
        assert!(!forwards_request_header(Anthropic, name), "{name}");
        assert!(!forwards_request_header(OpenAi, name), "{name}");
    }
    assert!(forwards_request_header(Anthropic, "Anthropic-Version"));
    assert!(forwards_request_header(Anthropic, "anthropic-beta"));
    assert!(forwards_request_header(OpenAi, "accept"));
}

#[test]
fn providers_are_known_in_any_spelling() {
    for (host, api, is_provider) in [
        ("API.Anthropic.com.", Some(Anthropic), true),
        ("eu.api.openai.com", Some(OpenAi), true),
        ("openrouter.ai", None, true),
        ("bedrock-runtime.eu-west-1.amazonaws.com", None, true),
        ("api.openai.com.example.test", None, false),
        ("docs.anthropic.com", None, false),
        ("127.0.0.1", None, false),
    ] {
        let host = host.parse().unwrap();
        assert_eq!(
            (provider_api(&host), is_provider_host(&host)),
            (api, is_provider),
            "{host}"
        );
    }
}

#[test]
fn errors_have_each_providers_shape() {
    let body = |api| -> Value {
        serde_json::from_slice(&error_body(api, 403, "model_tool", "no \"x\"")).unwrap()
    };
    let mut error =
        json!({"type": "permission_error", "message": "no \"x\"", "code": "model_tool"});
    assert_eq!(body(Anthropic), json!({"type": "error", "error": error}));
    error["param"] = Value::Null;
    assert_eq!(body(OpenAi), json!({"error": error}));
}

#[test]
fn a_stream_error_is_one_event_of_its_own() {
    for (endpoint, start) in [
        (MESSAGES, "\n\nevent: error\n"),
        (CHAT, "\n\n"),
        (RESPONSES, "\n\nevent: response.failed\n"),
    ] {
        let event = stream_error(&call(endpoint, json!({})), "cut\n\ndata: x");
        let event = String::from_utf8(event).unwrap();
        let data = event.strip_prefix(&format!("{start}data: ")).unwrap();
        assert_eq!(data.find('\n'), Some(data.len() - 2));
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["error"]["message"], "cut\n\ndata: x");
    }
}
