//! The transfer format: entries and their data, in batches of the public `FilePart`.

use std::io::{self, Read};
use std::time::{Duration, Instant};
use std::{mem, vec};

use bulkhead_proto::gateway::v1::{FileEntry, FileKind, FilePart};
use prost::bytes::Bytes;

use crate::error::At;
use crate::{Error, MAX_ENTRIES, MAX_NAME_BYTES, MAX_PATH_BYTES, Result, TreePath};

const BATCH_BYTES: usize = 256 << 10;
/// What an entry weighs in a batch, beyond its names.
const ENTRY_BYTES: usize = 96;
/// A sender with little to say sends a batch this often, to show that it is still at work.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
const MAX_PROBLEM_CHARS: usize = 200;

pub type Parts = Vec<FilePart>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub path: TreePath,
    pub node: Node,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Directory {
        mode: u32,
    },
    File {
        mode: u32,
        size: u64,
        modified: i64,
    },
    Link(Vec<u8>),
    Absent,
    /// Something that was not read, and why.
    Skipped(String),
}

/// Gathers entries into batches. Call [`Self::flush`] last.
pub struct Sender<'a> {
    send: Box<dyn FnMut(Parts) -> io::Result<()> + 'a>,
    batch: Parts,
    bytes: usize,
    last_sent: Instant,
}

impl<'a> Sender<'a> {
    pub fn new(send: impl FnMut(Parts) -> io::Result<()> + 'a) -> Self {
        Self {
            send: Box::new(send),
            batch: Vec::new(),
            bytes: 0,
            last_sent: Instant::now(),
        }
    }

    /// Sends an entry that has no data.
    pub fn entry(&mut self, entry: &Entry) -> Result<()> {
        self.file(entry, io::empty(), |_| Ok(()))
    }

    /// Sends an entry and as much of `content` as it declares. `tee` sees the same bytes.
    pub fn file(
        &mut self,
        entry: &Entry,
        mut content: impl Read,
        mut tee: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let header = FileEntry::from(entry);
        let mut left = header.size;
        self.bytes += ENTRY_BYTES + header.path.len() + header.link_target.len();
        let mut header = Some(header);
        while header.is_some() || left > 0 {
            let mut data = vec![0; left.min(BATCH_BYTES as u64) as usize];
            match content.read_exact(&mut data) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(Error::Unsteady(entry.path.clone()));
                }
                read => read.at(&entry.path)?,
            }
            tee(&data)?;
            left -= data.len() as u64;
            self.bytes += data.len();
            let (entry, data) = (header.take(), data.into());
            self.batch.push(FilePart { entry, data });
            self.flush_if_due()?;
        }
        Ok(())
    }

    pub(crate) fn flush_if_due(&mut self) -> Result<()> {
        if self.bytes < BATCH_BYTES && self.last_sent.elapsed() < HEARTBEAT {
            return Ok(());
        }
        self.flush()
    }

    pub fn flush(&mut self) -> Result<()> {
        (self.bytes, self.last_sent) = (0, Instant::now());
        (self.send)(mem::take(&mut self.batch)).map_err(Error::Transfer)
    }
}

/// Reads a stream that anyone may have written.
pub struct Receiver<'a> {
    receive: Box<dyn FnMut() -> io::Result<Option<Parts>> + 'a>,
    batch: vec::IntoIter<FilePart>,
    /// The data that came with the current entry, and how much of its size is unread.
    first: Bytes,
    left: u64,
    tally: Tally,
    bytes: u64,
    max_bytes: u64,
    sorted: bool,
    last: Option<TreePath>,
    last_leaf: Option<TreePath>,
}

impl<'a> Receiver<'a> {
    /// For a stream from a sandbox. It must be sorted, so no path can come twice, and nothing may
    /// lie below one of its files or links.
    pub fn new(max_bytes: u64, receive: impl FnMut() -> io::Result<Option<Parts>> + 'a) -> Self {
        Self {
            receive: Box::new(receive),
            batch: Vec::new().into_iter(),
            first: Bytes::new(),
            left: 0,
            tally: Tally::default(),
            bytes: 0,
            max_bytes,
            sorted: true,
            last: None,
            last_leaf: None,
        }
    }

    /// For a stream from an operator, which only the sandbox's disk limits.
    pub fn in_any_order(receive: impl FnMut() -> io::Result<Option<Parts>> + 'a) -> Self {
        let mut receiver = Self::new(u64::MAX, receive);
        receiver.sorted = false;
        receiver
    }

    /// The next entry. Any unread data of the last one is dropped.
    pub fn entry(&mut self) -> Result<Option<Entry>> {
        self.data(|_| Ok(()))?;
        let Some(part) = self.part()? else {
            return Ok(None);
        };
        let header = part.entry.ok_or_else(too_long)?;
        self.tally
            .count(header.path.len() + header.link_target.len() + header.problem.len())?;
        let entry = Entry::try_from(header)?;
        self.check_order(&entry)?;
        self.left = match entry.node {
            Node::File { size, .. } => size,
            _ => 0,
        };
        self.bytes = self.bytes.saturating_add(self.left);
        if self.bytes > self.max_bytes {
            let (mib, path) = (self.max_bytes >> 20, entry.path);
            return Err(Error::TooMuch(format!("{mib} MiB of files, at {path}")));
        }
        self.first = part.data;
        Ok(Some(entry))
    }

    /// Hands over the current entry's data, which must be exactly as long as it said.
    pub fn data(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut data = mem::take(&mut self.first);
        loop {
            self.left = (self.left.checked_sub(data.len() as u64)).ok_or_else(too_long)?;
            take(&data)?;
            if self.left == 0 {
                return Ok(());
            }
            data = match self.part()? {
                Some(FilePart { entry: None, data }) => data,
                _ => return Err(malformed("a file has less data than its size")),
            };
        }
    }

    fn part(&mut self) -> Result<Option<FilePart>> {
        loop {
            if let Some(part) = self.batch.next() {
                return Ok(Some(part));
            }
            match (self.receive)().map_err(Error::Transfer)? {
                Some(batch) => self.batch = batch.into_iter(),
                None => return Ok(None),
            }
        }
    }

    fn check_order(&mut self, Entry { path, node }: &Entry) -> Result<()> {
        if !self.sorted {
            return Ok(());
        }
        if (self.last.replace(path.clone())).is_some_and(|last| last >= *path) {
            return Err(malformed(format!("{path} is repeated or out of order")));
        }
        let above = self.last_leaf.as_ref().filter(|leaf| path.is_within(leaf));
        match (node, above) {
            (Node::Absent, _) => {}
            (_, Some(leaf)) => return Err(malformed(format!("{path} goes through {leaf}"))),
            (Node::File { .. } | Node::Link(_), None) => self.last_leaf = Some(path.clone()),
            _ => {}
        }
        Ok(())
    }
}

/// Bounds what it takes to keep a list of entries in memory.
#[derive(Default)]
pub(crate) struct Tally {
    entries: usize,
    name_bytes: usize,
}

impl Tally {
    pub(crate) fn count(&mut self, name_bytes: usize) -> Result<()> {
        self.entries += 1;
        self.name_bytes += name_bytes;
        if self.entries > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            let mib = MAX_NAME_BYTES >> 20;
            let limit = format!("{MAX_ENTRIES} files, or {mib} MiB of their names");
            return Err(Error::TooMuch(limit));
        }
        Ok(())
    }
}

impl From<&Entry> for FileEntry {
    fn from(Entry { path, node }: &Entry) -> Self {
        let mut header = Self {
            path: path.as_bytes().to_vec(),
            ..Default::default()
        };
        let kind = match node.clone() {
            Node::Directory { mode } => {
                header.mode = mode;
                FileKind::Directory
            }
            Node::File {
                mode,
                size,
                modified,
            } => {
                (header.mode, header.size, header.modify_seconds) = (mode, size, modified);
                FileKind::Regular
            }
            Node::Link(target) => {
                header.link_target = target;
                FileKind::Link
            }
            Node::Absent => FileKind::Absent,
            Node::Skipped(problem) => {
                header.problem = problem;
                FileKind::Skipped
            }
        };
        header.set_kind(kind);
        header
    }
}

impl TryFrom<FileEntry> for Entry {
    type Error = Error;

    fn try_from(header: FileEntry) -> Result<Self> {
        let (kind, mode, target) = (header.kind(), header.mode & 0o777, header.link_target);
        let path = TreePath::parse(header.path)?;
        let is_target = (1..=MAX_PATH_BYTES).contains(&target.len()) && !target.contains(&0);
        let node = match kind {
            FileKind::Directory => Node::Directory { mode },
            FileKind::Regular => Node::File {
                mode,
                size: header.size,
                modified: header.modify_seconds,
            },
            FileKind::Link if is_target => Node::Link(target),
            FileKind::Link => return Err(malformed(format!("the link {path} has a bad target"))),
            FileKind::Absent => Node::Absent,
            FileKind::Skipped => {
                Node::Skipped(header.problem.chars().take(MAX_PROBLEM_CHARS).collect())
            }
            FileKind::Unspecified => return Err(malformed(format!("{path} has no known kind"))),
        };
        Ok(Self { path, node })
    }
}

pub(crate) fn malformed(how: impl Into<String>) -> Error {
    Error::Malformed(how.into())
}

fn too_long() -> Error {
    malformed("there is data beyond an entry's size")
}
