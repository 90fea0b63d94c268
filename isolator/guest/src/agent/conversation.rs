//! One turn's messages, in the shape of Anthropic Messages or of OpenAI Chat.

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use super::model::{Api, Model};
use super::tools::{Call, Tool, ToolResult};

const MAX_OUTPUT_TOKENS: u32 = 8192;
const MAX_REQUEST_BYTES: usize = 4 << 20;

pub struct Conversation {
    api: Api,
    request: Value,
}

/// What the model said, and the tools that it wants run.
pub struct Step {
    pub text: String,
    pub calls: Vec<Call>,
}

impl Conversation {
    pub fn new<'a>(model: Model, persona: &str, tools: impl Iterator<Item = &'a Tool>) -> Self {
        let Model { api, name } = model;
        let tools: Vec<Value> = tools.map(|tool| declare(api, tool)).collect();
        let request = json!({ "model": name, "tools": tools, "messages": [] });
        let mut conversation = Self { api, request };
        conversation.request[match api {
            Api::Anthropic => "max_tokens",
            Api::OpenAi => "max_completion_tokens",
        }] = MAX_OUTPUT_TOKENS.into();
        match api {
            _ if persona.is_empty() => {}
            Api::Anthropic => conversation.request["system"] = persona.into(),
            Api::OpenAi => conversation.say("system", persona),
        }
        conversation
    }

    pub fn say(&mut self, role: &str, text: &str) {
        // A blank message in the history would make Anthropic refuse every later turn.
        let text = if text.trim().is_empty() {
            "(empty)"
        } else {
            text
        };
        self.push(json!({ "role": role, "content": text }));
    }

    /// Calls the model, and adds its message to the conversation.
    pub async fn step(&mut self) -> Result<Step> {
        let body = serde_json::to_vec(&self.request)?;
        ensure!(
            body.len() <= MAX_REQUEST_BYTES,
            "the turn has outgrown {MAX_REQUEST_BYTES} bytes; ask for less at once"
        );
        let (path, read): (_, fn(&Value) -> _) = match self.api {
            Api::Anthropic => ("/v1/messages", read_anthropic),
            Api::OpenAi => ("/v1/chat/completions", read_openai),
        };
        let response = self.api.call(Method::POST, path, body).await?;
        let (message, step) = read(&response).context("the model's answer holds no message")?;
        self.push(message);
        Ok(step)
    }

    pub fn report(&mut self, results: Vec<(Call, ToolResult)>) {
        let results = results.into_iter().map(|(call, result)| match result {
            Ok(output) => (call.id, output, false),
            Err(problem) => (call.id, format!("error: {problem}"), true),
        });
        match self.api {
            Api::Anthropic => {
                let blocks = results.map(|(id, text, failed)| {
                    json!({ "type": "tool_result", "tool_use_id": id, "content": text, "is_error": failed })
                });
                self.push(json!({ "role": "user", "content": blocks.collect::<Value>() }));
            }
            Api::OpenAi => results.for_each(|(id, text, _)| {
                self.push(json!({ "role": "tool", "tool_call_id": id, "content": text }));
            }),
        }
    }

    fn push(&mut self, message: Value) {
        let messages = self.request["messages"].as_array_mut();
        messages.expect("`new` made this array").push(message);
    }
}

fn declare(api: Api, tool: &Tool) -> Value {
    let (name, description, schema) = (tool.name, tool.description, tool.schema());
    match api {
        Api::Anthropic => {
            json!({ "name": name, "description": description, "input_schema": schema })
        }
        Api::OpenAi => json!({
            "type": "function",
            "function": { "name": name, "description": description, "parameters": schema },
        }),
    }
}

/// The blocks go back as they came, since a model that thinks needs its signed thoughts again.
fn read_anthropic(response: &Value) -> Option<(Value, Step)> {
    let blocks = response["content"].as_array()?;
    let of_type = |kind: &'static str| blocks.iter().filter(move |block| block["type"] == kind);
    let calls = of_type("tool_use").map(|block| Call {
        id: text(&block["id"]),
        name: text(&block["name"]),
        arguments: block["input"].clone(),
    });
    let step = Step {
        text: of_type("text").map(|block| text(&block["text"])).collect(),
        calls: calls.collect(),
    };
    Some((json!({ "role": "assistant", "content": blocks }), step))
}

fn read_openai(response: &Value) -> Option<(Value, Step)> {
    let message = response["choices"].get(0)?.get("message")?;
    let (content, tool_calls) = (&message["content"], &message["tool_calls"]);
    let calls = tool_calls
        .as_array()
        .into_iter()
        .flatten()
        .map(|call| Call {
            id: text(&call["id"]),
            name: text(&call["function"]["name"]),
            arguments: match &call["function"]["arguments"] {
                Value::String(encoded) => serde_json::from_str(encoded).unwrap_or_default(),
                // Some compatible servers send the object itself.
                decoded => decoded.clone(),
            },
        });
    let step = Step {
        text: text(content) + &text(&message["refusal"]),
        calls: calls.collect(),
    };
    Some((
        json!({ "role": "assistant", "content": content, "tool_calls": tool_calls }),
        step,
    ))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
