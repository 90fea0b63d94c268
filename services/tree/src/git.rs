//! The little that copying needs to know of git's files. Git itself is never run, as a repository's
//! settings can make it run anything.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{Dir, TreePath};

const MAX_INDEX_BYTES: u64 = 512 << 20;
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MAX_POINTER_BYTES: u64 = 4096;

pub(crate) fn is_inside_git(path: &TreePath) -> bool {
    path.names().any(|name| name == b".git")
}

/// The parts of `.git` that a diff watches, since git on the host would run what they say.
pub(crate) fn is_compared(path: &TreePath) -> bool {
    match path.as_bytes() {
        b".git" | b".git/config" | b".git/hooks" => true,
        path => path.starts_with(b".git/hooks/") && !path.ends_with(b".sample"),
    }
}

/// Whether git would take a folder with these entries for a repository, whatever it is called.
pub(crate) fn is_repository(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("objects") || has("commondir"))
}

/// Where git keeps a work tree's own files, and those that it shares with other work trees.
pub(crate) fn folders(work_tree: &Path) -> Vec<PathBuf> {
    let pointer = Dir::open(work_tree).ok().and_then(|dir| pointer(&dir));
    let own = work_tree.join(pointer.unwrap_or_else(|| ".git".into()));
    let common = (Dir::open(&own).ok()).and_then(|dir| dir.read(b"commondir", MAX_POINTER_BYTES));
    let common = common.map(|path| own.join(OsStr::from_bytes(path.trim_ascii())));
    common.into_iter().chain([own]).collect()
}

/// Empty if it cannot be read.
pub(crate) fn read_config(file: &Path) -> Vec<u8> {
    let read = || {
        let dir = Dir::open(file.parent()?).ok()?;
        dir.read(file.file_name()?.as_bytes(), MAX_CONFIG_BYTES)
    };
    read().unwrap_or_default()
}

/// The folders from which a config has git run hooks: absolute, or relative to the work tree.
pub(crate) fn hooks_paths(config: &[u8]) -> Vec<PathBuf> {
    let config = String::from_utf8_lossy(config);
    let named = config.lines().filter_map(|line| {
        let (key, value) = line.split_once('=')?;
        let key = key.rsplit(']').next()?.trim();
        let path = match value.trim().strip_prefix('"') {
            Some(quoted) => quoted.split('"').next()?,
            None => value.split(['#', ';']).next()?.trim(),
        };
        (key.eq_ignore_ascii_case("hookspath") && !path.is_empty()).then_some(path)
    });
    let expand = |path: &str| match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    };
    named.map(expand).collect()
}

/// Where a `.git` file in `folder` says that its repository is.
pub(crate) fn pointer(folder: &Dir) -> Option<PathBuf> {
    let text = folder.read(b".git", MAX_POINTER_BYTES)?;
    Some(OsStr::from_bytes(text.strip_prefix(b"gitdir:")?.trim_ascii()).into())
}

/// A repository that a `.git` file points to.
pub(crate) struct Linked {
    /// Has this work tree's `HEAD` and index.
    pub(crate) own: Dir,
    /// Has the objects, refs and config. For a submodule it is the same folder.
    pub(crate) common: Dir,
}

impl Linked {
    /// `None` unless the place looks like a repository.
    pub(crate) fn open(path: &Path) -> Option<Self> {
        let own = Dir::open(path).ok()?;
        let common = own.read(b"commondir", MAX_POINTER_BYTES);
        let common = OsStr::from_bytes(common.as_deref().unwrap_or(b".").trim_ascii());
        let common = Dir::open(&path.join(common)).ok()?;
        let is_repository = own.file(b"HEAD").is_ok() && common.child(b"objects").is_ok();
        is_repository.then_some(Self { own, common })
    }

    /// The paths in its index, and in any index that that one shares.
    pub(crate) fn tracked(&self) -> Vec<Vec<u8>> {
        let config = self.common.read(b"config", MAX_CONFIG_BYTES);
        let config = String::from_utf8_lossy(&config.unwrap_or_default()).to_lowercase();
        let is_sha256 = (config.lines()).any(|line| line.trim() == "objectformat = sha256");
        let mut paths = Vec::new();
        for name in self.own.list().unwrap_or_default() {
            if (name == b"index" || name.starts_with(b"sharedindex."))
                && let Some(index) = self.own.read(&name, MAX_INDEX_BYTES)
            {
                read_index(&index, if is_sha256 { 32 } else { 20 }, &mut paths);
            }
        }
        paths
    }
}

/// Reads versions 2 to 4 of gitformat-index(5), as far as they make sense.
fn read_index(index: &[u8], hash_bytes: usize, paths: &mut Vec<Vec<u8>>) -> Option<()> {
    const STAT_BYTES: usize = 40;
    const HAS_MORE_FLAGS: u8 = 0x40;

    let (version, rest) = index.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (count, mut rest) = rest.split_first_chunk()?;
    let mut path = Vec::new();
    for _ in 0..u32::from_be_bytes(*count) {
        let flags = STAT_BYTES + hash_bytes;
        let mut at = flags
            + if rest.get(flags)? & HAS_MORE_FLAGS == 0 {
                2
            } else {
                4
            };
        // Version 4 gives how much of the last path to drop, then what to add.
        let is_packed = u32::from_be_bytes(*version) == 4;
        let dropped = if is_packed {
            read_number(rest, &mut at)?
        } else {
            path.len()
        };
        path.truncate(path.len().checked_sub(dropped)?);
        let length = rest.get(at..)?.iter().position(|&byte| byte == 0)?;
        path.extend(&rest[at..at + length]);
        paths.push(TreePath::parse(path.clone()).ok()?.as_bytes().to_vec());
        let end = at + length + 1;
        rest = rest.get(
            if is_packed {
                end
            } else {
                end.next_multiple_of(8)
            }..,
        )?;
    }
    Some(())
}

fn read_number(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut number = 0usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        number = number.checked_add(usize::from(byte & 0x7f))?;
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?.checked_mul(128)?;
    }
}
