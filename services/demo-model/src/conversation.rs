//! As much of a request as the script needs, whatever its dialect.

use serde_json::Value;

#[derive(Default)]
pub struct Conversation<'a> {
    /// What the user said last.
    pub text: String,
    /// The results of tool calls since then, in order.
    pub results: Vec<String>,
    pub tools: Vec<Tool<'a>>,
    /// How many user texts and tool results there are in all.
    pub entries: usize,
}

pub struct Tool<'a> {
    pub name: &'a str,
    /// The JSON schema of its arguments.
    pub schema: &'a Value,
    pub namespace: Option<&'a str>,
}

impl<'a> Conversation<'a> {
    pub fn add_user_text(&mut self, content: &Value) {
        self.text = text_of(content);
        self.results.clear();
        self.entries += 1;
    }

    pub fn add_result(&mut self, content: &Value) {
        self.results.push(text_of(content));
        self.entries += 1;
    }

    pub fn add_tool(&mut self, name: &'a Value, schema: &'a Value, namespace: Option<&'a str>) {
        self.tools.extend(name.as_str().map(|name| Tool {
            name,
            schema,
            namespace,
        }));
    }

    pub fn tool(&self, name: &str) -> Option<&Tool<'a>> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

/// The items of an array, or none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// In every dialect, content is a string or a list of parts, some of which have `text`.
fn text_of(content: &Value) -> String {
    if let Some(text) = content.as_str() {
        return text.to_owned();
    }
    let parts = items(content).iter();
    let texts: Vec<_> = parts.filter_map(|part| part["text"].as_str()).collect();
    texts.join("\n")
}
