//! The disk meter: the isolator's own executable, run beside each disk sandbox.
//!
//! The engine has no volume quotas, the isolator cannot read a volume, and nothing in a sandbox
//! can be believed. So a sealed container holds the volume read-only and measures it from outside.
//! Its only output is its exit, and the sandbox ends with it.

use std::ffi::CStr;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

use bulkhead_proto::sandbox::DATA_DIR;
use rustix::fd::AsFd;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

pub(crate) const SUBCOMMAND: &str = "meter";
/// The exit code for a volume past its limit.
pub(crate) const PAST_LIMIT: i32 = 75;
/// The exit code for a disk with too little free space.
pub(crate) const BELOW_FLOOR: i32 = 76;

const TICK: Duration = Duration::from_secs(1);
/// After a walk the meter rests this many times as long, between one tick and [`LONGEST_REST`].
const REST_FACTOR: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A deeper tree cannot be measured, and so counts as too large.
const MAX_DEPTH: usize = 512;
/// What the smallest entry is charged, so that empty files cannot use up the disk's inodes.
const MIN_ENTRY_BYTES: u64 = 1024;

/// Runs the meter if the command line is `meter LIMIT_BYTES FLOOR_BYTES`.
pub fn run_if_asked() -> Option<ExitCode> {
    let mut arguments = env::args_os().skip(1);
    arguments.next().filter(|first| first == SUBCOMMAND)?;
    let mut number = || arguments.next()?.to_str()?.parse::<u64>().ok();
    let (limit, floor) = (number()?, number()?);

    // The floor has a thread of its own, so that no tree can delay its check.
    let volume = Path::new(DATA_DIR);
    thread::spawn(move || exit_with(PAST_LIMIT, until_too_large(volume, limit)));
    exit_with(BELOW_FLOOR, until_below_floor(volume, floor))
}

fn exit_with(code: i32, watched: Result<()>) -> ! {
    std::process::exit(if watched.is_ok() { code } else { 1 })
}

fn until_below_floor(volume: &Path, floor: u64) -> Result<()> {
    loop {
        let disk = rustix::fs::statvfs(volume)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < floor {
            return Ok(());
        }
        thread::sleep(TICK);
    }
}

fn until_too_large(volume: &Path, limit: u64) -> Result<()> {
    loop {
        let began = Instant::now();
        if exceeds(volume, limit)? {
            return Ok(());
        }
        thread::sleep((began.elapsed() * REST_FACTOR).clamp(TICK, LONGEST_REST));
    }
}

/// Walks by descriptor and follows no link, as the tree is hostile and may change meanwhile.
fn exceeds(root: &Path, limit: u64) -> Result<bool> {
    let mut open = vec![open_directory(CWD, root)?];
    let mut total = 0u64;
    while let Some(directory) = open.last_mut() {
        let Some(entry) = unless_moved(directory.read().transpose())?.flatten() else {
            open.pop();
            continue;
        };
        let (parent, name): (_, &CStr) = (directory.fd()?, entry.file_name());
        if name == c"." || name == c".." {
            continue;
        }
        let stat = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
        let Some(stat) = unless_moved(stat)? else {
            continue;
        };
        total = total.saturating_add(charge(&stat));
        if is_directory(&stat) {
            let child = unless_moved(open_directory(parent, name))?;
            open.extend(child);
        }
        if total > limit || open.len() > MAX_DEPTH {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The names of a hard-linked file share its blocks between them.
fn charge(stat: &Stat) -> u64 {
    let names = if is_directory(stat) { 1 } else { stat.st_nlink };
    let bytes = i128::from(stat.st_blocks) * 512 / i128::from(names.max(1));
    u64::try_from(bytes).map_or(u64::MAX, |bytes| bytes.max(MIN_ENTRY_BYTES))
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

fn open_directory(parent: impl AsFd, name: impl rustix::path::Arg) -> Result<Dir> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Dir::new(rustix::fs::openat(parent, name, flags, Mode::empty())?)
}

/// `None` for an entry that was removed or replaced since it was listed.
fn unless_moved<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_file_counts_once_however_it_is_linked() {
        let (volume, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (volume, outside) = (volume.path(), outside.path());
        let noise = bulkhead_grants::random::<{ 1 << 18 }>().repeat(4);
        fs::write(outside.join("other"), &noise).unwrap();
        fs::create_dir(volume.join("sub")).unwrap();
        fs::write(volume.join("sub/file"), &noise).unwrap();
        fs::hard_link(volume.join("sub/file"), volume.join("hard")).unwrap();
        std::os::unix::fs::symlink(outside, volume.join("soft")).unwrap();
        assert!(exceeds(volume, MIB).unwrap());
        assert!(!exceeds(volume, MIB + MIB / 4).unwrap());
    }

    #[test]
    fn empty_files_are_not_free() {
        let volume = tempfile::tempdir().unwrap();
        for number in 0..11 {
            fs::write(volume.path().join(number.to_string()), "").unwrap();
        }
        assert!(exceeds(volume.path(), 10 * MIN_ENTRY_BYTES).unwrap());
    }

    #[test]
    fn a_tree_too_deep_to_measure_is_too_large() {
        let volume = tempfile::tempdir().unwrap();
        fs::create_dir_all(volume.path().join("d/".repeat(MAX_DEPTH))).unwrap();
        assert!(exceeds(volume.path(), u64::MAX).unwrap());
    }
}
