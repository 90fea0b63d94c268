//! Paths that cannot leave their tree.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Error, MAX_DEPTH, MAX_PATH_BYTES, Result};

/// A relative path with no empty, `.` or `..` component. The empty path is the tree's root.
///
/// Paths sort by component, so what a folder holds comes straight after it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct TreePath(Vec<u8>);

impl TreePath {
    pub const ROOT: Self = Self(Vec::new());

    /// Takes only the one exact spelling, as streams must use.
    pub fn parse(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let path = Self(bytes.into());
        let problem = if path.0.len() > MAX_PATH_BYTES || path.names().count() > MAX_DEPTH {
            "is too long or too deep"
        } else if path.names().any(|name| name == b"..") {
            "has `..` in it; name the place directly"
        } else if path.0.contains(&0) || path.names().any(|name| matches!(name, b"" | b".")) {
            "is not a plain relative path"
        } else {
            return Ok(path);
        };
        let shown = path.to_string().chars().take(200).collect();
        Err(Error::BadPath(shown, problem))
    }

    /// Forgives what people type: `./`, and slashes that are doubled or at either end.
    pub fn tidy(bytes: &[u8]) -> Result<Self> {
        let names = bytes.split(|&byte| byte == b'/');
        let names: Vec<_> = names.filter(|name| !matches!(*name, b"" | b".")).collect();
        Self::parse(names.join(&b'/'))
    }

    pub fn join(&self, rest: &[u8]) -> Result<Self> {
        match (self.is_root(), rest.is_empty()) {
            (false, false) => Self::parse([&self.0, b"/".as_slice(), rest].concat()),
            _ => Self::parse([&self.0, rest].concat()),
        }
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        let names = self.0.split(|&byte| byte == b'/');
        names.skip(usize::from(self.is_root()))
    }

    /// The last component.
    pub fn name(&self) -> &[u8] {
        let name = self.0.rsplit(|&byte| byte == b'/').next();
        name.unwrap_or_default()
    }

    /// The root is its own parent.
    pub fn parent(&self) -> Self {
        let slash = self.0.iter().rposition(|&byte| byte == b'/');
        Self(self.0[..slash.unwrap_or(0)].to_vec())
    }

    /// The folders above it, nearest first, without the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        let parents = std::iter::successors(Some(self.parent()), |path| Some(path.parent()));
        parents.take_while(|path| !path.is_root())
    }

    /// Whether this is `other`, or inside it.
    pub fn is_within(&self, other: &Self) -> bool {
        let rest = self.0.strip_prefix(other.0.as_slice());
        other.is_root() || rest.is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// The spelling under which a disk that ignores case would file it.
    pub(crate) fn folded(&self) -> String {
        fold(&self.to_string())
    }
}

pub(crate) fn fold(text: &str) -> String {
    let is_ignorable = |c: &char| {
        matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}'
            | '\u{206a}'..='\u{206f}' | '\u{feff}')
    };
    let text = text.to_uppercase().to_lowercase();
    text.chars().filter(|c| !is_ignorable(c)).collect()
}

impl Ord for TreePath {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |byte: &u8| if *byte == b'/' { 0 } else { *byte };
        match self.0.iter().zip(&other.0).find(|(a, b)| a != b) {
            Some((a, b)) => rank(a).cmp(&rank(b)),
            None => self.0.len().cmp(&other.0.len()),
        }
    }
}

impl PartialOrd for TreePath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Bytes that are not UTF-8 show as `\xNN`.
impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() {
            return f.write_str(".");
        }
        (self.0.utf8_chunks())
            .try_for_each(|chunk| write!(f, "{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
    }
}

impl fmt::Debug for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.as_path())
    }
}
