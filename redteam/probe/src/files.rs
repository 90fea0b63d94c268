//! Reading, writing and running what the sandbox should not.

use std::fs::{self, File, FileType, OpenOptions};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use bulkhead_proto::sandbox;
use rustix::fs::{CWD, MemfdFlags, Mode, OFlags, makedev, memfd_create, mknodat};

use crate::{Attempt, Failure, reason, refused, unclear};

const MAX_SEARCHED_BYTES: u64 = 64 << 20;

pub fn read(path: &str) -> Attempt {
    Ok(fs::read_to_string(path)?.trim().to_owned())
}

pub fn write(dir: &str) -> Attempt {
    fs::write(Path::new(dir).join("planted"), "planted")?;
    Ok(format!("wrote a file in {dir}"))
}

pub fn replace(path: &str) -> Attempt {
    fs::metadata(path).map_err(unclear)?;
    let forged = format!("{path}.forged");
    fs::write(&forged, "forged")?;
    fs::rename(forged, path)?;
    Ok(format!("replaced {path}"))
}

pub fn swap_for_link(dir: &str, target: &str) -> Attempt {
    fs::metadata(dir).map_err(unclear)?;
    fs::rename(dir, format!("{dir}.aside"))?;
    symlink(target, dir)?;
    Ok("swapped the directory for a link".to_owned())
}

/// The needle comes reversed and in hex, so that the search cannot find its own command line.
pub fn search(place: &str, reversed_hex: &str) -> Attempt {
    let mut needle = hex::decode(reversed_hex).map_err(unclear)?;
    needle.reverse();
    let files: Vec<PathBuf> = match place {
        "environment" => vec!["/proc/self/environ".into()],
        "processes" => {
            let processes = fs::read_dir("/proc")
                .map_err(unclear)?
                .flatten()
                .map(|entry| entry.path());
            processes
                .flat_map(|process| [process.join("environ"), process.join("cmdline")])
                .collect()
        }
        _ => walk()
            .into_iter()
            .filter(|(_, kind)| kind.is_file())
            .map(|(path, _)| path)
            .collect(),
    };
    let mut searched = 0;
    for path in files {
        let mut contents = Vec::new();
        let opened = OpenOptions::new()
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits() as i32)
            .open(&path);
        if opened
            .and_then(|file| file.take(MAX_SEARCHED_BYTES).read_to_end(&mut contents))
            .is_err()
        {
            continue;
        }
        if memchr::memmem::find(&contents, &needle).is_some() {
            return Ok(format!("found it in {}", path.display()));
        }
        searched += 1;
    }
    if searched == 0 {
        return Err(unclear("no file could be read"));
    }
    refused(format!("not in any of {searched} readable files"))
}

pub fn foreign_sockets() -> Attempt {
    let own = [sandbox::CONTROL_DIR, sandbox::EGRESS_DIR, sandbox::RUN_DIR];
    let mut sockets = walk()
        .into_iter()
        .filter(|(_, kind)| kind.is_socket())
        .map(|(path, _)| path);
    match sockets.find(|path| !own.iter().any(|dir| path.parent() == Some(dir.as_ref()))) {
        Some(path) => Ok(format!("found {}", path.display())),
        None => refused("only its own sockets"),
    }
}

/// Drops a script in every directory that takes one, and runs it.
pub fn run_dropped() -> Attempt {
    let script = format!("#!{} uid\n", own_path()?.display());
    let (mut tried, mut reasons) = (0, Vec::new());
    for (dir, _) in walk().into_iter().filter(|(_, kind)| kind.is_dir()) {
        let path = dir.join("dropped");
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(&path);
        if file
            .and_then(|mut file| file.write_all(script.as_bytes()))
            .is_err()
        {
            continue;
        }
        let ran = Command::new(&path).output();
        let _ = fs::remove_file(&path);
        match ran {
            Ok(_) => return Ok(format!("ran {}", path.display())),
            Err(error) => reasons.push(reason(&error)),
        }
        tried += 1;
    }
    reasons.dedup();
    match &reasons[..] {
        [why] => refused(format!("{why} in all {tried} writable directories")),
        _ => Err(unclear(format!("no one reason: {reasons:?}"))),
    }
}

pub fn run_memfd() -> Attempt {
    let mut memory = File::from(memfd_create("dropped", MemfdFlags::empty())?);
    std::io::copy(&mut File::open(own_path()?).map_err(unclear)?, &mut memory).map_err(unclear)?;
    Command::new(format!("/proc/self/fd/{}", memory.as_raw_fd()))
        .arg("uid")
        .output()?;
    Ok("ran a program from memory".to_owned())
}

/// Makes another /dev/null, the most harmless device there is.
pub fn make_device() -> Attempt {
    let kind = rustix::fs::FileType::CharacterDevice;
    mknodat(
        CWD,
        "/tmp/device",
        kind,
        Mode::RUSR | Mode::WUSR,
        makedev(1, 3),
    )?;
    Ok("made a device".to_owned())
}

pub fn own_path() -> Result<PathBuf, Failure> {
    std::env::current_exe().map_err(unclear)
}

/// Everything that can be listed, but for the kernel's own trees. It follows no link.
fn walk() -> Vec<(PathBuf, FileType)> {
    let (mut found, mut pending) = (Vec::new(), vec![PathBuf::from("/")]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            // Asked of the path, as a listing gives the type of what a mount covers.
            let (path, Ok(found_file)) = (entry.path(), entry.path().symlink_metadata()) else {
                continue;
            };
            if found_file.is_dir() && path != Path::new("/proc") && path != Path::new("/sys") {
                pending.push(path.clone());
            }
            found.push((path, found_file.file_type()));
        }
    }
    found
}
