//! The agent's tools: one table says what each is and which grant enables it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bulkhead_proto::guest::v1::inbound::Chat;
use bulkhead_proto::guest::v1::outbound::ChangeRequest;
use bulkhead_proto::sandbox::WORKSPACE;
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use super::files::Workspace;
use super::{clip, http};
use crate::queues::Queues;

pub const MAX_OUTPUT_BYTES: usize = 64 << 10;
/// How long `request_change` with `wait` holds up a turn.
const DECISION_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Tool {
    pub name: &'static str,
    pub description: &'static str,
    /// The word in `enabled_tools` that it needs, if any.
    needs: Option<&'static str>,
    required: &'static [&'static str],
    /// The name, JSON type and meaning of each.
    parameters: &'static [(&'static str, &'static str, &'static str)],
}

const PATH: (&str, &str, &str) = ("path", "string", "Relative to the workspace.");

static TOOLS: [Tool; 6] = [
    Tool {
        name: "read_file",
        description: "Reads a text file in the workspace.",
        needs: Some("read"),
        required: &["path"],
        parameters: &[PATH],
    },
    Tool {
        name: "list_files",
        description: "Lists one directory of the workspace, by default its root.",
        needs: Some("read"),
        required: &[],
        parameters: &[PATH],
    },
    Tool {
        name: "write_file",
        description: "Creates or replaces a file in the workspace, and any missing directories.",
        needs: Some("write"),
        required: &["path", "content"],
        parameters: &[PATH, ("content", "string", "The whole file.")],
    },
    Tool {
        name: "edit_file",
        description: "Replaces one piece of text in a file in the workspace.",
        needs: Some("write"),
        required: &["path", "old", "new"],
        parameters: &[
            PATH,
            (
                "old",
                "string",
                "Text that occurs exactly once in the file.",
            ),
            ("new", "string", "What replaces it."),
        ],
    },
    Tool {
        name: "http_fetch",
        description: "Fetches a URL with GET. Only approved hosts answer.",
        needs: Some("http_fetch"),
        required: &["url"],
        parameters: &[("url", "string", "An https:// or http:// URL.")],
    },
    Tool {
        name: "request_change",
        description: "Asks a person for a permission that you lack. Nothing changes until they \
            approve it. Newly enabled tools appear with the user's next message.",
        needs: None,
        required: &["kind", "value", "reason"],
        parameters: &[
            (
                "kind",
                "string",
                "One of egress, tunnel, enabled_tools, model, limits, persona, image, workspace.",
            ),
            (
                "value",
                "string",
                "For egress, a host such as pypi.org. For enabled_tools, a list such as read,write,http_fetch.",
            ),
            ("reason", "string", "Why you need it."),
            ("wait", "boolean", "Whether to wait for the decision."),
        ],
    },
];

impl Tool {
    pub fn schema(&self) -> Value {
        let property = |&(name, kind, meaning): &(&str, &str, &str)| {
            (
                name.to_owned(),
                json!({ "type": kind, "description": meaning }),
            )
        };
        let properties: Map<_, _> = self.parameters.iter().map(property).collect();
        json!({ "type": "object", "properties": properties, "required": self.required })
    }
}

/// A model's request to run a tool.
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

/// A tool's output or its problem. Either goes to the model, and neither ends the turn.
pub type ToolResult = Result<String, String>;

/// The tools of one turn.
pub struct Toolbox<'a> {
    chat: &'a Chat,
    queues: &'a Queues,
}

impl<'a> Toolbox<'a> {
    pub fn new(chat: &'a Chat, queues: &'a Queues) -> Self {
        Self { chat, queues }
    }

    pub fn offered(&self) -> impl Iterator<Item = &'static Tool> {
        TOOLS.iter().filter(|tool| self.lacking(tool).is_none())
    }

    pub async fn run(&self, call: &Call) -> ToolResult {
        match self.dispatch(call).await {
            Ok(output) => Ok(clip(output, MAX_OUTPUT_BYTES)),
            Err(error) => Err(clip(format!("{error:#}"), MAX_OUTPUT_BYTES)),
        }
    }

    async fn dispatch(&self, call: &Call) -> Result<String> {
        let tool = TOOLS.iter().find(|tool| tool.name == call.name);
        if let Some(word) = tool.and_then(|tool| self.lacking(tool)) {
            bail!(
                "this tool is not enabled; request a change of kind enabled_tools with the value {word}"
            );
        }
        let files = Workspace::at(WORKSPACE.as_ref());
        match call.name.as_str() {
            "read_file" => files.read(call.text("path")?),
            "list_files" => files.list(call.text("path").unwrap_or(".")),
            "write_file" => files.write(call.text("path")?, call.text("content")?),
            "edit_file" => files.edit(call.text("path")?, call.text("old")?, call.text("new")?),
            "http_fetch" => http::fetch(call.text("url")?).await,
            "request_change" => self.request_change(call).await,
            _ => bail!("there is no such tool"),
        }
    }

    async fn request_change(&self, call: &Call) -> Result<String> {
        let request = ChangeRequest {
            kind: call.text("kind")?.to_owned(),
            value: call.text("value").unwrap_or_default().to_owned(),
            reason: call.text("reason").unwrap_or_default().to_owned(),
            reply_to: self.chat.message_sequence,
        };
        let mut asked = self.queues.request_change(request).await?;
        if call.arguments["wait"] == true {
            // If time runs out, the summary says that it is still pending.
            let _ = timeout(DECISION_TIMEOUT, asked.decided()).await;
        }
        Ok(asked.summary())
    }

    fn lacking(&self, tool: &Tool) -> Option<&'static str> {
        let enabled = &self.chat.enabled_tools;
        tool.needs
            .filter(|word| !enabled.iter().any(|enabled| enabled == word))
    }
}

impl Call {
    fn text(&self, name: &str) -> Result<&str> {
        let text = self.arguments[name].as_str();
        text.with_context(|| {
            format!("the arguments must be a JSON object with the string `{name}`")
        })
    }
}

/// A line for the chat, such as `read_file notes.txt`.
pub fn describe(call: &Call, result: &ToolResult) -> String {
    let subjects = ["path", "url", "kind", "value"].map(|name| call.text(name).ok());
    let words: Vec<&str> = [call.name.as_str()]
        .into_iter()
        .chain(subjects.into_iter().flatten())
        .collect();
    match result {
        Ok(_) => words.join(" "),
        Err(problem) => format!("{} failed: {problem}", words.join(" ")),
    }
}
