//! An open folder: the only way in which this crate reaches a file of a tree.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawMode, RenameFlags};
use rustix::io::Errno;

use crate::error::At;
use crate::{Error, MAX_ENTRIES, Node, Result, TreePath};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// Its methods take single names, and follow no link.
pub struct Dir(OwnedFd);

impl Dir {
    /// Opens a folder that the user named, so links in this one path are theirs and are followed.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, FOLDER, Mode::empty())?))
    }

    /// The folder at `path` below this one.
    pub fn descend(&self, path: &TreePath) -> Result<Self> {
        self.step_along(path, |dir, name| dir.child(name))
    }

    /// As [`Self::descend`], making the folders that are missing.
    pub fn make_all(&self, path: &TreePath) -> Result<Self> {
        self.step_along(path, |dir, name| match dir.child(name) {
            Err(Errno::NOENT) => {
                fs::mkdirat(dir, name, mode(0o777))?;
                dir.child(name)
            }
            opened => opened,
        })
    }

    fn step_along(
        &self,
        path: &TreePath,
        step: impl Fn(&Self, &[u8]) -> Result<Self, Errno>,
    ) -> Result<Self> {
        let mut dir = Self(self.0.try_clone().at(path)?);
        for (depth, name) in path.names().enumerate() {
            dir = match step(&dir, name) {
                Err(Errno::NOTDIR | Errno::LOOP) => {
                    let reached: Vec<_> = path.names().take(depth + 1).collect();
                    return Err(Error::NotAFolder(TreePath::parse(reached.join(&b'/'))?));
                }
                next => next.at(path)?,
            };
        }
        Ok(dir)
    }

    pub(crate) fn child(&self, name: &[u8]) -> Result<Self, Errno> {
        // Some versions of gVisor follow a link despite O_NOFOLLOW when asked for a folder.
        let found = fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(found.st_mode) != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        fs::openat(self, name, FOLDER | OFlags::NOFOLLOW, Mode::empty()).map(Self)
    }

    /// Sorted. It stops one past [`MAX_ENTRIES`], which is more than any caller accepts.
    pub(crate) fn list(&self) -> io::Result<Vec<Vec<u8>>> {
        let entries = fs::Dir::read_from(self)?;
        let mut names = entries
            .map(|entry| entry.map(|entry| entry.file_name().to_bytes().to_vec()))
            .filter(|name| !matches!(name.as_deref(), Ok(b"." | b"..")))
            .take(MAX_ENTRIES + 1)
            .collect::<Result<Vec<_>, _>>()?;
        names.sort_unstable();
        Ok(names)
    }

    #[allow(clippy::useless_conversion, reason = "these types differ by system")]
    pub(crate) fn look(&self, name: &[u8]) -> io::Result<Node> {
        let stat = match fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(Node::Absent),
            stat => stat?,
        };
        let mode = u32::from(stat.st_mode) & 0o777;
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Node::Directory { mode },
            FileType::RegularFile => Node::File {
                mode,
                size: stat.st_size.try_into().unwrap_or_default(),
                modified: stat.st_mtime.into(),
            },
            FileType::Symlink => Node::Link(fs::readlinkat(self, name, Vec::new())?.into_bytes()),
            _ => Node::Skipped("it is a pipe, a socket or a device".into()),
        })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.look(name.as_bytes())
            .is_ok_and(|node| node != Node::Absent)
    }

    /// Opens a regular file. A pipe that has taken its place is refused, not waited for.
    pub(crate) fn file(&self, name: &[u8]) -> io::Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(fs::openat(self, name, flags, Mode::empty())?);
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(file)
    }

    /// The whole of a regular file, if it can be read and is within the limit.
    pub(crate) fn read(&self, name: &[u8], max_bytes: u64) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut file = self.file(name).ok()?.take(max_bytes + 1);
        (file.read_to_end(&mut bytes).ok()? as u64 <= max_bytes).then_some(bytes)
    }

    /// Fails if anything has that name, even a link that leads nowhere.
    pub(crate) fn create(&self, name: &[u8], permissions: u32) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(fs::openat(self, name, flags, mode(permissions))?.into())
    }

    /// Moves an entry to a name that is free.
    pub(crate) fn move_to(&self, name: &[u8], to: &Self, new_name: &[u8]) -> io::Result<()> {
        match fs::renameat_with(self, name, to, new_name, RenameFlags::NOREPLACE) {
            // Network disks lack the flag.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => match to.look(new_name)? {
                Node::Absent => Ok(fs::renameat(self, name, to, new_name)?),
                _ => Err(Errno::EXIST.into()),
            },
            moved => Ok(moved?),
        }
    }

    pub(crate) fn remove(&self, name: &[u8]) -> io::Result<()> {
        Ok(fs::unlinkat(self, name, AtFlags::empty())?)
    }

    /// Whether there was an empty folder at `path` to remove.
    pub(crate) fn remove_if_empty(&self, path: &TreePath) -> bool {
        let parent = self.descend(&path.parent());
        parent.is_ok_and(|dir| fs::unlinkat(&dir, path.name(), AtFlags::REMOVEDIR).is_ok())
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Never setuid, setgid or sticky.
pub(crate) fn mode(permissions: u32) -> Mode {
    Mode::from_raw_mode((permissions & 0o777) as RawMode)
}
