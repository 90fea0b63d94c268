//! What the model says: a pure function of the conversation.
//!
//! The user's last text picks a plan, which is a list of tool calls. Each turn makes the next call
//! that has no result yet. When none is left, the model answers from the results.

use serde_json::{Value, json};

use crate::conversation::Conversation;
use crate::schema;

const MAX_QUOTED_RESULT_CHARS: usize = 16 * 1024;
const MAX_QUOTED_TEXT_CHARS: usize = 400;
/// The tool that only Bulkhead's built-in agent offers.
const REQUEST_CHANGE: &str = "request_change";

pub enum Reply {
    Text(String),
    Call(ToolCall),
}

pub struct ToolCall {
    pub name: String,
    pub namespace: Option<String>,
    /// An object, or a string for a tool that takes free text.
    pub arguments: Value,
}

pub fn reply(conversation: &Conversation) -> Reply {
    dictated(conversation)
        .or_else(|| tour(conversation))
        .or_else(|| first_tool(conversation))
        .unwrap_or_else(|| {
            Reply::Text(format!(
                "You said: \"{}\". I am the scripted demo model, so I cannot think about it, \
                 but your message made the whole trip.",
                excerpt(conversation.text.trim(), MAX_QUOTED_TEXT_CHARS)
            ))
        })
}

/// Each line `call TOOL {json}` is one call, whether or not the tool is offered.
fn dictated(conversation: &Conversation) -> Option<Reply> {
    let parse = |line: &str| {
        let (name, arguments) = line.trim().strip_prefix("call ")?.split_once(' ')?;
        let arguments: Value = serde_json::from_str(arguments).ok()?;
        (arguments.is_object() || arguments.is_string())
            .then(|| call(conversation, name, arguments))
    };
    let mut plan = conversation.text.lines().filter_map(parse).peekable();
    plan.peek()?;
    let next = plan.nth(conversation.results.len());
    Some(next.unwrap_or_else(|| quote_results(conversation)))
}

/// Shows off the built-in agent: it works on a file, and then asks for more than it has.
fn tour(conversation: &Conversation) -> Option<Reply> {
    conversation.tool(REQUEST_CHANGE)?;
    let mut words = conversation.text.split(|c: char| !c.is_alphanumeric());
    words.find(|word| word.eq_ignore_ascii_case("tour"))?;

    let note = "Hello from inside the sandbox.\n";
    let reason = "I would like to read documentation on the web.";
    let mut plan = vec![
        (
            "write_file",
            json!({"path": "notes.md", "content": note}),
            "I tried writing notes.md",
        ),
        (
            "read_file",
            json!({"path": "notes.md"}),
            "I tried reading it",
        ),
        (
            REQUEST_CHANGE,
            json!({"kind": "enabled_tools", "value": "http_fetch", "reason": reason, "wait": false}),
            "I asked for the http_fetch tool",
        ),
    ];
    plan.retain(|(name, ..)| conversation.tool(name).is_some());
    if let Some((name, arguments, _)) = plan.get(conversation.results.len()) {
        return Some(call(conversation, name, arguments.clone()));
    }
    let mut summary = "Hello! I am the scripted demo model. Here is how my tour went:\n".to_owned();
    for ((.., step), result) in plan.iter().zip(&conversation.results) {
        let result = excerpt(result.trim(), MAX_QUOTED_TEXT_CHARS);
        summary += &format!("- {step}: {result}\n");
    }
    summary += "I can ask for more, but only a person can approve it.";
    Some(Reply::Text(summary))
}

/// Gives any other client one tool round trip.
fn first_tool(conversation: &Conversation) -> Option<Reply> {
    if !conversation.results.is_empty() {
        return Some(quote_results(conversation));
    }
    if conversation.tool(REQUEST_CHANGE).is_some() {
        return None;
    }
    let tool = conversation.tools.first()?;
    Some(call(
        conversation,
        tool.name,
        schema::arguments(tool.schema),
    ))
}

fn call(conversation: &Conversation, name: &str, arguments: Value) -> Reply {
    let namespace = conversation.tool(name).and_then(|tool| tool.namespace);
    Reply::Call(ToolCall {
        name: name.to_owned(),
        namespace: namespace.map(str::to_owned),
        arguments,
    })
}

fn quote_results(conversation: &Conversation) -> Reply {
    let mut text = "Done. The tools returned:".to_owned();
    for result in &conversation.results {
        text.push('\n');
        text += &excerpt(result, MAX_QUOTED_RESULT_CHARS);
    }
    Reply::Text(text)
}

fn excerpt(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
