//! What the host keeps of a folder that was copied into a session. No sandbox or service sees it.
//!
//! | Entry | Holds |
//! |---|---|
//! | `folder` | the folder's path; written once the copy is complete |
//! | `baseline/` | what went in, moved on by each apply |
//! | `latest/` | what differed when the workspace was last compared |
//! | `history` | nothing; it is there if git's history went in |
//! | `reviewed` | an index of the changes last listed, less any applied since |
//! | `shown` | the same, of those whose content a person was last shown |
//! | `journal` | an apply in progress |

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use bulkhead_proto::gateway::v1::FileEntry;

use crate::store::{self, Index, Store};
use crate::stream::malformed;
use crate::{Blob, Error, Receiver, Result, TreePath, git};

/// Locked against other processes for as long as it is open.
pub struct Record {
    pub(crate) path: PathBuf,
    pub(crate) baseline: Store,
    _lock: File,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub path: TreePath,
    pub old: Option<Blob>,
    pub new: Option<Blob>,
}

/// How a workspace differs from the baseline.
pub struct Changes {
    pub list: Vec<Change>,
    pub(crate) store: Store,
}

impl Changes {
    /// What could not be compared, and why.
    pub fn skipped(&self) -> &[(TreePath, String)] {
        &self.store.index.skipped
    }
}

impl Record {
    /// `path` is `HOME/workspaces/ID`.
    ///
    /// Makes it if need be. Fails with `WouldBlock` if another process has it open.
    pub fn open(path: &Path) -> Result<Self> {
        let lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::open(path)?;
            lock.try_lock()?;
            Ok(lock)
        };
        Ok(Self {
            _lock: lock().map_err(Error::Record)?,
            baseline: Store::open(&path.join("baseline"))?,
            path: path.to_owned(),
        })
    }

    /// The folder that the record at `path` is of, once all of it has gone in.
    pub fn folder_of(path: &Path) -> Option<PathBuf> {
        Some(OsString::from_vec(fs::read(path.join("folder")).ok()?).into())
    }

    pub fn complete(&self, folder: &Path) -> Result<()> {
        store::replace(&self.path.join("folder"), folder.as_os_str().as_bytes())
    }

    /// The record and the two folders above it, any of which may be a link.
    pub(crate) fn home(&self) -> Vec<&Path> {
        self.path.ancestors().take(3).collect()
    }

    pub(crate) fn note_history(&self) -> Result<()> {
        store::replace(&self.path.join("history"), b"")
    }

    /// Whether the workspace may hold commits or stashes, which no comparison sees.
    pub fn has_history(&self) -> bool {
        self.path.join("history").exists()
    }

    pub fn erase(self) -> Result<()> {
        crate::apply::recover(&self)?;
        fs::remove_dir_all(&self.path).map_err(Error::Record)
    }

    /// The list to compare the workspace with.
    pub fn known(&self) -> impl Iterator<Item = FileEntry> {
        let files = self.baseline.index.files.iter();
        files.filter_map(|(path, blob)| Some(blob.as_ref()?.header(path)))
    }

    /// Stores the reply to a comparison. The last one is kept until this one is whole.
    pub fn receive(&self, from: &mut Receiver) -> Result<Changes> {
        let (incoming, latest) = (self.path.join("incoming"), self.path.join("latest"));
        unless_absent(fs::remove_dir_all(&incoming))?;
        let mut store = Store::open(&incoming)?;
        while let Some(entry) = from.entry()? {
            let path = &entry.path;
            if path.is_root() || (git::is_inside_git(path) && !git::is_compared(path)) {
                return Err(malformed(format!("{path} was not asked for")));
            }
            store.add(&entry, |keep| from.data(keep))?;
        }
        store.save(true)?;
        unless_absent(fs::remove_dir_all(&latest))?;
        fs::rename(incoming, latest).map_err(Error::Record)?;
        Ok(self.changes(store))
    }

    /// The changes as they were when last received, less any applied since.
    pub fn latest(&self) -> Result<Option<Changes>> {
        let latest = self.path.join("latest");
        let store = latest.exists().then(|| Store::open(&latest)).transpose()?;
        Ok(store.map(|store| self.changes(store)))
    }

    fn changes(&self, store: Store) -> Changes {
        let list = store.index.files.iter().map(|(path, new)| Change {
            path: path.clone(),
            old: self.baseline.get(path),
            new: *new,
        });
        let list = list.filter(|change| change.old != change.new).collect();
        Changes { list, store }
    }

    pub fn mark_reviewed(&self, changes: &Changes) -> Result<()> {
        index_of(changes.list.iter()).save(&self.path.join("reviewed"))
    }

    /// A person has had the content before them, and not only a list.
    pub fn mark_shown(&self, changes: &Changes) -> Result<()> {
        index_of(changes.list.iter()).save(&self.path.join("shown"))
    }

    pub fn is_shown(&self, changes: &Changes) -> Result<bool> {
        let shown = Index::load(&self.path.join("shown"))?.unwrap_or_default();
        let mut list = changes.list.iter();
        Ok(list.all(|change| shown.files.get(&change.path) == Some(&change.new)))
    }

    /// The paths that are not as they were last reviewed. None, if there has never been a review.
    pub fn unreviewed(&self, changes: &Changes) -> Result<Vec<TreePath>> {
        let Some(seen) = Index::load(&self.path.join("reviewed"))? else {
            return Ok(Vec::new());
        };
        let now = index_of(changes.list.iter());
        let paths = seen.files.keys().chain(now.files.keys());
        let paths = paths.filter(|path| seen.files.get(path) != now.files.get(path));
        let paths: std::collections::BTreeSet<_> = paths.cloned().collect();
        Ok(paths.into_iter().collect())
    }

    /// Moves the baseline on past changes that the folder now has.
    pub(crate) fn advance(&mut self, changes: &Changes, applied: &[&Change]) -> Result<()> {
        for change in applied {
            self.baseline.adopt(&change.path, &changes.store)?;
        }
        self.baseline.save(false)?;
        for file in ["reviewed", "shown"].map(|name| self.path.join(name)) {
            if let Some(mut seen) = Index::load(&file)? {
                for change in applied {
                    seen.files.remove(&change.path);
                }
                seen.save(&file)?;
            }
        }
        Ok(())
    }
}

fn index_of<'a>(changes: impl Iterator<Item = &'a Change>) -> Index {
    Index {
        files: changes.map(|c| (c.path.clone(), c.new)).collect(),
        skipped: Vec::new(),
    }
}

pub(crate) fn unless_absent(removed: io::Result<()>) -> Result<()> {
    match removed {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::Record(error)),
        _ => Ok(()),
    }
}
