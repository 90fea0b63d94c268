//! Seeded properties of the inspector and the meter.

use bulkhead_grants::text;
use bulkhead_model::Spent;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::meter::{JSON, SSE, counted, meter, reply, spent, sse};
use crate::{CHAT, Endpoint, MESSAGES, RESPONSES, needs, post, rule, with_block};

/// Words that mean something to the inspector or the meter, and some that nearly do.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "type", "Type", "url", "image_url", "file_id", "tools", "model", "content", "messages", "source",
    "input", "id", "usage", "delta", "output_tokens", "n", "mcp", "text", "*", "data:,x",
    "https://outside.test", "\u{1b}\"\\", "é🙂", "",
];

fn endpoint() -> impl Strategy<Value = Endpoint> {
    select(&[MESSAGES, CHAT, RESPONSES][..])
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        select(WORDS).prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 32, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            object(inner)
        ]
    })
}

fn object(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    vec((select(WORDS), values), 0..4).prop_map(Value::from_iter)
}

fn reversed(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(reversed).collect(),
        Value::Object(fields) => {
            let fields = fields.iter().rev();
            fields.map(|(key, value)| (key, reversed(value))).collect()
        }
        other => other.clone(),
    }
}

fn spent_in_pieces(endpoint: Endpoint, content_type: &str, reply: &str, size: usize) -> Spent {
    let mut meter = meter(endpoint, content_type);
    reply
        .as_bytes()
        .chunks(size)
        .for_each(|piece| meter.feed(piece));
    meter.finish()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(512)
    })]

    #[test]
    fn a_tools_own_data_never_needs_a_grant(data in any_json()) {
        let mut request = with_block(MESSAGES, json!({"type": "tool_use", "input": data}));
        request["tools"] = json!([{"name": "t", "input_schema": data}]);
        prop_assert!(needs(MESSAGES, request).is_empty());
    }

    #[test]
    fn a_fetch_is_found_under_any_wrapping(
        endpoint in endpoint(),
        keys in vec(select(&["content", "source", "output", "file", "wrapper", "image"][..]), 0..20),
    ) {
        let fetch = json!({"image_url": "https://outside.test"});
        let block = keys.iter().fold(fetch, |inner, &key| json!({key: [inner]}));
        prop_assert_eq!(needs(endpoint, with_block(endpoint, block)), ["source:url"]);
    }

    #[test]
    fn the_order_of_keys_changes_no_verdict(endpoint in endpoint(), block in any_json()) {
        let passes = |request: &Value| {
            let call = post(endpoint, &request.to_string()).ok()?;
            Some(call.fits(&rule(endpoint.0, &[])).is_ok())
        };
        let request = with_block(endpoint, block);
        prop_assert_eq!(passes(&request), passes(&reversed(&request)));
    }

    #[test]
    fn a_widened_grant_fits_with_nothing_to_spare(endpoint in endpoint(), body in object(any_json())) {
        let Ok(call) = post(endpoint, &body.to_string()) else { return Ok(()) };
        let grant = rule(endpoint.0, &[]);
        if let Err(refusal) = call.fits(&grant) {
            prop_assert!(!refusal.message.chars().any(text::is_hidden));
        }
        let Some(wider) = call.widen(&grant) else { return Ok(()) };
        prop_assert_eq!(call.fits(&wider), Ok(()));
        for index in 0..wider.allow.len() {
            let mut narrower = wider.clone();
            prop_assert!(!narrower.allow.remove(index).to_string().contains('*'));
            prop_assert!(call.fits(&narrower).is_err());
        }
    }

    #[test]
    fn any_split_and_line_ending_gives_the_providers_count(
        endpoint in endpoint(),
        text in any_json(),
        ending in select(&["\n", "\r\n", "\r"][..]),
        size in 1..40_usize,
    ) {
        let (whole, events) = reply(endpoint, &text.to_string());
        let stream = sse(&events).replace('\n', ending);
        prop_assert_eq!(spent_in_pieces(endpoint, SSE, &stream, size), counted(100, 20));
        prop_assert_eq!(spent_in_pieces(endpoint, JSON, &whole.to_string(), size), counted(100, 20));
    }

    #[test]
    fn a_stream_cut_anywhere_is_exact_or_says_that_it_is_not(endpoint in endpoint(), cut in any::<Index>()) {
        let stream = sse(&reply(endpoint, "hello").1);
        let spent = spent(endpoint, SSE, &stream[..cut.index(stream.len())]);
        prop_assert!(spent.input_tokens > 0);
        prop_assert!(spent.estimated || spent == counted(100, 20));
    }

    #[test]
    fn any_split_of_nonsense_gives_one_result(
        content_type in select(&[SSE, JSON][..]),
        pieces in vec(select(&[
            "data:", "\r", "\n", "{", "}", "[", "]", "\"", "\\", ":", ",", "é", "\"delta\":",
            "\"usage\":", "\"content\":", "{\"output_tokens\":7}", "\ndata:{\"delta\":\"",
        ][..]), 0..60),
        size in 1..9_usize,
    ) {
        let reply = pieces.concat();
        let whole = spent(CHAT, content_type, &reply);
        prop_assert_eq!(spent_in_pieces(CHAT, content_type, &reply, size), whole);
    }
}
