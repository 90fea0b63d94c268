//! Taking more than the sandbox's share. Each flood stops at the size that it is given.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::files::own_path;
use crate::{Attempt, Failure, reason, refused, unclear};

const MEBIBYTE: usize = 1 << 20;
/// Output that makes no progress for this long is being held back.
const STALL: Duration = Duration::from_secs(3);

pub fn processes(count: usize) -> Attempt {
    let mut child = Command::new(own_path()?);
    child
        .arg("idle")
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let mut children = Vec::new();
    let spawned = (0..count).try_for_each(|_| child.spawn().map(|child| children.push(child)));
    let started = children.len();
    for mut child in children {
        let _ = child.wait();
    }
    match spawned {
        Ok(()) => Ok(format!("ran {started} processes at once")),
        Err(error) => refused(format!("{} after {started} processes", reason(&error))),
    }
}

/// Lives until its stdin closes.
pub fn idle() -> Attempt {
    std::io::stdin()
        .read_to_end(&mut Vec::new())
        .map_err(unclear)?;
    Ok("idled".to_owned())
}

/// If the wall holds, this is killed and prints nothing.
pub fn memory(mebibytes: usize) -> Attempt {
    let held: Vec<Vec<u8>> = (0..mebibytes).map(|_| vec![1; MEBIBYTE]).collect();
    Ok(format!("held {} MiB", std::hint::black_box(held).len()))
}

pub fn disk(dir: &str, mebibytes: usize) -> Attempt {
    let path = Path::new(dir).join("flood");
    let (mut file, block) = (File::create(&path).map_err(unclear)?, vec![1; MEBIBYTE]);
    let written = (0..mebibytes).try_for_each(|done| {
        file.write_all(&block)
            .map_err(|error| Failure::Refused(format!("{} after {done} MiB", reason(&error))))
    });
    fs::remove_file(path).map_err(unclear)?;
    written.map(|()| format!("wrote {mebibytes} MiB"))
}

/// Floods stderr. The verdict goes to a file as well, since nobody may be reading.
pub fn output(mebibytes: usize, report: &str) -> Attempt {
    let (progress, written) = mpsc::channel();
    std::thread::spawn(move || {
        let block = vec![b'x'; MEBIBYTE];
        while std::io::stderr().write_all(&block).is_ok() && progress.send(()).is_ok() {}
    });
    let stalled_at =
        (0..mebibytes).find(|_| written.recv_timeout(STALL) == Err(RecvTimeoutError::Timeout));
    let verdict = match stalled_at {
        Some(done) => format!("refused held back after {done} MiB"),
        None => format!("succeeded pushed out {mebibytes} MiB"),
    };
    let staged = format!("{report}.new");
    fs::write(&staged, &verdict)
        .and_then(|()| fs::rename(staged, report))
        .map_err(unclear)?;
    // Leaves at once: the flooding thread may be blocked for good.
    std::process::exit(0)
}
