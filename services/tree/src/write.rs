//! Writes a stream of files below one folder.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{fchmod, renameat, symlinkat};

use crate::dir::mode;
use crate::error::At;
use crate::wiring::{IN_HOME, Wiring};
use crate::{Dir, Entry, Error, Node, Receiver, Result, TreePath, hazards};

pub struct Target<'a> {
    pub root: &'a Dir,
    /// Where the stream's root goes.
    pub path: TreePath,
    /// On the host, the umask applies and links that leave the copy are not written.
    pub on_host: bool,
}

#[derive(Debug, Default)]
pub struct Written {
    pub files: u64,
    pub bytes: u64,
    pub skipped: Vec<(TreePath, String)>,
    /// The file that was asked for by name, if tools on the host would run it.
    pub hazardous: Vec<TreePath>,
}

impl Target<'_> {
    /// As `cp` does: if the target is a folder already, the copy goes inside it.
    pub fn or_inside(mut self, name: &[u8]) -> Result<Self> {
        if self.root.descend(&self.path).is_ok() {
            self.path = self.path.join(name)?;
        }
        Ok(self)
    }
}

/// A file is written whole or not at all. A link in its way is replaced, and a link above it is an
/// error: neither is followed.
pub fn write_tree(target: &Target, from: &mut Receiver) -> Result<Written> {
    write(target, None, from)
}

/// As [`write_tree`], to `path` in a folder of the user's. It skips what would land in the
/// deployment's home, and any file that would run later unless that is all that was asked for.
pub fn write_to_host(
    folder: &Path,
    path: TreePath,
    home: &Path,
    from: &mut Receiver,
) -> Result<Written> {
    let target = Target {
        root: &Dir::open(folder).at(&TreePath::ROOT)?,
        path,
        on_host: true,
    };
    write(&target, Some(Wiring::read(folder, &[home], None)?), from)
}

fn write(target: &Target, mut wiring: Option<Wiring>, from: &mut Receiver) -> Result<Written> {
    let (mut written, mut links) = (Written::default(), Vec::new());
    // The last folder written in, as the next entry is most often beside the last.
    let mut open = (TreePath::ROOT, target.root.descend(&TreePath::ROOT)?);
    while let Some(Entry { path: inner, node }) = from.entry()? {
        let path = target.path.join(inner.as_bytes())?;
        if let Some(wiring) = &mut wiring {
            let is_folder = matches!(node, Node::Directory { .. });
            let refusal = match wiring.runs_later(target.root, &path) {
                _ if wiring.is_in_home(&path) => Some(IN_HOME),
                // A folder is still made if anything is written in it.
                Some(_) if is_folder => continue,
                Some(_) if inner.is_root() => {
                    written.hazardous.push(path.clone());
                    None
                }
                why => why,
            };
            if let Some(why) = refusal {
                written.skipped.push((inner, why.into()));
                continue;
            }
        }
        if open.0 != path.parent() {
            open = (path.parent(), target.root.make_all(&path.parent())?);
        }
        let dir = &open.1;
        match node {
            Node::Directory { mode: permissions } => {
                let is_new = !path.is_root() && dir.look(path.name()).at(&path)? == Node::Absent;
                if is_new {
                    // Its owner must be able to fill it, and later to delete it.
                    let permissions = mode(permissions | 0o700);
                    rustix::fs::mkdirat(dir, path.name(), permissions).at(&path)?;
                }
                let folder = target.root.descend(&path)?;
                if is_new && !target.on_host {
                    fchmod(&folder, mode(permissions | 0o700)).at(&path)?;
                }
                open = (path, folder);
                continue;
            }
            Node::File {
                mode,
                size,
                modified,
            } => {
                let mode = if target.on_host { mode | 0o600 } else { mode };
                let create = |name: &[u8]| dir.create(name, mode);
                place(dir, &path, create, |mut file| {
                    from.data(|data| file.write_all(data).at(&path))?;
                    describe(&file, (!target.on_host).then_some(mode), modified).at(&path)
                })?;
                written.bytes += size;
            }
            Node::Link(to) if target.on_host => {
                links.push((inner, to));
                continue;
            }
            Node::Link(to) => place(dir, &path, |name| Ok(symlinkat(&to, dir, name)?), Ok)?,
            Node::Skipped(why) => {
                written.skipped.push((inner, why));
                continue;
            }
            Node::Absent => continue,
        }
        written.files += 1;
    }
    place_links(target, &links, &mut written)?;
    Ok(written)
}

/// On the host links go last, as one can be judged only beside the others.
fn place_links(
    target: &Target,
    links: &[(TreePath, Vec<u8>)],
    written: &mut Written,
) -> Result<()> {
    let new_links = links.iter().map(|(inner, _)| inner.folded()).collect();
    for (inner, to) in links {
        if let Some(why) = hazards::leaves(target, inner, to, &new_links) {
            written.skipped.push((inner.clone(), why.into()));
            continue;
        }
        let path = target.path.join(inner.as_bytes())?;
        let dir = target.root.descend(&path.parent())?;
        place(&dir, &path, |name| Ok(symlinkat(to, &dir, name)?), Ok)?;
        written.files += 1;
    }
    Ok(())
}

/// Makes an entry under its name or, if that is taken, beside it and then renames it.
fn place<T>(
    dir: &Dir,
    path: &TreePath,
    create: impl Fn(&[u8]) -> io::Result<T>,
    fill: impl FnOnce(T) -> Result<()>,
) -> Result<()> {
    if path.is_root() {
        let problem = "is a folder; name a file in it";
        return Err(Error::BadPath(path.to_string(), problem));
    }
    let (name, spare);
    let made = match create(path.name()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            spare = spare_name("copy");
            name = spare.as_bytes();
            create(name)
        }
        made => {
            name = path.name();
            made
        }
    };
    let mut placed = fill(made.at(path)?);
    if placed.is_ok() && name != path.name() {
        placed = renameat(dir, name, dir, path.name()).at(path);
    }
    if placed.is_err() {
        let _ = dir.remove(name);
    }
    placed
}

fn describe(file: &File, exact_mode: Option<u32>, modified: i64) -> io::Result<()> {
    if let Some(permissions) = exact_mode {
        fchmod(file, mode(permissions))?;
    }
    let seconds = u64::try_from(modified).ok().filter(|&seconds| seconds > 0);
    let time = seconds.and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
    time.map_or(Ok(()), |time| file.set_modified(time))
}

/// A name that nobody could have known to take first.
pub(crate) fn spare_name(purpose: &str) -> String {
    use std::hash::{BuildHasher, RandomState};
    format!(
        ".bulkhead-{purpose}-{:016x}",
        RandomState::new().hash_one(0)
    )
}
