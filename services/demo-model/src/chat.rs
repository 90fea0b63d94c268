//! OpenAI's Chat Completions API.

use serde_json::{Value, json};

use crate::conversation::{Conversation, items};
use crate::script::Reply;
use crate::wire::{Answer, CREATED, Dialect, Vendor, deltas};

pub struct Chat;

impl Dialect for Chat {
    const VENDOR: Vendor = Vendor::OpenAi;
    const HISTORY: &str = "messages";

    fn read(request: &Value) -> Conversation<'_> {
        let mut conversation = Conversation::default();
        for tool in items(&request["tools"]) {
            let function = &tool["function"];
            conversation.add_tool(&function["name"], &function["parameters"], None);
        }
        for message in items(&request["messages"]) {
            match message["role"].as_str() {
                Some("user") => conversation.add_user_text(&message["content"]),
                Some("tool") => conversation.add_result(&message["content"]),
                _ => {}
            }
        }
        conversation
    }

    fn whole(answer: &Answer) -> Value {
        let message = match &answer.reply {
            Reply::Text(text) => json!({"role": "assistant", "content": text, "refusal": null}),
            Reply::Call(call) => json!({
                "role": "assistant", "content": null, "refusal": null,
                "tool_calls": [{
                    "id": answer.id("call_"), "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments.to_string()},
                }],
            }),
        };
        let choices = json!([{
            "index": 0, "message": message, "logprobs": null, "finish_reason": finish_reason(answer),
        }]);
        envelope(answer, "chat.completion", choices, usage(answer))
    }

    fn stream(answer: &Answer) -> String {
        let chunk = |choices, usage| {
            let chunk = envelope(answer, "chat.completion.chunk", choices, usage);
            format!("data: {chunk}\n\n")
        };
        let delta = |delta: Value, reason: Option<&str>| {
            let choice =
                json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": reason});
            chunk(json!([choice]), Value::Null)
        };
        let mut events = String::new();
        match &answer.reply {
            Reply::Text(text) => {
                events += &delta(json!({"role": "assistant", "content": ""}), None);
                events.extend(deltas(text).map(|piece| delta(json!({"content": piece}), None)));
            }
            Reply::Call(call) => {
                let start = json!({"role": "assistant", "content": null, "tool_calls": [{
                    "index": 0, "id": answer.id("call_"), "type": "function",
                    "function": {"name": call.name, "arguments": ""},
                }]});
                events += &delta(start, None);
                for piece in deltas(&call.arguments.to_string()) {
                    let call = json!({"index": 0, "function": {"arguments": piece}});
                    events += &delta(json!({"tool_calls": [call]}), None);
                }
            }
        }
        events += &delta(json!({}), Some(finish_reason(answer)));
        if answer.request["stream_options"]["include_usage"] == true {
            events += &chunk(json!([]), usage(answer));
        }
        events + "data: [DONE]\n\n"
    }
}

fn envelope(answer: &Answer, object: &str, choices: Value, usage: Value) -> Value {
    json!({
        "id": answer.id("chatcmpl-"), "object": object, "created": CREATED,
        "model": answer.request["model"], "choices": choices, "usage": usage,
    })
}

fn finish_reason(answer: &Answer) -> &'static str {
    match answer.reply {
        Reply::Text(_) => "stop",
        Reply::Call(_) => "tool_calls",
    }
}

fn usage(answer: &Answer) -> Value {
    let (input, output) = (answer.input_tokens, answer.output_tokens());
    json!({
        "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
        "prompt_tokens_details": {"cached_tokens": 0},
    })
}
