//! How a call is held against a grant, and what it would cost.

use bulkhead_grants::{Api, ModelRule, text};
use bulkhead_model::Call;
use serde_json::json;

use crate::{CHAT, MESSAGES, RESPONSES, call, needs, post, rule, with_block};

fn only(api: Api, models: &str, allow: &[&str]) -> ModelRule {
    ModelRule {
        models: vec![models.to_owned()],
        ..rule(api, allow)
    }
}

#[test]
fn every_model_that_a_call_names_must_be_granted() {
    let grant = only(Api::Anthropic, "small-*", &["field:*", "tool:advisor_*"]);
    assert_eq!(
        call(MESSAGES, json!({"model": "small-1"})).fits(&grant),
        Ok(())
    );
    for request in [
        json!({"model": "large"}),
        json!({"model": "small-1", "fallbacks": [{"model": "large"}]}),
        json!({"model": "small-1", "models": ["small-2", "large"]}),
        json!({"model": "small-1", "tools": [{"type": "advisor_1", "model": "large"}]}),
    ] {
        let call = call(MESSAGES, request);
        let refusal = call.fits(&grant).unwrap_err();
        assert_eq!(refusal.rule, "model_name");
        assert!(
            refusal.message.ends_with("\"large\" in `models`"),
            "{refusal}"
        );
        assert_eq!(call.widen(&grant).unwrap().models, ["small-*", "large"]);
    }
}

#[test]
fn a_call_with_no_model_needs_a_grant_for_all() {
    let (call, grant) = (post(CHAT, "{}").unwrap(), only(Api::OpenAi, "m", &[]));
    assert_eq!(call.model(), None);
    assert_eq!(call.fits(&rule(Api::OpenAi, &[])), Ok(()));
    assert_eq!(call.fits(&grant).unwrap_err().rule, "model_name");
    assert_eq!(call.widen(&grant), None);
}

#[test]
fn a_grant_for_the_other_api_never_fits() {
    let (call, grant) = (call(CHAT, json!({})), rule(Api::Anthropic, &[]));
    assert_eq!(call.fits(&grant).unwrap_err().rule, "model_api");
    assert_eq!(call.widen(&grant), None);
}

#[test]
fn an_entry_allows_only_its_own_kind() {
    let call = call(
        RESPONSES,
        json!({"tools": [{"type": "web_search_preview"}]}),
    );
    assert_eq!(call.fits(&rule(Api::OpenAi, &["tool:web_search*"])), Ok(()));
    let others = rule(Api::OpenAi, &["field:*", "source:*", "tool:web_search"]);
    let refusal = call.fits(&others).unwrap_err();
    assert_eq!(refusal.rule, "model_tool");
    assert!(
        refusal
            .message
            .ends_with("\"tool:web_search_preview\" in `allow`"),
        "{refusal}"
    );
}

#[test]
fn widening_keeps_the_rest_of_the_grant() {
    let grant = ModelRule {
        token_budget: 7,
        secret: Some("key".parse().unwrap()),
        ..only(Api::OpenAi, "m", &["field:plugins"])
    };
    let call = call(CHAT, json!({"plugins": [], "route": "x"}));
    let mut expected = grant.clone();
    expected.allow.push("field:route".parse().unwrap());
    assert_eq!(call.widen(&grant), Some(expected));
}

#[test]
fn a_star_from_the_sandbox_never_becomes_a_wildcard() {
    let grant = only(Api::OpenAi, "m", &[]);
    for call in [
        call(CHAT, json!({"model": "*"})),
        call(CHAT, json!({"m*": 1})),
        call(CHAT, json!({"tools": [{"type": "*"}]})),
        call((Api::OpenAi, "/v1/*"), json!({})),
    ] {
        assert!(call.fits(&grant).is_err());
        assert_eq!(call.widen(&grant), None);
    }
}

#[test]
fn a_full_grant_is_not_widened() {
    let grant = rule(Api::OpenAi, &["field:x"; 256]);
    assert_eq!(call(CHAT, json!({"route": "x"})).widen(&grant), None);
}

#[test]
fn a_granted_path_is_still_inspected_and_metered() {
    let embeddings = (Api::OpenAi, "/v1/embeddings");
    let request = json!({"input": ["a"], "encoding_format": "base64"});
    assert!(call(embeddings, request.clone()).is_metered());
    assert_eq!(needs(embeddings, request), ["path:/v1/embeddings"]);
    let request = json!({"input": [{"image_url": "https://outside.test"}]});
    assert_eq!(
        needs(embeddings, request),
        ["path:/v1/embeddings", "source:url"]
    );
}

#[test]
fn no_grant_allows_an_upload_another_method_or_a_path_outside_the_api() {
    let grant = rule(Api::OpenAi, &["path:/*", "field:*"]);
    for (method, path, body) in [
        ("POST", "/v1/files", "--boundary\r\n"),
        ("PUT", "/v1/files", "{}"),
        ("POST", "/v1beta/files", "{}"),
    ] {
        let call = Call::inspect(Api::OpenAi, method, path, body.as_bytes()).unwrap();
        assert_eq!(call.fits(&grant).unwrap_err().rule, "model_path");
        assert_eq!(call.widen(&grant), None);
    }
}

#[test]
fn messages_are_escaped_and_bounded() {
    let name = |n| format!("{n}\u{1b}[2K\"\n\u{202e}{}", "x".repeat(200));
    let tools: Vec<_> = (0..30).map(|n| json!({"type": name(n)})).collect();
    let (call, grant) = (call(CHAT, json!({"tools": tools})), rule(Api::OpenAi, &[]));
    let refusal = call.fits(&grant).unwrap_err().message;
    let malformed = post(CHAT, &json!({"model": name(0).repeat(99)}).to_string());
    for message in [refusal, malformed.unwrap_err().to_string()] {
        assert!(!message.chars().any(text::is_hidden), "{message}");
        assert!(message.len() < 600, "{message}");
    }
    assert_eq!(call.widen(&grant), None);
}

#[test]
fn the_most_output_covers_every_choice() {
    let most = |fields| call(CHAT, fields).max_output();
    assert_eq!(most(json!({"max_tokens": 100, "n": 3})), Some(300));
    assert_eq!(
        most(json!({"max_tokens": 9.0, "max_completion_tokens": 5})),
        Some(9)
    );
    assert_eq!(
        most(json!({"max_tokens": -1, "max_completion_tokens": 5})),
        None
    );
    assert_eq!(most(json!({"max_tokens": 1e18, "n": 1e18})), None);
    assert_eq!(most(json!({"max_tokens": null, "n": 2})), None);
    assert_eq!(
        call(RESPONSES, json!({"max_output_tokens": 8})).max_output(),
        Some(8)
    );
}

#[test]
fn attachments_are_estimated_far_below_text() {
    let estimate = |kind| {
        let source = json!({"data": "A".repeat(640_000), "type": kind});
        let request = with_block(MESSAGES, json!({"type": "document", "source": source}));
        call(MESSAGES, request).input_estimate()
    };
    assert!((160_000..160_050).contains(&estimate("text")));
    assert!((10_000..10_050).contains(&estimate("base64")));
}
