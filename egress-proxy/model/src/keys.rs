//! What each key of a request means, and which spellings count as the same key.

use std::borrow::Cow;

use crate::Malformed;
use crate::lists::List;

/// How the value under a key is read. The items of an array are read as the array is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The body itself.
    Top,
    /// Anything with no meaning of its own. The keys inside it still have theirs.
    Other,
    /// The client's own data, such as a schema or a tool's arguments. No server acts on its keys.
    Data,
    /// A message, block or source, whose `type` must be listed.
    Content,
    /// A map from names of the client's choosing to content.
    Variables,
    /// A tool, whose `type` must be listed.
    Tool,
    /// An object's `type`.
    Type,
    /// A model's name.
    Model,
    /// A URL, which is fetched unless it is a `data:` one.
    Url,
    /// Base64, in whose place some servers take a URL.
    Encoded,
    /// Names something that the server stores or runs, and so needs `source:KEY`.
    Reference,
}

#[rustfmt::skip]
const PLACES: &[(Place, List)] = &[
    (Place::Type, &["type"]),
    (Place::Content, &["content", "messages", "source", "output", "system", "instructions"]),
    (Place::Data, &[
        "input", "arguments", "input_examples", "input_schema", "output_schema", "parameters",
        "schema", "json_schema", "guided_json", "structured_outputs", "logit_bias", "metadata",
        "client_metadata", "internal_chat_message_metadata_passthrough", "provider_specific_fields",
        // What a tool did or cited in an earlier turn. What it returned may be shown to the model
        // again, so that is not here.
        "action", "annotations", "citations", "state_changes", "tabs",
        // Settings that the grant for their tool covers.
        "headers", "server_url", "url_sources",
    ]),
    (Place::Tool, &["tools", "definition"]),
    (Place::Model, &["model", "models"]),
    (Place::Variables, &["variables"]),
    (Place::Encoded, &["file_data", "image", "input_audio", "input_video", "video"]),
    (Place::Reference, &[
        "file_id", "file_ids", "buffer_id", "container_id", "skill_id", "video_id",
        "comparison_response_id", "chat_template", "audio_embeds", "image_embeds", "prompt_embeds",
    ]),
];

impl Place {
    /// The place of the value under `key`, in an object that stands here.
    pub fn under(self, key: &str) -> Result<Self, Malformed> {
        match (self, key) {
            (Self::Data, _) | (Self::Top, "mcp_servers" | "safeguards") => return Ok(Self::Data),
            (Self::Variables, _) | (Self::Top, "input") => return Ok(Self::Content),
            _ => {}
        }
        if let Some((place, _)) = PLACES.iter().find(|(_, keys)| keys.contains(&key)) {
            return Ok(*place);
        }
        check_spelling(key, PLACES.iter().map(|(_, keys)| *keys))?;
        Ok(match self {
            _ if folded(key).rev().take(3).eq("url".chars().rev()) => Self::Url,
            Self::Encoded => Self::Encoded,
            _ => Self::Other,
        })
    }
}

/// Refuses a key that is in none of the lists, but that a lenient server would take for one that is.
pub fn check_spelling(key: &str, lists: impl Iterator<Item = List>) -> Result<(), Malformed> {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    if key.bytes().all(is_plain) {
        return Ok(());
    }
    if key.contains('\0') {
        return Err(Malformed::about(
            key,
            "has a NUL, where some servers would end it",
        ));
    }
    let mut known = lists.flatten();
    match known.find(|known| folded(known).eq(folded(key))) {
        Some(known) => Err(Malformed::about(key, &format!("must be spelt `{known}`"))),
        None => Ok(()),
    }
}

/// Refuses an object that has one key twice, as servers differ on which value counts.
pub fn check_unique(place: Place, keys: &mut [Cow<str>]) -> Result<(), Malformed> {
    // A schema may well have both `-c` and `-C`.
    let order = |a: &Cow<str>, b: &Cow<str>| match place {
        Place::Data | Place::Variables => a.cmp(b),
        _ => folded(a).cmp(folded(b)),
    };
    keys.sort_unstable_by(order);
    match keys.array_windows().find(|[a, b]| order(a, b).is_eq()) {
        Some([key, _]) => Err(Malformed::about(key, "is a duplicate key; send it once")),
        None => Ok(()),
    }
}

/// A key as the most lenient servers read it: Go ignores case, even in the Kelvin sign and the long
/// s, and protobuf takes `imageUrl` for `image_url`.
fn folded(key: &str) -> impl DoubleEndedIterator<Item = char> {
    key.chars().filter_map(|c| match c {
        '_' | '-' => None,
        '\u{212a}' => Some('k'),
        '\u{17f}' => Some('s'),
        '\u{130}' | '\u{131}' => Some('i'),
        _ => Some(c.to_ascii_lowercase()),
    })
}
