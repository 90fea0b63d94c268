//! Chooses what of a user's folder goes into a sandbox, and sends it.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::git::{self, Linked};
use crate::ignores::Ignores;
use crate::store::Store;
use crate::walk::{Found, walk};
use crate::{Dir, Entry, Error, Node, Record, Result, Sender, TreePath, secrets};

/// A larger config or log of git's is left out, not searched for credentials.
const MAX_SCRUBBED_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Import {
    /// With no link in it.
    pub folder: PathBuf,
    /// Paths that go in even if they are ignored or look secret.
    pub include: Vec<TreePath>,
    /// A folder that never goes in: the deployment's home, which has the operators' keys.
    pub never: PathBuf,
}

/// Something that the user should know did not go in as it is.
#[derive(Debug, PartialEq, Eq)]
pub enum Omission {
    Secret,
    /// As `Secret`, but git tracks it, so the history that does go in may have it.
    TrackedSecret,
    /// It went in without the credentials that it holds.
    Scrubbed,
    Skipped(String),
}

type Omissions = Vec<(TreePath, Omission)>;
/// Takes each chosen entry, and whether git tracks it.
type Take<'a> = dyn FnMut(&Found, bool, &mut Omissions) -> Result<()> + 'a;

impl Import {
    /// About how many bytes will be sent.
    pub fn measure(&self) -> Result<u64> {
        let mut bytes = 0u64;
        self.choose(&mut |found, _, _| {
            if let Node::File { size, .. } = found.entry.node {
                bytes = bytes.saturating_add(size);
            }
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Sends the folder, and keeps the very bytes that were sent as the record's baseline.
    pub fn send(&self, out: &mut Sender, record: &mut Record) -> Result<Omissions> {
        let (baseline, mut has_history) = (&mut record.baseline, false);
        let omissions = self.choose(&mut |found, is_tracked, omissions| {
            has_history |= git::is_inside_git(&found.entry.path);
            let omission = self.send_one(found, is_tracked, out, baseline)?;
            omissions.extend(omission.map(|omission| (found.entry.path.clone(), omission)));
            Ok(())
        })?;
        out.flush()?;
        baseline.save(false)?;
        if has_history {
            record.note_history()?;
        }
        Ok(omissions)
    }

    fn choose(&self, take: &mut Take) -> Result<Omissions> {
        let root = Dir::open(&self.folder).at(&TreePath::ROOT)?;
        let (mut ignores, mut tracked) = (Ignores::of_user(), BTreeSet::new());
        let mut omissions = Vec::new();
        walk(&root, b".", TreePath::ROOT, &mut |found| {
            let path = &found.entry.path;
            let on_host = self.folder.join(path.as_path());
            if on_host == self.never {
                let why = "it is this deployment's home".into();
                omissions.push((path.clone(), Omission::Skipped(why)));
                return Ok(false);
            }
            if path.name() == b".git"
                && let Some(pointer) = git::pointer(found.parent)
            {
                self.take_pointer(found, &pointer, take, &mut omissions)?;
                return Ok(false);
            }
            if git::is_inside_git(path) {
                return take(found, false, &mut omissions).map(|()| true);
            }

            let holds = |paths: &BTreeSet<TreePath>| {
                (paths.range(path..).next()).is_some_and(|first| first.is_within(path))
            };
            let is_tracked = holds(&tracked);
            let is_wanted = self.includes(path) || self.include.iter().any(|p| p.is_within(path));
            if ignores.ignores(found) && !is_tracked && !is_wanted {
                if found.folder.is_none() && secrets::has_secret_name(path, false) {
                    omissions.push((path.clone(), Omission::Secret));
                }
                return Ok(false);
            }
            let is_secret = secrets::has_secret_name(path, found.folder.is_some())
                || (path.ancestors()).any(|dir| secrets::has_secret_name(&dir, true));
            if is_secret && !is_wanted {
                omissions.push((path.clone(), secret(is_tracked)));
                return Ok(false);
            }
            if let Some(repository) = found.folder.and_then(|dir| repository(dir, &on_host)) {
                tracked.extend(repository.tracked().iter().flat_map(|name| path.join(name)));
            }
            take(found, is_tracked, &mut omissions).map(|()| true)
        })?;
        Ok(omissions)
    }

    /// A `.git` file, as worktrees and submodules have. If it points inside the folder it still
    /// works in the sandbox. If the folder's own points outside, that repository takes its place.
    fn take_pointer(
        &self,
        found: &Found,
        pointer: &Path,
        take: &mut Take,
        omissions: &mut Omissions,
    ) -> Result<()> {
        let path = &found.entry.path;
        let place = self.folder.join(path.parent().as_path()).join(pointer);
        let is_inside = (place.canonicalize()).is_ok_and(|place| place.starts_with(&self.folder));
        if is_inside && pointer.is_relative() {
            return take(found, false, omissions);
        }
        let Some(linked) = Linked::open(&place).filter(|_| path.parent().is_root()) else {
            let why = "it points to a repository that is not being copied".into();
            omissions.push((path.clone(), Omission::Skipped(why)));
            return Ok(());
        };
        let common = [
            "config",
            "info",
            "objects",
            "packed-refs",
            "refs",
            "reftable",
            "shallow",
        ];
        let own = linked.own.list().at(path)?.into_iter().filter(|name| {
            matches!(&name[..], b"HEAD" | b"index" | b"modules")
                || name.starts_with(b"sharedindex.")
        });
        let common = common
            .iter()
            .map(|name| (&linked.common, name.as_bytes().to_vec()));
        for (dir, name) in common.chain(own.map(|name| (&linked.own, name))) {
            walk(dir, &name, path.join(&name)?, &mut |found| {
                take(found, false, omissions).map(|()| true)
            })?;
        }
        Ok(())
    }

    fn send_one(
        &self,
        found: &Found,
        is_tracked: bool,
        out: &mut Sender,
        baseline: &mut Store,
    ) -> Result<Option<Omission>> {
        let Entry { path, node } = &found.entry;
        let in_git = git::is_inside_git(path);
        let mut send = |entry: &Entry, content: &mut dyn Read| {
            if in_git && !git::is_compared(path) {
                return out.file(entry, content, |_| Ok(()));
            }
            baseline.add(entry, |keep| out.file(entry, content, keep))
        };
        let (mode, size, modified) = match *node {
            Node::File {
                mode,
                size,
                modified,
            } => (mode, size, modified),
            Node::Skipped(ref why) => return Ok(Some(Omission::Skipped(why.clone()))),
            _ => return send(&found.entry, &mut std::io::empty()).map(|()| None),
        };
        let mut file = match found.open() {
            Ok(file) => file,
            Err(error) => return Ok(Some(Omission::Skipped(error.kind().to_string()))),
        };
        let mut start = |limit: u64| {
            let mut bytes = vec![0; size.min(limit) as usize];
            let read = file.read_exact(&mut bytes);
            read.map(|()| bytes)
                .map_err(|_| Error::Unsteady(path.clone()))
        };

        if secrets::may_name_remotes(path) && (in_git || self.is_in_repository(path)) {
            if size > MAX_SCRUBBED_BYTES {
                return Ok(Some(Omission::Skipped("it is too large to check".into())));
            }
            let text = start(size)?;
            let mut clean = secrets::scrub(&text, secrets::is_git_config(path));
            let omission = (clean != text).then_some(Omission::Scrubbed);
            if path.as_bytes() == b".git/config" {
                clean = at_home(&clean);
            }
            let (path, size) = (path.clone(), clean.len() as u64);
            let node = Node::File {
                mode,
                size,
                modified,
            };
            return send(&Entry { path, node }, &mut &clean[..]).map(|()| omission);
        }
        let start = start(secrets::SNIFF_BYTES)?;
        let is_secret = path.name() == b".git-credentials"
            || (size <= secrets::SNIFF_BYTES && secrets::has_secret_content(path, &start));
        if is_secret && !self.includes(path) {
            return Ok(Some(secret(is_tracked)));
        }
        send(&found.entry, &mut start.chain(file)).map(|()| None)
    }

    /// For a folder of git's that is not called `.git`.
    fn is_in_repository(&self, path: &TreePath) -> bool {
        path.ancestors().chain([TreePath::ROOT]).any(|above| {
            let dir = Dir::open(&self.folder.join(above.as_path()));
            dir.is_ok_and(|dir| git::is_repository(|name| dir.has(name)))
        })
    }

    fn includes(&self, path: &TreePath) -> bool {
        self.include.iter().any(|named| path.is_within(named))
    }
}

fn secret(is_tracked: bool) -> Omission {
    match is_tracked {
        true => Omission::TrackedSecret,
        false => Omission::Secret,
    }
}

fn repository(folder: &Dir, on_host: &Path) -> Option<Linked> {
    let place = match folder.look(b".git").ok()? {
        Node::Directory { .. } => ".git".into(),
        Node::File { .. } => git::pointer(folder)?,
        _ => return None,
    };
    Linked::open(&on_host.join(place))
}

/// The config of a repository whose work tree is simply the folder around it.
fn at_home(config: &[u8]) -> Vec<u8> {
    let moves_it = |line: &[u8]| match secrets::setting(line).as_deref() {
        Some("bare") => line.trim_ascii().ends_with(b"true"),
        setting => setting == Some("worktree"),
    };
    let lines = config.split_inclusive(|&byte| byte == b'\n');
    lines
        .filter(|line| !moves_it(line))
        .flatten()
        .copied()
        .collect()
}
