//! Sends a terminal's signals where the kernel does not.
//!
//! Some gVisor releases send no signal for Ctrl-C, Ctrl-\, Ctrl-Z or a resize, and others send
//! some. A probe finds out which, so that none is missed or doubled. The rest go through a relay:
//! a small process in the terminal's session, as only such a process may ask which job is in the
//! foreground.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;
use std::{mem, ptr};

use anyhow::Result;
use bulkhead_proto::gateway::v1::TerminalSize;
use bulkhead_proto::sandbox::GUEST;
use rustix::process::{Pid, WaitOptions};
use rustix::{stdio, termios};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::children::{self, Children};
use super::terminal::{self, SIGNAL_KEYS};

/// The hidden subcommands that run [`probe`] and [`relay`].
pub const PROBE: &str = "probe-terminal";
pub const RELAY: &str = "relay-signals";

const SIGNALS: [i32; 4] = [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH];
/// The probe exits with this plus one bit for each of [`SIGNALS`] that arrived.
const PROBED: i32 = 0x20;
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const RELAY_TIMEOUT: Duration = Duration::from_secs(1);

/// Which of a terminal's signals the kernel sends by itself.
#[derive(Clone, Copy)]
pub struct KernelSignals(i32);

impl KernelSignals {
    pub(super) async fn detect(children: &Children) -> io::Result<Self> {
        let mut command = Command::new(GUEST);
        command.arg(PROBE).stdin(Stdio::null());
        children::in_new_session(&mut command);
        let probe = children.spawn(command)?;
        let exit = timeout(PROBE_TIMEOUT, probe.exit()).await;
        probe.signal_group(libc::SIGKILL);
        match exit {
            Ok(exit) if exit.code >> SIGNALS.len() == PROBED >> SIGNALS.len() => {
                Ok(Self(exit.code))
            }
            _ => Err(io::Error::other("the sandbox cannot make a terminal")),
        }
    }

    pub fn sends(self, signal: i32) -> bool {
        let bit = SIGNALS.iter().position(|&known| known == signal);
        bit.is_some_and(|bit| self.0 & (1 << bit) != 0)
    }

    pub fn sends_all(self) -> bool {
        SIGNALS.into_iter().all(|signal| self.sends(signal))
    }
}

/// Takes a terminal of its own, types each key, resizes it, and sees which signals are pending.
pub fn probe() -> Result<ExitCode> {
    // SAFETY: all zeros is a valid signal set, and each pointer is to that live set or is null.
    let mut set = unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigfillset(&mut set);
        libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        set
    };
    let (master, replica) = terminal::open_pair()?;
    rustix::process::ioctl_tiocsctty(&replica)?;
    terminal::set_size(
        &master,
        TerminalSize {
            rows: 1,
            columns: 1,
        },
    )?;
    let keys = termios::tcgetattr(&replica)?.special_codes;
    let mut master = File::from(master);
    master.write_all(&SIGNAL_KEYS.map(|(index, _)| keys[index]))?;
    // Once a later line can be read, the kernel has dealt with the keys.
    master.write_all(b"\n")?;
    File::from(replica).read_exact(&mut [0])?;

    // SAFETY: the pointer is to a live signal set.
    unsafe { libc::sigpending(&mut set) };
    let arrived = SIGNALS.into_iter().enumerate().map(|(bit, signal)| {
        // SAFETY: as above.
        i32::from(unsafe { libc::sigismember(&set, signal) } == 1) << bit
    });
    Ok(ExitCode::from((PROBED + arrived.sum::<i32>()) as u8))
}

/// PID 1's connection to a relay, which ends when this is dropped.
pub struct Relay(Mutex<UnixStream>);

impl Relay {
    /// Starts a relay from within `command`, once that has its session and its terminal.
    pub fn beside(command: &mut Command) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let (program, subcommand) = (CString::new(GUEST)?, CString::new(RELAY)?);
        let start = move || {
            // SAFETY: this is a fresh fork with one thread. Its own forks make only system calls,
            // with pointers to live, terminated strings, and end in `execv` or `_exit`.
            unsafe {
                let middle = match libc::fork() {
                    -1 => return Err(io::Error::last_os_error()),
                    middle => Pid::from_raw(middle),
                };
                if middle.is_some() {
                    return Ok(rustix::process::waitpid(middle, WaitOptions::empty()).map(drop)?);
                }
                // Forking twice makes the relay a child of PID 1, not of the command.
                if libc::fork() == 0
                    && rustix::process::setpgid(None, None).is_ok()
                    && stdio::dup2_stdout(&theirs).is_ok()
                {
                    let argv = [program.as_ptr(), subcommand.as_ptr(), ptr::null()];
                    libc::execv(program.as_ptr(), argv.as_ptr());
                }
                libc::_exit(0)
            }
        };
        // SAFETY: the closure neither allocates nor takes a lock.
        unsafe { command.pre_exec(start) };
        ours.set_nonblocking(true)?;
        Ok(Self(Mutex::new(UnixStream::from_std(ours)?)))
    }

    /// Returns once the signal is sent, so that later keys reach whichever job comes next.
    pub async fn send(&self, signal: i32) {
        let mut stream = self.0.lock().await;
        let sent = async {
            stream.write_u8(signal as u8).await?;
            stream.read_u8().await
        };
        let _ = timeout(RELAY_TIMEOUT, sent).await;
    }
}

/// Stdin is the terminal, and stdout a socket on which each byte is a signal to send.
pub fn relay() -> Result<ExitCode> {
    let signal_foreground = |signal| {
        if let Ok(group) = termios::tcgetpgrp(stdio::stdin()) {
            children::signal_group(group, signal);
        }
    };
    let mut socket = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut signal = [0];
    while socket.read_exact(&mut signal).is_ok() {
        signal_foreground(signal[0].into());
        let _ = socket.write_all(&signal);
    }
    signal_foreground(libc::SIGHUP);
    Ok(ExitCode::SUCCESS)
}
