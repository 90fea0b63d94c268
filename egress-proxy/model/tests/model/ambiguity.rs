//! Requests that two servers could read differently, or that would cost too much to read.

use bulkhead_grants::Api;
use bulkhead_model::Call;
use serde_json::{Map, json};

use crate::{CHAT, MESSAGES, needs, post, rule, with_block};

#[track_caller]
fn assert_malformed(body: &str, complaint: &str) {
    let error = post(CHAT, body).unwrap_err().to_string();
    assert!(error.contains(complaint), "{error}");
}

#[test]
fn duplicate_keys_are_refused_at_any_depth() {
    for body in [
        r#"{"model": "a", "n": 1, "model": "b"}"#,
        r#"{"model": "a", "mod\u0065l": "b"}"#,
        r#"{"tools": [{"type": "mcp", "type": "function"}]}"#,
        r#"{"tools": [{"type": "function", "parameters": {"a": {}, "a": {}}}]}"#,
    ] {
        assert_malformed(body, "duplicate key");
    }
}

#[test]
fn keys_that_a_lenient_server_would_merge_are_duplicates() {
    assert_malformed(
        r#"{"messages": [{"role": "user", "ROLE": "x"}]}"#,
        "duplicate key",
    );
    assert_malformed(
        r#"{"messages": [{"call_id": "a", "callId": "b"}]}"#,
        "duplicate key",
    );
}

#[test]
fn a_key_with_meaning_has_one_spelling() {
    for (body, spelling) in [
        (r#"{"model": "a", "Model": "b"}"#, "`model`"),
        (r#"{"messages": [{"tool\u017f": []}]}"#, "`tools`"),
        (
            r#"{"messages": [{"content": [{"fileId": "f"}]}]}"#,
            "`file_id`",
        ),
        (r#"{"max_to\u212aens": 9}"#, "`max_tokens`"),
        (r#"{"messages": [{"tools\u0000": []}]}"#, "NUL"),
    ] {
        assert_malformed(body, spelling);
    }
}

#[test]
fn escapes_hide_nothing() {
    let call = post(CHAT, r#"{"t\u006fols": [{"typ\u0065": "m\u0063p"}]}"#).unwrap();
    let refusal = call.fits(&rule(Api::OpenAi, &[])).unwrap_err();
    assert!(refusal.message.contains("tool:mcp"), "{refusal}");
}

#[test]
fn values_that_a_server_might_coerce_are_refused() {
    assert_malformed(r#"{"tools": [{"type": ["mcp"]}]}"#, "must be a string");
    assert_malformed(r#"{"model": ["a"]}"#, "must be a string");
    assert_malformed(r#"{"n": "100"}"#, "must be a number");
}

#[test]
fn a_body_is_exactly_one_json_object() {
    for body in ["", "[]", "null", "\u{feff}{}"] {
        assert_malformed(body, "must be a JSON object");
    }
    for body in ["{}{}", "{", r#"{"n": 1,}"#, r#"{"n": NaN}"#, "{/**/}"] {
        assert_malformed(body, "line 1");
    }
    assert!(Call::inspect(CHAT.0, "POST", CHAT.1, b"{\"user\": \"\xff\"}").is_err());
}

#[test]
fn a_get_has_no_body() {
    assert!(Call::inspect(Api::OpenAi, "GET", "/v1/models", b"{}").is_err());
}

#[test]
fn doubtful_paths_are_refused() {
    for path in [
        "/v1/models/../files",
        "/v1/models/%2e%2e%2Ffiles",
        "/v1/models#x",
        "v1/models",
    ] {
        assert!(
            Call::inspect(Api::OpenAi, "GET", path, b"").is_err(),
            "{path}"
        );
    }
}

#[test]
fn doubtful_queries_are_refused() {
    for query in [
        "limit=1;key=x",
        "limit=1 x",
        &format!("limit={}", "1".repeat(2048)),
    ] {
        let path = format!("/v1/models?{query}");
        assert!(
            Call::inspect(Api::OpenAi, "GET", &path, b"").is_err(),
            "{path}"
        );
    }
}

#[test]
fn what_the_inspector_remembers_is_bounded() {
    let keys = |count| {
        (0..count)
            .map(|n| (format!("k{n}"), json!(0)))
            .collect::<Map<_, _>>()
    };
    assert_malformed(
        &json!({"metadata": keys(20_000)}).to_string(),
        "more than 16384 keys",
    );
    assert_malformed(&json!(keys(33)).to_string(), "more than 32");
    assert_malformed(
        &json!({"model": "m".repeat(241)}).to_string(),
        "longer than",
    );
    assert_malformed(
        &format!(r#"{{"metadata": {}"#, "[".repeat(100_000)),
        "recursion limit",
    );
}

#[test]
fn a_url_is_found_after_many_small_values() {
    let mut request = with_block(MESSAGES, json!({"type": "text", "text": ""}));
    let message = request["messages"][0].take();
    let mut messages = vec![message; 20_000];
    messages.push(json!({"content": [{"type": "image", "source": {"type": "url"}}]}));
    assert_eq!(
        needs(MESSAGES, json!({"messages": messages})),
        ["source:url"]
    );
}
