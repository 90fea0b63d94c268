//! OpenAI's Responses API.

use serde_json::{Value, json};

use crate::conversation::{Conversation, items};
use crate::script::Reply;
use crate::wire::{Answer, CREATED, Dialect, Vendor, deltas, named_event};

pub struct Responses;

impl Dialect for Responses {
    const VENDOR: Vendor = Vendor::OpenAi;
    const HISTORY: &str = "input";

    fn read(request: &Value) -> Conversation<'_> {
        let mut conversation = Conversation::default();
        add_tools(&mut conversation, request, None);
        if request["input"].is_string() {
            conversation.add_user_text(&request["input"]);
        }
        for item in items(&request["input"]) {
            match item["type"].as_str() {
                Some("additional_tools") => add_tools(&mut conversation, item, None),
                Some("function_call_output" | "custom_tool_call_output") => {
                    conversation.add_result(&item["output"]);
                }
                _ if item["role"] == "user" => conversation.add_user_text(&item["content"]),
                _ => {}
            }
        }
        conversation
    }

    fn whole(answer: &Answer) -> Value {
        let (input, output) = (answer.input_tokens, answer.output_tokens());
        json!({
            "id": answer.id("resp_"), "object": "response", "created_at": CREATED,
            "status": "completed", "error": null, "incomplete_details": null,
            "model": answer.request["model"], "output": [item(answer)],
            "parallel_tool_calls": false, "tool_choice": "auto", "tools": [],
            "usage": {
                "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        })
    }

    fn stream(answer: &Answer) -> String {
        let response = Self::whole(answer);
        let mut opening = response.clone();
        opening["status"] = json!("in_progress");
        opening["output"] = json!([]);
        opening["usage"] = Value::Null;

        let mut events = vec![
            json!({"type": "response.created", "response": opening}),
            json!({"type": "response.in_progress", "response": opening}),
        ];
        events.extend(item_events(&response["output"][0]));
        events.push(json!({"type": "response.completed", "response": response}));
        let numbered = events.into_iter().enumerate().map(|(number, mut event)| {
            event["sequence_number"] = json!(number);
            named_event(&event)
        });
        numbered.collect()
    }
}

fn add_tools<'a>(
    conversation: &mut Conversation<'a>,
    holder: &'a Value,
    namespace: Option<&'a str>,
) {
    for tool in items(&holder["tools"]) {
        match tool["type"].as_str() {
            Some("namespace") => add_tools(conversation, tool, tool["name"].as_str()),
            _ => conversation.add_tool(&tool["name"], &tool["parameters"], namespace),
        }
    }
}

fn item(answer: &Answer) -> Value {
    let call = match &answer.reply {
        Reply::Call(call) => call,
        Reply::Text(text) => {
            return json!({
                "type": "message", "id": answer.id("msg_"), "status": "completed",
                "role": "assistant", "content": [text_part(text)],
            });
        }
    };
    let (kind, prefix, field, content) = match &call.arguments {
        Value::String(input) => ("custom_tool_call", "ctc_", "input", input.clone()),
        arguments => ("function_call", "fc_", "arguments", arguments.to_string()),
    };
    let mut item = json!({
        "type": kind, "id": answer.id(prefix), "status": "completed",
        "call_id": answer.id("call_"), "name": call.name, field: content,
    });
    if let Some(namespace) = &call.namespace {
        item["namespace"] = json!(namespace);
    }
    item
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}

/// The events that build `item` up from nothing.
fn item_events(item: &Value) -> Vec<Value> {
    let (field, empty, mut events) = match item["type"].as_str() {
        Some("message") => ("content", json!([]), text_events(&item["content"][0])),
        Some("custom_tool_call") => ("input", json!(""), call_events(item, "input")),
        _ => ("arguments", json!(""), call_events(item, "arguments")),
    };
    for event in &mut events {
        event["item_id"] = item["id"].clone();
    }
    let mut opening = item.clone();
    opening["status"] = json!("in_progress");
    opening[field] = empty;
    events.insert(
        0,
        json!({"type": "response.output_item.added", "item": opening}),
    );
    events.push(json!({"type": "response.output_item.done", "item": item}));
    for event in &mut events {
        event["output_index"] = json!(0);
    }
    events
}

fn text_events(part: &Value) -> Vec<Value> {
    let text = part["text"].as_str().unwrap_or_default();
    let mut events = vec![json!({"type": "response.content_part.added", "part": text_part("")})];
    for piece in deltas(text) {
        events.push(json!({"type": "response.output_text.delta", "delta": piece, "logprobs": []}));
    }
    events.push(json!({"type": "response.output_text.done", "text": text, "logprobs": []}));
    events.push(json!({"type": "response.content_part.done", "part": part}));
    for event in &mut events {
        event["content_index"] = json!(0);
    }
    events
}

fn call_events(item: &Value, field: &str) -> Vec<Value> {
    let name = format!(
        "response.{}_{field}",
        item["type"].as_str().unwrap_or_default()
    );
    let content = item[field].as_str().unwrap_or_default();
    deltas(content)
        .map(|piece| json!({"type": format!("{name}.delta"), "delta": piece}))
        .chain([json!({"type": format!("{name}.done"), "name": item["name"], field: content})])
        .collect()
}
