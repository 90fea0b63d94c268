//! Anthropic's Messages API.

use serde_json::{Value, json};

use crate::conversation::{Conversation, items};
use crate::script::Reply;
use crate::wire::{Answer, Dialect, Vendor, deltas, named_event};

pub struct Messages;

impl Dialect for Messages {
    const VENDOR: Vendor = Vendor::Anthropic;
    const HISTORY: &str = "messages";

    fn read(request: &Value) -> Conversation<'_> {
        let mut conversation = Conversation::default();
        for tool in items(&request["tools"]) {
            conversation.add_tool(&tool["name"], &tool["input_schema"], None);
        }
        let messages = items(&request["messages"]).iter();
        for message in messages.filter(|message| message["role"] == "user") {
            let blocks = items(&message["content"]).iter();
            let results: Vec<_> = blocks
                .filter(|block| block["type"] == "tool_result")
                .collect();
            // Text beside a result is a client's reminder, and starts no new turn.
            if results.is_empty() {
                conversation.add_user_text(&message["content"]);
            }
            for result in results {
                conversation.add_result(&result["content"]);
            }
        }
        conversation
    }

    fn whole(answer: &Answer) -> Value {
        let (block, stop_reason) = match &answer.reply {
            Reply::Text(text) => (json!({"type": "text", "text": text}), "end_turn"),
            Reply::Call(call) => (
                json!({
                    "type": "tool_use", "id": answer.id("toolu_"),
                    "name": call.name, "input": call.arguments,
                }),
                "tool_use",
            ),
        };
        json!({
            "id": answer.id("msg_"), "type": "message", "role": "assistant",
            "model": answer.request["model"], "content": [block],
            "stop_reason": stop_reason, "stop_sequence": null,
            "usage": {
                "input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens(),
                "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0,
            },
        })
    }

    fn stream(answer: &Answer) -> String {
        let mut message = Self::whole(answer);
        let mut block = message["content"][0].take();
        let stop_reason = message["stop_reason"].take();
        message["content"] = json!([]);
        message["usage"]["output_tokens"] = json!(1);
        let (kind, field, content) = match &answer.reply {
            Reply::Text(text) => {
                block["text"] = json!("");
                ("text_delta", "text", text.clone())
            }
            Reply::Call(call) => {
                block["input"] = json!({});
                (
                    "input_json_delta",
                    "partial_json",
                    call.arguments.to_string(),
                )
            }
        };
        let start = [
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "index": 0, "content_block": block}),
            json!({"type": "ping"}),
        ];
        let middle = deltas(&content).map(|piece| {
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": kind, field: piece}})
        });
        let end = [
            json!({"type": "content_block_stop", "index": 0}),
            json!({
                "type": "message_delta",
                "delta": {"stop_reason": stop_reason, "stop_sequence": null},
                "usage": {"output_tokens": answer.output_tokens()},
            }),
            json!({"type": "message_stop"}),
        ];
        let events = start.into_iter().chain(middle).chain(end);
        events.map(|event| named_event(&event)).collect()
    }
}
