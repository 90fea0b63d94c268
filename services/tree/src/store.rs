//! A set of files kept on the host: one pack of their contents, and an index into it.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bulkhead_proto::gateway::v1::{FileEntry, FileKind};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::stream::malformed;
use crate::{Dir, Entry, Error, Node, Result, TreePath};

const BUFFER_BYTES: usize = 256 << 10;

/// As in git, all that counts of a mode is whether the owner may run the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Executable,
    Link,
}

/// One version of a file, or of a link, whose content is then its target.
#[derive(Clone, Copy, Debug)]
pub struct Blob {
    pub kind: Kind,
    pub size: u64,
    sha256: [u8; 32],
    offset: u64,
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.has_content_of(other)
    }
}

impl Blob {
    pub(crate) fn has_content_of(&self, other: &Self) -> bool {
        self.sha256 == other.sha256
    }

    /// Whether `node`, which is `name` in `dir`, is this version. A file that cannot be read is not.
    pub(crate) fn is_at(&self, dir: &Dir, name: &[u8], node: &Node) -> bool {
        if measure(node) != Some((self.kind, self.size)) {
            return false;
        }
        let mut digest = Sha256::new();
        let read = match node {
            Node::Link(target) => each_chunk(&target[..], self.size, |data| digest.update(data)),
            _ => (dir.file(name))
                .and_then(|file| each_chunk(file, self.size, |data| digest.update(data))),
        };
        read.is_ok() && digest.finalize()[..] == self.sha256
    }

    pub(crate) fn header(&self, path: &TreePath) -> FileEntry {
        let (kind, mode) = match self.kind {
            Kind::File => (FileKind::Regular, 0o644),
            Kind::Executable => (FileKind::Regular, 0o755),
            Kind::Link => (FileKind::Link, 0),
        };
        FileEntry {
            path: path.as_bytes().to_vec(),
            kind: kind.into(),
            mode,
            size: self.size,
            sha256: self.sha256.to_vec(),
            ..Default::default()
        }
    }

    pub(crate) fn from_header(header: FileEntry) -> Result<(TreePath, Self)> {
        let kind = match header.kind() {
            FileKind::Regular => Some(kind_of(header.mode)),
            FileKind::Link => Some(Kind::Link),
            _ => None,
        };
        let (path, size) = (TreePath::parse(header.path)?, header.size);
        match (kind, header.sha256.try_into()) {
            (Some(kind), Ok(sha256)) if !path.is_root() => Ok((
                path,
                Self {
                    kind,
                    size,
                    sha256,
                    offset: 0,
                },
            )),
            _ => Err(malformed(format!(
                "{path} is no file or link with a SHA-256"
            ))),
        }
    }
}

/// `None` marks a path that is gone.
pub(crate) type Files = BTreeMap<TreePath, Option<Blob>>;

#[derive(Default)]
pub(crate) struct Index {
    pub(crate) files: Files,
    pub(crate) skipped: Vec<(TreePath, String)>,
}

#[derive(Message)]
struct Row {
    #[prost(message, required, tag = "1")]
    header: FileEntry,
    #[prost(uint64, tag = "2")]
    offset: u64,
}

impl Index {
    pub(crate) fn load(file: &Path) -> Result<Option<Self>> {
        let bytes = match fs::read(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(Error::Record)?,
        };
        let (mut rest, mut index) = (&bytes[..], Self::default());
        while !rest.is_empty() {
            let row = Row::decode_length_delimited(&mut rest);
            let Row { header, offset } = row.map_err(|error| Error::Record(error.into()))?;
            match header.kind() {
                FileKind::Absent => drop(index.files.insert(TreePath::parse(header.path)?, None)),
                FileKind::Skipped => {
                    (index.skipped).push((TreePath::parse(header.path)?, header.problem));
                }
                _ => {
                    let (path, blob) = Blob::from_header(header)?;
                    index.files.insert(path, Some(Blob { offset, ..blob }));
                }
            }
        }
        Ok(Some(index))
    }

    pub(crate) fn save(&self, file: &Path) -> Result<()> {
        let plain = |path: &TreePath, node| Row {
            header: (&Entry {
                path: path.clone(),
                node,
            })
                .into(),
            offset: 0,
        };
        let files = self.files.iter().map(|(path, blob)| match blob {
            Some(blob) => Row {
                header: blob.header(path),
                offset: blob.offset,
            },
            None => plain(path, Node::Absent),
        });
        let skipped =
            (self.skipped.iter()).map(|(path, why)| plain(path, Node::Skipped(why.clone())));
        let rows = files
            .chain(skipped)
            .map(|row| row.encode_length_delimited_to_vec());
        replace(file, &rows.collect::<Vec<_>>().concat())
    }
}

pub(crate) struct Store {
    pub(crate) index: Index,
    index_file: PathBuf,
    /// Only ever added to, so an older index stays true.
    pack: BufWriter<File>,
    end: u64,
}

impl Store {
    /// Empty if `folder` has no store yet.
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let open = || {
            fs::create_dir_all(folder)?;
            let mut options = OpenOptions::new();
            let mut pack =
                (options.read(true).append(true).create(true)).open(folder.join("pack"))?;
            Ok((pack.seek(SeekFrom::End(0))?, pack))
        };
        let (end, pack) = open().map_err(Error::Record)?;
        let index_file = folder.join("index");
        Ok(Self {
            index: Index::load(&index_file)?.unwrap_or_default(),
            index_file,
            pack: BufWriter::with_capacity(BUFFER_BYTES, pack),
            end,
        })
    }

    /// Notes an entry. `fill` must pass all of a regular file's content to its argument.
    pub(crate) fn add(
        &mut self,
        Entry { path, node }: &Entry,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let (offset, mut digest) = (self.end, Sha256::new());
        let mut keep = |data: &[u8]| {
            digest.update(data);
            self.end += data.len() as u64;
            self.pack.write_all(data).map_err(Error::Record)
        };
        fill(&mut keep)?;
        match node {
            Node::Link(target) => keep(target)?,
            Node::Skipped(why) => self.index.skipped.push((path.clone(), why.clone())),
            Node::Absent => drop(self.index.files.insert(path.clone(), None)),
            _ => {}
        }
        if let Some((kind, size)) = measure(node) {
            let sha256 = digest.finalize().into();
            let blob = Blob {
                kind,
                size,
                sha256,
                offset,
            };
            self.index.files.insert(path.clone(), Some(blob));
        }
        Ok(())
    }

    /// Makes `path` what it is in another store.
    pub(crate) fn adopt(&mut self, path: &TreePath, from: &Self) -> Result<()> {
        let Some(blob) = from.get(path) else {
            self.index.files.remove(path);
            return Ok(());
        };
        let offset = self.end;
        self.end += io::copy(&mut from.content(&blob), &mut self.pack).map_err(Error::Record)?;
        self.index
            .files
            .insert(path.clone(), Some(Blob { offset, ..blob }));
        Ok(())
    }

    /// Without `sync`, a power cut can lose the pack's tail. Reading a blob checks for that.
    pub(crate) fn save(&mut self, sync: bool) -> Result<()> {
        self.pack.flush().map_err(Error::Record)?;
        if sync {
            self.pack.get_ref().sync_data().map_err(Error::Record)?;
        }
        self.index.save(&self.index_file)
    }

    pub(crate) fn get(&self, path: &TreePath) -> Option<Blob> {
        self.index.files.get(path).copied().flatten()
    }

    pub(crate) fn read(&self, blob: &Blob) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.content(blob).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(Error::Record)
    }

    /// Fails at the end unless what it gave has the blob's digest.
    pub(crate) fn content(&self, blob: &Blob) -> Content<'_> {
        Content {
            pack: self.pack.get_ref(),
            left: *blob,
            digest: Sha256::new(),
        }
    }
}

pub(crate) struct Content<'a> {
    pack: &'a File,
    left: Blob,
    digest: Sha256,
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.left.size.min(buffer.len() as u64);
        let data = &mut buffer[..length as usize];
        self.pack.read_exact_at(data, self.left.offset)?;
        self.digest.update(&*data);
        self.left.offset += length;
        self.left.size -= length;
        if self.left.size == 0 && self.digest.clone().finalize()[..] != self.left.sha256 {
            return Err(io::Error::other("a stored file is damaged"));
        }
        Ok(data.len())
    }
}

/// Replaces a file of the record in one step that survives power loss.
pub(crate) fn replace(file: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let staged = file.with_added_extension("new");
        let mut new = File::create(&staged)?;
        new.write_all(bytes)?;
        new.sync_all()?;
        fs::rename(staged, file)?;
        File::open(file.with_file_name(""))?.sync_all()
    };
    write().map_err(Error::Record)
}

pub(crate) fn each_chunk(
    mut content: impl Read,
    mut size: u64,
    mut take: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut buffer = vec![0; size.min(BUFFER_BYTES as u64) as usize];
    while size > 0 {
        let data = &mut buffer[..size.min(BUFFER_BYTES as u64) as usize];
        content.read_exact(data)?;
        take(data);
        size -= data.len() as u64;
    }
    Ok(())
}

fn measure(node: &Node) -> Option<(Kind, u64)> {
    match node {
        Node::File { mode, size, .. } => Some((kind_of(*mode), *size)),
        Node::Link(target) => Some((Kind::Link, target.len() as u64)),
        _ => None,
    }
}

fn kind_of(mode: u32) -> Kind {
    match mode & 0o100 {
        0 => Kind::File,
        _ => Kind::Executable,
    }
}
