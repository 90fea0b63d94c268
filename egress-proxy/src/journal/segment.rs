//! One of the journal's files. This is a stored format.
//!
//! The file is a run of frames. Each is an [`Entry`]'s length and its CRC-32, as little-endian
//! `u32`s, and then the entry in protobuf.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use prost::Message;

use crate::usage;

const HEADER_BYTES: usize = 8;

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    /// From 1, with no gaps, across both files and all runs.
    #[prost(uint64, tag = 1)]
    pub number: u64,
    /// A `bulkhead.enforcer.v1.Event`.
    #[prost(bytes = "vec", optional, tag = 2)]
    pub event: Option<Vec<u8>>,
    #[prost(message, optional, tag = 3)]
    pub usage: Option<usage::Change>,
}

/// The file, and a copy of it, so that only a restart reads it.
pub struct Segment {
    file: File,
    frames: Vec<u8>,
}

impl Segment {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(0o600);
        options.create(true).truncate(false);
        let (mut file, mut frames) = (options.open(path)?, Vec::new());
        file.read_to_end(&mut frames)?;
        Ok(Self { file, frames })
    }

    pub fn bytes(&self) -> usize {
        self.frames.len()
    }

    /// As far as the frames are whole. A kill or a power loss can leave a part of one.
    pub fn entries(&self) -> Vec<Entry> {
        let mut rest = &self.frames[..];
        let entries = std::iter::from_fn(|| take_frame(&mut rest)).collect();
        if !rest.is_empty() {
            let dropped_bytes = rest.len();
            tracing::warn!(dropped_bytes, "the journal ends in a broken entry");
        }
        entries
    }

    pub fn append(&mut self, entry: &Entry) -> io::Result<()> {
        let (frame, end) = (frame(entry)?, self.frames.len() as u64);
        if let Err(error) = self.file.write_all_at(&frame, end) {
            // A full disk may have taken a part.
            let _ = self.file.set_len(end);
            return Err(error);
        }
        self.frames.extend_from_slice(&frame);
        Ok(())
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.frames = Vec::new();
        Ok(())
    }

    /// Clears for good, as the numbers of entries that a replay dropped are used again.
    pub fn reset(&mut self) -> io::Result<()> {
        self.clear()?;
        self.file.sync_all()
    }
}

fn frame(entry: &Entry) -> io::Result<Vec<u8>> {
    let length = entry.encoded_len();
    let mut frame = Vec::with_capacity(HEADER_BYTES + length);
    frame.resize(HEADER_BYTES, 0);
    entry.encode(&mut frame)?;
    let length = u32::try_from(length).map_err(io::Error::other)?;
    let header = [length, checksum(&frame[HEADER_BYTES..])].map(u32::to_le_bytes);
    frame[..HEADER_BYTES].copy_from_slice(header.as_flattened());
    Ok(frame)
}

fn take_frame(bytes: &mut &[u8]) -> Option<Entry> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (expected, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    // Zeros, which a power loss can leave, would pass for an empty frame.
    if body.is_empty() || checksum(body) != u32::from_le_bytes(*expected) {
        return None;
    }
    let entry = Entry::decode(body).ok()?;
    *bytes = rest;
    Some(entry)
}

fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry() -> Entry {
        let usage = usage::Change {
            session: "s".into(),
            day: 2,
            model: "m".into(),
            group: "g".into(),
            requests: 1,
            estimated_requests: -1,
            input_tokens: 3,
            output_tokens: -4,
            window_start: 5,
            window_calls: 6,
        };
        Entry {
            number: 7,
            event: Some(b"e".into()),
            usage: Some(usage),
        }
    }

    #[test]
    fn version_1_is_read_and_written_as_it_was_released() {
        let released =
            b"\x1e\0\0\0\x7b\x85\xa8\xc4\x08\x07\x12\x01e\x1a\x17\x0a\x01s\x10\x04\x1a\x01m\
            \x22\x01g\x28\x02\x30\x01\x38\x06\x40\x07\x48\x0a\x50\x06";
        assert_eq!(frame(&entry()).unwrap(), released);
        assert_eq!(take_frame(&mut &released[..]), Some(entry()));
    }

    #[test]
    fn a_frame_that_is_cut_changed_or_zeroed_is_no_entry() {
        let whole = frame(&entry()).unwrap();
        for place in 0..whole.len() {
            let mut changed = whole.clone();
            changed[place] ^= 1;
            assert_eq!(take_frame(&mut &changed[..]), None);
            assert_eq!(take_frame(&mut &whole[..place]), None);
        }
        assert_eq!(take_frame(&mut &[0; 64][..]), None);
    }

    #[test]
    fn an_entry_that_the_disk_refuses_is_not_kept() {
        let mut segment = Segment {
            file: OpenOptions::new().write(true).open("/dev/full").unwrap(),
            frames: Vec::new(),
        };
        let error = segment.append(&entry()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        assert_eq!(segment.bytes(), 0);
    }
}
