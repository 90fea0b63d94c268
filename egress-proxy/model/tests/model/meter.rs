//! What replies are charged.

use bulkhead_grants::Api;
use bulkhead_model::{Meter, Spent};
use serde_json::{Value, json};

use crate::{CHAT, Endpoint, MESSAGES, RESPONSES, call};

pub const SSE: &str = "Text/Event-Stream; charset=utf-8";
pub const JSON: &str = "application/json";
/// Of a body that only names the model.
const INPUT_ESTIMATE: u64 = 4;

pub fn meter(endpoint: Endpoint, content_type: &str) -> Meter {
    Meter::new(&call(endpoint, json!({})), Some(content_type))
}

pub fn spent(endpoint: Endpoint, content_type: &str, reply: &str) -> Spent {
    let mut meter = meter(endpoint, content_type);
    meter.feed(reply.as_bytes());
    meter.finish()
}

pub fn sse(events: &[Value]) -> String {
    let event = |data| format!(": comment\nevent: x\ndata: {data}\n\n");
    events.iter().map(event).collect()
}

pub fn counted(input_tokens: u64, output_tokens: u64) -> Spent {
    Spent {
        input_tokens,
        output_tokens,
        estimated: false,
    }
}

fn estimated(input_tokens: u64, output_tokens: u64) -> Spent {
    Spent {
        estimated: true,
        ..counted(input_tokens, output_tokens)
    }
}

/// One reply, whole and as events. It costs 100 tokens of input, 90 of them cached, and 20 of output.
pub fn reply(endpoint: Endpoint, text: &str) -> (Value, Vec<Value>) {
    if endpoint == MESSAGES {
        let usage = |output| {
            json!({
                "input_tokens": 10, "cache_read_input_tokens": 60, "output_tokens": output,
                "cache_creation_input_tokens": 30, "cache_creation": {"ephemeral_5m_input_tokens": 30},
            })
        };
        let events = vec![
            json!({"type": "message_start", "message": {"content": [], "usage": usage(1)}}),
            json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}),
            json!({"type": "message_delta", "usage": {"input_tokens": null, "output_tokens": 20}}),
        ];
        return (
            json!({"content": [{"type": "text", "text": text}], "usage": usage(20)}),
            events,
        );
    }
    if endpoint == CHAT {
        let usage = json!({
            "prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120,
            "prompt_tokens_details": {"cached_tokens": 90}, "cache_read_input_tokens": 90,
        });
        let events = vec![
            json!({"choices": [{"delta": {"role": "assistant"}}], "usage": null}),
            json!({"choices": [{"delta": {"content": text}}], "usage": null}),
            json!({"choices": [], "usage": usage}),
        ];
        return (
            json!({"choices": [{"message": {"content": text}}], "usage": usage}),
            events,
        );
    }
    let whole = json!({
        "usage": {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}, "output_tokens": 20},
        "output": [{"content": [{"text": text}]}],
    });
    let events = vec![
        json!({"type": "response.created", "response": {"instructions": text, "usage": null}}),
        json!({"type": "response.output_text.delta", "delta": text}),
        json!({"type": "response.completed", "response": whole}),
    ];
    (whole, events)
}

#[test]
fn streamed_and_plain_totals_agree_and_count_cached_tokens_once() {
    for endpoint in [MESSAGES, CHAT, RESPONSES] {
        let (whole, events) = reply(endpoint, "hello");
        assert_eq!(
            spent(endpoint, JSON, &format!("{whole:#}")),
            counted(100, 20)
        );
        assert_eq!(spent(endpoint, SSE, &sse(&events)), counted(100, 20));
    }
}

#[test]
fn cumulative_counts_are_not_added_up() {
    let (_, mut events) = reply(MESSAGES, "hello");
    let usage = json!({"input_tokens": 10, "cache_read_input_tokens": 60, "output_tokens": 25});
    events.push(json!({"type": "message_delta", "usage": usage}));
    assert_eq!(spent(MESSAGES, SSE, &sse(&events)), counted(100, 25));
}

#[test]
fn compaction_is_charged() {
    let iterations = json!([
        {"type": "compaction", "input_tokens": 1000, "cache_read_input_tokens": 500, "output_tokens": 70},
        {"type": "message", "input_tokens": 10, "output_tokens": 5},
    ]);
    let whole =
        json!({"usage": {"input_tokens": 10, "output_tokens": 5, "iterations": iterations}});
    assert_eq!(spent(MESSAGES, JSON, &whole.to_string()), counted(1510, 75));
}

#[test]
fn thinking_that_shows_only_in_the_total_is_charged() {
    let whole = json!({"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 90}});
    assert_eq!(spent(CHAT, JSON, &whole.to_string()), counted(10, 80));
}

#[test]
fn a_cut_stream_is_charged_an_estimate() {
    for (endpoint, expected) in [
        (MESSAGES, estimated(100, 101)),
        (CHAT, estimated(INPUT_ESTIMATE, 100)),
        (RESPONSES, estimated(INPUT_ESTIMATE, 100)),
    ] {
        let (_, events) = reply(endpoint, &"word".repeat(100));
        let mut meter = meter(endpoint, SSE);
        meter.feed(sse(&events[..2]).as_bytes());
        assert_eq!(
            meter.so_far(),
            expected.input_tokens + expected.output_tokens
        );
        assert_eq!(meter.finish(), expected);
    }
}

#[test]
fn an_opening_count_is_not_a_final_one() {
    let (_, events) = reply(MESSAGES, "");
    assert_eq!(spent(MESSAGES, SSE, &sse(&events[..1])), estimated(100, 1));
}

#[test]
fn each_delta_costs_at_least_a_token() {
    let events = vec![json!({"choices": [{"delta": {"content": "a"}}]}); 50];
    let stream = sse(&events) + "data: [DONE]\n\n";
    assert_eq!(spent(CHAT, SSE, &stream), estimated(INPUT_ESTIMATE, 50));
}

#[test]
fn usage_that_is_absent_or_senseless_is_estimated() {
    for usage in [
        json!(null),
        json!({"prompt_tokens": 0, "completion_tokens": 0}),
        json!({"prompt_tokens": -5, "completion_tokens": "1"}),
        json!({"prompt_tokens": 1, "completion_tokens": 1, "padding": "x".repeat(70_000)}),
    ] {
        let whole = json!({"choices": [{"message": {"content": "x".repeat(40)}}], "usage": usage});
        assert_eq!(
            spent(CHAT, JSON, &whole.to_string()),
            estimated(INPUT_ESTIMATE, 10)
        );
    }
    assert_eq!(spent(CHAT, JSON, ""), estimated(INPUT_ESTIMATE, 0));
}

#[test]
fn the_model_cannot_write_its_own_usage() {
    let forged = json!({"usage": {"input_tokens": 1, "output_tokens": 1}});
    let whole = json!({
        "usage": {"input_tokens": 100, "output_tokens": 20},
        "content": [{"input": forged}, {"input": {"message": forged}}, {"text": format!("\"}}]{forged}")}],
        "metadata": forged,
    });
    assert_eq!(spent(MESSAGES, JSON, &whole.to_string()), counted(100, 20));
}

#[test]
fn usage_is_found_in_an_event_of_many_megabytes() {
    let (_, events) = reply(RESPONSES, &"x".repeat(4 << 20));
    assert_eq!(spent(RESPONSES, SSE, &sse(&events)), counted(100, 20));
}

#[test]
fn a_broken_event_does_not_spoil_the_next() {
    let (_, events) = reply(CHAT, "hello");
    let stream = format!("data: {{\"choices\": [\"\n\n{}", sse(&events));
    assert_eq!(spent(CHAT, SSE, &stream), counted(100, 20));
}

#[test]
fn an_event_may_span_lines() {
    let stream = "data:{\"usage\":\r\ndata: {\"prompt_tokens\": 3,\r\nid: 1\r\n\
        data: \"completion_tokens\": 2}}\r\n\r\n";
    assert_eq!(spent(CHAT, SSE, stream), counted(3, 2));
}

#[test]
fn with_no_content_type_a_reply_is_what_was_asked_for() {
    let mut meter = Meter::new(&call(CHAT, json!({"stream": true})), None);
    meter.feed(sse(&reply(CHAT, "hello").1).as_bytes());
    assert_eq!(meter.finish(), counted(100, 20));
}

#[test]
fn counting_tokens_is_free() {
    let endpoint = (Api::Anthropic, "/v1/messages/count_tokens");
    assert_eq!(
        spent(endpoint, JSON, r#"{"input_tokens": 9}"#),
        counted(0, 0)
    );
}
