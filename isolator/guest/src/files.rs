//! `guest files`: does one job of copying or comparing for the gateway, and exits.
//!
//! As the copier, beside a disk workspace, it dials the gateway. In a sandbox it is run like any
//! other command, and speaks on stdin and stdout.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result};
use bulkhead_proto::guest::v1::FileFrame;
use bulkhead_proto::guest::v1::file_frame::{Control, Failure};
use bulkhead_proto::sandbox::{
    CONTROL_DIR, FILES_GREETING, FILES_SOCKET, MAX_FILE_FRAME_BYTES, WORKSPACE,
};
use bulkhead_tree::{Dir, Error, HEARTBEAT, Parts, Receiver, Sender, Target, TreePath};
use bytes::Bytes;
use prost::Message;
use tonic::Code;

const DIAL_TIMEOUT: Duration = Duration::from_secs(15);
const REDIAL: Duration = Duration::from_millis(5);
/// The sandbox is paused meanwhile, so the copier does not wait for ever on a silent gateway.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(150);

#[derive(clap::Args)]
pub struct Options {
    /// Dials the gateway, in place of using stdin and stdout.
    #[arg(long)]
    dial: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (input, output): (OwnedFd, OwnedFd) = if options.dial {
        let socket = dial().context("cannot reach the gateway")?;
        (socket.try_clone()?.into(), socket.into())
    } else {
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        (input, io::stdout().as_fd().try_clone_to_owned()?)
    };
    let (input, mut output) = (File::from(input), File::from(output));
    output.write_all(FILES_GREETING)?;
    let last = match work(&input, &output) {
        Ok(()) => Control::End(true),
        Err(error) => Control::Failure(failure(&error)),
    };
    send(&output, Some(last), Vec::new())?;
    Ok(ExitCode::SUCCESS)
}

/// The gateway listens only once the sandbox is paused, which is when this has started.
fn dial() -> io::Result<UnixStream> {
    let began = Instant::now();
    let socket = loop {
        match UnixStream::connect(Path::new(CONTROL_DIR).join(FILES_SOCKET)) {
            Err(_) if began.elapsed() < DIAL_TIMEOUT => thread::sleep(REDIAL),
            dialled => break dialled?,
        }
    };
    socket.set_read_timeout(Some(SILENCE_TIMEOUT))?;
    socket.set_write_timeout(Some(SILENCE_TIMEOUT))?;
    Ok(socket)
}

fn work(input: &File, output: &File) -> Result<(), Error> {
    let mut out = Sender::new(|parts| send(output, None, parts));
    let beat = Cell::new(Instant::now());
    let next_parts = || {
        let frame = receive(input)?;
        // The gateway takes a long silence for a stall.
        if beat.get().elapsed() > HEARTBEAT {
            beat.set(Instant::now());
            send(output, None, Vec::new())?;
        }
        Ok(frame.control.is_none().then_some(frame.parts))
    };
    match receive(input).map_err(Error::Transfer)?.control {
        Some(Control::Read(job)) => {
            let (root, path) = locate(&job.path)?;
            bulkhead_tree::send_tree(&root, &path, &mut out).map(drop)
        }
        Some(Control::Write(job)) => {
            let (root, path) = locate(&job.path)?;
            let target = Target {
                root: &root,
                path,
                on_host: false,
            };
            let mut from = Receiver::in_any_order(next_parts);
            bulkhead_tree::write_tree(&target.or_inside(&job.name)?, &mut from).map(drop)
        }
        Some(Control::Compare(_)) => {
            let list = iter::from_fn(|| next_parts().transpose()).flat_map(|parts| match parts {
                Ok(parts) => parts
                    .into_iter()
                    .flat_map(|part| part.entry)
                    .map(Ok)
                    .collect(),
                Err(error) => vec![Err(Error::Transfer(error))],
            });
            bulkhead_tree::compare(&locate(b"")?.0, list, &mut out)
        }
        _ => Err(Error::Malformed("it does not begin with a job".into())),
    }
}

/// Even the workspace is reached without following a link, as the agent can replace it with one.
fn locate(path: &[u8]) -> Result<(Dir, TreePath), Error> {
    let root = Dir::open(Path::new("/")).map_err(Error::Transfer)?;
    let start = if path.starts_with(b"/") {
        ""
    } else {
        WORKSPACE
    };
    let start = root.descend(&TreePath::tidy(start.as_bytes())?)?;
    Ok((start, TreePath::tidy(path)?))
}

fn failure(error: &Error) -> Failure {
    let is_full = |cause: &io::Error| cause.kind() == io::ErrorKind::StorageFull;
    let code = match error {
        _ if error.is_not_found() => Code::NotFound,
        Error::BadPath(..) | Error::Malformed(_) => Code::InvalidArgument,
        Error::Io { cause, .. } if is_full(cause) => Code::ResourceExhausted,
        Error::TooMuch(_) => Code::ResourceExhausted,
        _ => Code::FailedPrecondition,
    };
    let (code, message) = (code.into(), error.to_string());
    Failure { code, message }
}

fn send(mut output: &File, control: Option<Control>, parts: Parts) -> io::Result<()> {
    let frame = FileFrame { control, parts }.encode_to_vec();
    output.write_all(&(frame.len() as u32).to_be_bytes())?;
    output.write_all(&frame)
}

fn receive(mut input: &File) -> io::Result<FileFrame> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_FILE_FRAME_BYTES {
        return Err(io::Error::other("a frame is too long"));
    }
    let mut frame = vec![0; length];
    input.read_exact(&mut frame)?;
    Ok(FileFrame::decode(Bytes::from(frame))?)
}
