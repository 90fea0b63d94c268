//! Picks the usage and the amount of output from JSON that arrives in pieces.
//!
//! One document can be megabytes long, so it is never held. This only follows strings and
//! brackets, to know where it is; `serde_json` parses the small `usage` object. That is read only
//! where a provider puts it, never from text or arguments that the model was told to write.

use super::usage::Usage;

const MAX_USAGE_BYTES: usize = 64 * 1024;
/// Longer than any key that matters here.
const MAX_KEY_BYTES: usize = 16;
/// How many levels have their keys remembered.
const KEPT_LEVELS: usize = 8;

#[derive(Default)]
pub struct Found {
    pub usage: Option<Usage>,
    /// Whether the usage is that of Anthropic's `message_start`, which a later one completes.
    pub is_opening: bool,
    pub output_bytes: u64,
}

#[derive(Default)]
pub struct Scanner {
    /// Streams repeat their output at the end, so only their deltas are counted.
    is_stream: bool,
    found: Found,
    depth: usize,
    /// For each open object, the key whose value is being read.
    path: [Key; KEPT_LEVELS],
    in_string: bool,
    after_backslash: bool,
    /// The start of the latest string, which is a key if a colon follows.
    string: Vec<u8>,
    /// The bytes of a `usage` object that is still open, and the depth around it.
    capture: Option<(Vec<u8>, usize)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Key {
    /// In an array, or before a key's colon.
    #[default]
    None,
    Usage,
    Message,
    Response,
    Delta,
    Output,
    /// Holds a label or a signature, and no output.
    Label,
    Other,
}

impl Scanner {
    pub fn new(is_stream: bool) -> Self {
        Self {
            is_stream,
            ..Self::default()
        }
    }

    pub fn found(&self) -> &Found {
        &self.found
    }

    /// Gets ready for the next document.
    pub fn reset(&mut self) {
        *self = Self {
            string: std::mem::take(&mut self.string),
            ..Self::new(self.is_stream)
        };
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while let Some(&byte) = bytes.first() {
            let is_text = self.in_string && !self.after_backslash && !matches!(byte, b'"' | b'\\');
            let length = match is_text {
                true => memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()),
                false => 1,
            };
            let run;
            (run, bytes) = bytes.split_at(length);
            self.keep(run);
            match byte {
                _ if is_text || self.after_backslash => self.text(run),
                b'\\' => self.after_backslash = self.in_string,
                b'"' if self.in_string => self.in_string = false,
                _ => self.structure(byte),
            }
        }
    }

    fn text(&mut self, run: &[u8]) {
        self.after_backslash = false;
        let room = MAX_KEY_BYTES - self.string.len();
        self.string.extend(&run[..run.len().min(room)]);

        let path = self.path();
        let is_output = match self.is_stream {
            true => matches!(path, [Key::Delta, ..] | [Key::Output, _, Key::Delta, ..]),
            false => matches!(path, [Key::Output, ..]),
        };
        if is_output && !matches!(path, [.., Key::None | Key::Label]) {
            self.found.output_bytes += run.len() as u64;
        }
    }

    fn structure(&mut self, byte: u8) {
        match byte {
            b'"' => {
                self.in_string = true;
                self.string.clear();
            }
            b':' => self.set_key(Key::named(&self.string)),
            b',' => self.set_key(Key::None),
            b'{' | b'[' => {
                let is_usage = matches!(
                    self.path(),
                    [Key::Usage] | [Key::Message | Key::Response, Key::Usage]
                );
                if is_usage && byte == b'{' {
                    self.capture = Some((vec![byte], self.depth));
                }
                self.depth += 1;
                self.set_key(Key::None);
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                if let Some((json, _)) = self.capture.take_if(|(_, depth)| *depth == self.depth) {
                    self.found.usage = Usage::parse(&json);
                    self.found.is_opening = self.path[0] == Key::Message;
                }
            }
            _ => {}
        }
    }

    fn keep(&mut self, run: &[u8]) {
        match &mut self.capture {
            Some((json, _)) if json.len() + run.len() <= MAX_USAGE_BYTES => json.extend(run),
            capture => *capture = None,
        }
    }

    fn path(&self) -> &[Key] {
        &self.path[..self.depth.min(KEPT_LEVELS)]
    }

    fn set_key(&mut self, key: Key) {
        if let Some(slot) = self.path.get_mut(self.depth.wrapping_sub(1)) {
            *slot = key;
        }
    }
}

impl Key {
    fn named(name: &[u8]) -> Self {
        match name {
            b"usage" => Self::Usage,
            b"message" => Self::Message,
            b"response" => Self::Response,
            b"delta" => Self::Delta,
            b"choices" | b"content" | b"output" => Self::Output,
            b"type" | b"role" | b"id" | b"call_id" | b"status" | b"signature"
            | b"finish_reason" | b"stop_reason" => Self::Label,
            _ => Self::Other,
        }
    }
}
