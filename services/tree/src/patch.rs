//! Changes as a patch that `git apply` takes.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffTag};

use crate::store::{Store, each_chunk};
use crate::{Blob, Change, Changes, Kind, Record, TreePath};

/// A larger file is treated as binary.
const MAX_TEXT_BYTES: u64 = 16 << 20;
const MAX_TEXT_LINES: usize = 500_000;
/// The time to find short diffs in, for all files. After it they are longer, but as true.
const PATIENCE: Duration = Duration::from_secs(10);
const CONTEXT_LINES: usize = 3;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

pub struct Patch<'a> {
    old: &'a Store,
    new: &'a Store,
    deadline: Instant,
    /// Whether to write out binary files, or only name them.
    pub binary: bool,
}

/// How many lines a change adds and removes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub added: usize,
    pub removed: usize,
    pub binary: bool,
}

impl<'a> Patch<'a> {
    pub fn new(record: &'a Record, changes: &'a Changes) -> Self {
        Self {
            old: &record.baseline,
            new: &changes.store,
            deadline: Instant::now() + PATIENCE,
            binary: true,
        }
    }

    pub fn write(&self, change: &Change, out: &mut dyn Write) -> io::Result<Stat> {
        let Change { path, old, new } = change;
        let mut stat = Stat::default();
        let is_link = |blob: &Blob| blob.kind == Kind::Link;
        // Git writes a change between a file and a link as a deletion and then an addition.
        if old
            .zip(*new)
            .is_some_and(|(old, new)| is_link(&old) != is_link(&new))
        {
            self.section(path, *old, None, &mut stat, out)?;
            self.section(path, None, *new, &mut stat, out)?;
        } else {
            self.section(path, *old, *new, &mut stat, out)?;
        }
        Ok(stat)
    }

    fn section(
        &self,
        path: &TreePath,
        old: Option<Blob>,
        new: Option<Blob>,
        stat: &mut Stat,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (a, b) = (quote("a/", path), quote("b/", path));
        writeln!(out, "diff --git {a} {b}")?;
        let mut same_mode = String::new();
        match (old.map(mode), new.map(mode)) {
            (None, Some(new)) => writeln!(out, "new file mode {new}")?,
            (Some(old), None) => writeln!(out, "deleted file mode {old}")?,
            (Some(old), Some(new)) if old != new => {
                writeln!(out, "old mode {old}\nnew mode {new}")?
            }
            (_, same) => same_mode = format!(" {}", same.unwrap_or_default()),
        }
        if old
            .zip(new)
            .is_some_and(|(old, new)| old.has_content_of(&new))
        {
            return Ok(());
        }
        let (old_id, new_id) = (object_id(self.old, old)?, object_id(self.new, new)?);
        writeln!(out, "index {old_id}..{new_id}{same_mode}")?;

        let before = text(self.old, old)?.filter(|text| !text.contains(&0));
        // One NUL must not hide an edit to a text file from a person.
        let was_text = !self.binary && old.is_some();
        let after = text(self.new, new)?.filter(|text| was_text || !text.contains(&0));
        let Some((before, after)) = before.zip(after) else {
            stat.binary = true;
            let [from, to] = [old, new].map(|blob| blob.map_or(0, |blob| blob.size));
            if !self.binary {
                return writeln!(out, "Binary file, {from} -> {to} bytes");
            }
            writeln!(out, "GIT binary patch\nliteral {to}")?;
            return match new {
                Some(blob) => write_literal(self.new.content(&blob), out),
                None => write_literal(io::empty(), out),
            };
        };
        if before != after {
            let side = |blob: Option<Blob>, name: String| match blob {
                None => "/dev/null".to_owned(),
                Some(_) if name.contains(' ') => name + "\t",
                Some(_) => name,
            };
            writeln!(out, "--- {}\n+++ {}", side(old, a), side(new, b))?;
            self.hunks(&before, &after, stat, out)?;
        }
        Ok(())
    }

    fn hunks(
        &self,
        old: &[u8],
        new: &[u8],
        stat: &mut Stat,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let [old, new] = [old, new].map(|text| {
            text.split_inclusive(|&byte| byte == b'\n')
                .collect::<Vec<_>>()
        });
        let deadline = Some(self.deadline);
        let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        // Positions are counted here, as a step's own can be stale on the side that it leaves alone.
        let mut shift = 0;
        for hunk in similar::group_diff_ops(steps, CONTEXT_LINES) {
            let steps: Vec<_> = hunk.iter().map(|step| step.as_tag_tuple()).collect();
            let from = steps.iter().find(|(_, from, _)| !from.is_empty());
            let start = from.map_or(0, |(_, from, _)| from.start);
            let old_length: usize = steps.iter().map(|(_, from, _)| from.len()).sum();
            let new_length: usize = steps.iter().map(|(_, _, to)| to.len()).sum();
            let new_start = start.saturating_add_signed(shift);
            shift += new_length as isize - old_length as isize;
            let (from, to) = (start..start + old_length, new_start..new_start + new_length);
            writeln!(out, "@@ -{} +{} @@", span(from), span(to))?;
            for (tag, from, to) in steps {
                if tag == DiffTag::Equal {
                    write_lines(b' ', &old[from], out)?;
                    continue;
                }
                (stat.removed, stat.added) = (stat.removed + from.len(), stat.added + to.len());
                write_lines(b'-', old.get(from).unwrap_or_default(), out)?;
                write_lines(b'+', new.get(to).unwrap_or_default(), out)?;
            }
        }
        Ok(())
    }
}

/// The mode as git writes it.
pub fn mode(blob: Blob) -> &'static str {
    match blob.kind {
        Kind::File => "100644",
        Kind::Executable => "100755",
        Kind::Link => "120000",
    }
}

/// `None` for a file that is too long to show.
fn text(store: &Store, blob: Option<Blob>) -> io::Result<Option<Vec<u8>>> {
    let mut text = Vec::new();
    match blob {
        Some(blob) if blob.size > MAX_TEXT_BYTES => return Ok(None),
        Some(blob) => drop(store.content(&blob).read_to_end(&mut text)?),
        None => {}
    }
    let lines = text.iter().filter(|&&byte| byte == b'\n').count();
    Ok((lines <= MAX_TEXT_LINES).then_some(text))
}

/// Git checks these before and after it applies a binary patch.
fn object_id(store: &Store, blob: Option<Blob>) -> io::Result<String> {
    let Some(blob) = blob else {
        return Ok("0".repeat(40));
    };
    let mut digest = Sha1::new_with_prefix(format!("blob {}\0", blob.size));
    each_chunk(store.content(&blob), blob.size, |data| digest.update(data))?;
    Ok(hex::encode(digest.finalize()))
}

fn span(lines: Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.end),
        length => format!("{},{length}", lines.start + 1),
    }
}

fn write_lines(sign: u8, lines: &[&[u8]], out: &mut dyn Write) -> io::Result<()> {
    for line in lines {
        out.write_all(&[sign])?;
        out.write_all(line)?;
        if !line.ends_with(b"\n") {
            out.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

/// Deflated, in lines of up to 52 bytes: a letter for the length, then base 85.
fn write_literal(content: impl Read, out: &mut dyn Write) -> io::Result<()> {
    let mut deflated = io::BufReader::new(ZlibEncoder::new(content, Compression::fast()));
    let (mut bytes, mut line) = (Vec::new(), Vec::new());
    loop {
        bytes.clear();
        line.clear();
        line.push(
            match deflated.by_ref().take(52).read_to_end(&mut bytes)? as u8 {
                0 => return writeln!(out),
                length @ 1..=26 => b'A' + length - 1,
                length => b'a' + length - 27,
            },
        );
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        for word in bytes.as_chunks().0 {
            let word = u32::from_be_bytes(*word);
            line.extend(
                [4, 3, 2, 1, 0].map(|place| BASE85[(word / 85u32.pow(place) % 85) as usize]),
            );
        }
        line.push(b'\n');
        out.write_all(&line)?;
    }
}

/// In C's quotes, if the name has anything but printable ASCII.
fn quote(prefix: &str, path: &TreePath) -> String {
    let mut name = prefix.to_owned();
    for &byte in path.as_bytes() {
        match byte {
            b'"' | b'\\' => name.extend(['\\', byte.into()]),
            b' '..=b'~' => name.push(byte.into()),
            _ => name += &format!("\\{byte:03o}"),
        }
    }
    if name.contains('\\') {
        return format!("\"{name}\"");
    }
    name
}
