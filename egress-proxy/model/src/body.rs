//! Judges the parts of a request's body, as `walk` comes upon them.

use std::borrow::Cow;

use bulkhead_grants::{Api, Extra};

use crate::keys::{self, Place};
use crate::lists::{self, List, RECORDS_WITH_URL, UNTYPED_TOOL_KEYS, covers};
use crate::needs::Needs;
use crate::walk::{self, Value};
use crate::{Malformed, TEXT_BYTES_PER_TOKEN};

/// Images and PDFs cost far fewer tokens than their base64 would as text.
const ATTACHMENT_BYTES_PER_TOKEN: u64 = 64;

/// What a body says about its cost.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub model: Option<String>,
    pub is_streamed: bool,
    pub input_estimate: u64,
    /// For each choice. `u64::MAX` stands for a request to have no limit.
    pub max_tokens: Option<u64>,
    pub choices: Option<u64>,
}

pub fn inspect(
    api: Api,
    fields: &'static [List],
    body: &[u8],
    needs: &mut Needs,
) -> Result<Summary, Malformed> {
    let mut judge = Judge {
        api,
        fields,
        needs,
        summary: Summary::default(),
        attachment_bytes: 0,
    };
    walk::walk(body, &mut judge)?;
    if judge.summary.model.is_none() {
        judge.needs.add_model("")?;
    }
    let attachments = judge.attachment_bytes as u64;
    let prose = (body.len() as u64).saturating_sub(attachments);
    judge.summary.input_estimate =
        prose.div_ceil(TEXT_BYTES_PER_TOKEN) + attachments.div_ceil(ATTACHMENT_BYTES_PER_TOKEN);
    Ok(judge.summary)
}

pub struct Judge<'a> {
    api: Api,
    fields: &'static [List],
    needs: &'a mut Needs,
    summary: Summary,
    attachment_bytes: usize,
}

/// What can only be judged once an object ends, since its keys come in any order.
#[derive(Default)]
pub struct Object<'de> {
    pub kind: Option<Cow<'de, str>>,
    has_id: bool,
    has_content: bool,
    has_remote_url: bool,
    runs_locally: bool,
    data_bytes: usize,
}

impl Judge<'_> {
    /// Whether a string is a URL for the server to fetch.
    pub fn string(&mut self, place: Place, text: &str) -> Result<bool, Malformed> {
        let is_inline = match place {
            Place::Url => text.starts_with("data:"),
            Place::Encoded => text.starts_with("data:") || !text.contains(':'),
            Place::Model => return self.needs.add_model(text).map(|()| false),
            _ => return Ok(false),
        };
        if is_inline {
            self.attachment_bytes += text.len();
        }
        Ok(!is_inline)
    }

    /// One key of an object that stands in `outer`, and its value, which stands in `inner`.
    pub fn entry<'de>(
        &mut self,
        (outer, inner): (Place, Place),
        key: &str,
        value: Value<'de>,
        object: &mut Object<'de>,
    ) -> Result<(), Malformed> {
        if outer == Place::Top {
            self.field(key, &value)?;
        }
        match (inner, key, value) {
            (_, _, Value::Null) => {}
            (Place::Reference, ..) => self.needs.add(Extra::Source, key)?,
            (Place::Type, _, Value::Name(kind)) => object.kind = Some(kind),
            (Place::Type, ..) if matches!(outer, Place::Content | Place::Tool) => {
                return Err(Malformed::about(key, "must be a string"));
            }
            (_, "url", Value::RemoteUrl) => object.has_remote_url = true,
            (_, _, Value::RemoteUrl) => self.needs.add(Extra::Source, "url")?,
            (_, "source", Value::Object { kind: Some(kind) }) if is_record(&kind) => {
                self.needs.add(Extra::Source, "url")?;
            }
            (_, "id", _) => object.has_id = true,
            (_, "content" | "tool_calls", _) => object.has_content = true,
            (_, "data", Value::Text { bytes }) => object.data_bytes = bytes,
            (_, "environment", Value::Object { kind }) => {
                object.runs_locally = kind.is_some_and(|kind| kind == "local");
            }
            // In a message, this names audio that the provider stored.
            (_, "audio", _) if outer == Place::Content => self.needs.add(Extra::Source, key)?,
            _ => {}
        }
        Ok(())
    }

    /// An object that has ended.
    pub fn object(
        &mut self,
        place: Place,
        object: &Object,
        keys: &[Cow<str>],
    ) -> Result<(), Malformed> {
        let kind = object.kind.as_deref();
        // Only a block is a record. Servers ignore a stray `type` in, say, an `image_url`.
        let is_block = self.api == Api::Anthropic && place == Place::Content;
        if object.has_remote_url && !(is_block && kind.is_some_and(is_record)) {
            self.needs.add(Extra::Source, "url")?;
        }
        match (place, kind) {
            (Place::Content, Some(kind)) if !covers(lists::content_types(self.api), kind) => {
                self.needs.add(Extra::Source, kind)?;
            }
            (Place::Content, Some("base64")) => self.attachment_bytes += object.data_bytes,
            // The `type` of a reference is optional.
            (Place::Content, None) if object.has_id && !object.has_content => {
                self.needs.add(Extra::Source, "item_reference")?;
            }
            (Place::Tool, Some("shell")) if self.api == Api::OpenAi && object.runs_locally => {}
            (Place::Tool, Some(kind)) if !covers(lists::tool_types(self.api), kind) => {
                self.needs.add(Extra::Tool, kind)?;
            }
            (Place::Tool, None) if self.api == Api::OpenAi => {
                for key in keys.iter().filter(|key| !covers(UNTYPED_TOOL_KEYS, key)) {
                    self.needs.add(Extra::Tool, key)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// A top-level field. One that is null asks for nothing.
    fn field(&mut self, key: &str, value: &Value) -> Result<(), Malformed> {
        if !self.fields.iter().any(|list| list.contains(&key)) {
            keys::check_spelling(key, self.fields.iter().copied())?;
            return match value {
                Value::Null => Ok(()),
                _ => self.needs.add(Extra::Field, key),
            };
        }
        let summary = &mut self.summary;
        match (key, value) {
            (_, Value::Null) => {}
            ("model", Value::Name(name)) => summary.model = Some(name.to_string()),
            ("model", _) => return Err(Malformed::about(key, "must be a string")),
            ("stream", value) => summary.is_streamed = matches!(value, Value::True),
            ("n", value) => summary.choices = Some(count(key, value)?),
            ("max_tokens" | "max_completion_tokens" | "max_output_tokens", value) => {
                summary.max_tokens = summary.max_tokens.max(Some(count(key, value)?));
            }
            _ => {}
        }
        Ok(())
    }
}

fn is_record(kind: &str) -> bool {
    RECORDS_WITH_URL.contains(&kind)
}

/// Some servers read a count below one as having no limit.
fn count(key: &str, value: &Value) -> Result<u64, Malformed> {
    match *value {
        Value::Number(number) if number >= 1.0 => Ok(number.ceil() as u64),
        Value::Number(_) => Ok(u64::MAX),
        _ => Err(Malformed::about(key, "must be a number")),
    }
}
