//! Request paths, and the patterns that grants match them with.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode;

use crate::Invalid;

const MAX_PATH_BYTES: usize = 8192;
const MAX_PATTERN_BYTES: usize = 1024;
/// How many layers of percent-encoding a path may have.
const MAX_DECODINGS: usize = 4;

/// The path of a request, without its query, that no server can read as climbing upwards.
///
/// Nothing is normalised: a doubtful path is refused, so that the upstream can be sent exactly
/// the bytes that were judged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestPath {
    raw: String,
    decoded: Vec<u8>,
}

impl RequestPath {
    /// The path as the client sent it.
    pub fn as_str(&self) -> &str {
        &self.raw
    }
}

impl FromStr for RequestPath {
    type Err = Invalid;

    fn from_str(raw: &str) -> Result<Self, Invalid> {
        if raw.len() > MAX_PATH_BYTES {
            return Err(invalid!("the path is longer than {MAX_PATH_BYTES} bytes"));
        }
        let plain = |byte: u8| byte.is_ascii_graphic() && !b"?#".contains(&byte);
        if !raw.starts_with('/') || !raw.bytes().all(plain) {
            return Err(invalid!(
                "a path starts with '/', has no query, and percent-encodes the rest"
            ));
        }
        // Some servers decode more than once, so every layer must be harmless.
        let mut layer = raw.as_bytes().to_vec();
        for _ in 0..MAX_DECODINGS {
            let next = decode(&layer);
            if may_climb(&next) {
                break;
            }
            if next == layer {
                return Ok(Self {
                    raw: raw.to_owned(),
                    decoded: decode(raw.as_bytes()),
                });
            }
            layer = next;
        }
        Err(invalid!(
            "a path cannot hold '.' or '..' segments, backslashes or control characters"
        ))
    }
}

fn decode(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

fn may_climb(path: &[u8]) -> bool {
    let is_dots = |segment: &[u8]| {
        // Servers variously drop what follows `;`, `?` or `#`, and trailing spaces.
        let name = segment
            .split(|byte| b";?#".contains(byte))
            .next()
            .unwrap_or_default();
        matches!(name.trim_ascii(), b"." | b"..")
    };
    path.iter()
        .any(|&byte| byte == b'\\' || byte.is_ascii_control())
        || segments(path).any(is_dots)
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').skip(1)
}

/// A path in which `*` matches within one segment, and a `**` segment matches any number of them.
///
/// Both sides are percent-decoded before they are split, so npm's `/@scope%2Fname` has two
/// segments. Write `%2A` for a literal star.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PathPattern {
    text: String,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Segment {
    Any,
    /// The literal pieces between stars.
    Pieces(Vec<Vec<u8>>),
}

impl PathPattern {
    /// Matches every path.
    pub fn all() -> Self {
        Self {
            text: "/**".to_owned(),
            segments: vec![Segment::Any],
        }
    }

    /// Matches this path alone. `None` if it is too long for a pattern.
    pub fn exact(path: &RequestPath) -> Option<Self> {
        path.raw.replace('*', "%2A").parse().ok()
    }

    pub fn matches(&self, path: &RequestPath) -> bool {
        let path: Vec<&[u8]> = segments(&path.decoded).collect();
        // `reached[n]`: the pattern so far can match exactly the first n segments.
        let mut reached = vec![false; path.len() + 1];
        reached[0] = true;
        for segment in &self.segments {
            match segment {
                Segment::Any => (1..reached.len()).for_each(|n| reached[n] |= reached[n - 1]),
                Segment::Pieces(pieces) => {
                    for n in (0..path.len()).rev() {
                        // Servers merge `//`, which would shift the rest into a star's place.
                        let vanishes = path[n].is_empty() && n + 1 < path.len();
                        let fits = pieces_match(pieces, path[n]) && !(vanishes && pieces.len() > 1);
                        reached[n + 1] = reached[n] && fits;
                    }
                    reached[0] = false;
                }
            }
        }
        reached[path.len()]
    }
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > MAX_PATTERN_BYTES {
            return Err(invalid!(
                "a path pattern is at most {MAX_PATTERN_BYTES} bytes"
            ));
        }
        text.parse::<RequestPath>()
            .map_err(|why| invalid!("{text:?} is not a path pattern: {why}"))?;
        let segment = |segment: &str| match segment {
            "**" => Ok(Segment::Any),
            _ if segment.contains("**") => Err(invalid!(
                "in {text:?}, '**' must be a whole segment, as in /repos/acme/**"
            )),
            _ => Ok(Segment::Pieces(
                segment
                    .split('*')
                    .map(|piece| decode(piece.as_bytes()))
                    .collect(),
            )),
        };
        let slashes = text.replace("%2F", "/").replace("%2f", "/");
        let segments = slashes
            .split('/')
            .skip(1)
            .map(segment)
            .collect::<Result<_, _>>()?;
        Ok(Self {
            text: text.to_owned(),
            segments,
        })
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

serde_as_text!(PathPattern);

/// Whether `text` fits a pattern in which `*` matches any run of characters.
pub fn wildcard_matches(pattern: &str, text: &str) -> bool {
    pieces_match(&pattern.split('*').collect::<Vec<_>>(), text.as_bytes())
}

fn pieces_match(pieces: &[impl AsRef<[u8]>], text: &[u8]) -> bool {
    let [first, middle @ .., last] = pieces else {
        return pieces.first().is_some_and(|only| only.as_ref() == text);
    };
    let between = text
        .strip_prefix(first.as_ref())
        .and_then(|rest| rest.strip_suffix(last.as_ref()));
    let after = |rest: &[u8], piece: &[u8]| {
        (0..=rest.len())
            .find(|&at| rest[at..].starts_with(piece))
            .map(|at| at + piece.len())
    };
    between
        .and_then(|between| {
            middle.iter().try_fold(between, |rest, piece| {
                Some(&rest[after(rest, piece.as_ref())?..])
            })
        })
        .is_some()
}
