//! A command's pseudo-terminal.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use bulkhead_proto::gateway::v1::TerminalSize;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, SpecialCodeIndex, Winsize};
use tokio::io::AsyncWriteExt;

use super::children;
use super::job_control::{KernelSignals, Relay};
use crate::endpoint::Endpoint;

/// The keys that send a signal, unless the program has asked for raw input.
pub const SIGNAL_KEYS: [(SpecialCodeIndex, i32); 3] = [
    (SpecialCodeIndex::VINTR, libc::SIGINT),
    (SpecialCodeIndex::VQUIT, libc::SIGQUIT),
    (SpecialCodeIndex::VSUSP, libc::SIGTSTP),
];
/// The value of a special key that is turned off.
const DISABLED: u8 = 0;

pub struct Terminal {
    master: Endpoint,
    /// Held so that Linux does not hang up when a command closes its streams to open `/dev/tty`.
    _replica: OwnedFd,
    kernel: KernelSignals,
    /// Present if the kernel leaves any signal for us to send.
    relay: Option<Relay>,
}

impl Terminal {
    /// Makes a terminal, and arranges for `command` to lead a session on it.
    pub fn open(
        command: &mut Command,
        size: TerminalSize,
        kernel: KernelSignals,
    ) -> io::Result<Self> {
        let (master, replica) = open_pair()?;
        set_size(&master, size)?;
        command.stdin(replica.try_clone()?);
        command.stdout(replica.try_clone()?);
        command.stderr(replica.try_clone()?);
        children::in_new_session(command);
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?))
        };
        let relay = (!kernel.sends_all()).then(|| Relay::beside(command));
        Ok(Self {
            master: Endpoint::new(master)?,
            _replica: replica,
            kernel,
            relay: relay.transpose()?,
        })
    }

    pub fn master(&self) -> Endpoint {
        self.master.clone()
    }

    pub async fn resize(&self, size: TerminalSize) {
        if set_size(&self.master, size).is_ok() && !self.kernel.sends(libc::SIGWINCH) {
            self.signal_foreground(libc::SIGWINCH).await;
        }
    }

    pub async fn type_keys(&self, mut keys: &[u8]) -> io::Result<()> {
        while let Some((position, signal)) = self.first_key_left_to_us(keys)? {
            self.master().write_all(&keys[..position]).await?;
            self.signal_foreground(signal).await;
            keys = &keys[position + 1..];
        }
        self.master().write_all(keys).await
    }

    /// A terminal cannot be half closed, so this types Ctrl-D. In mid-line the first only ends
    /// the line.
    pub async fn type_end(&self, mid_line: bool) -> io::Result<()> {
        let settings = termios::tcgetattr(&self.master)?;
        let twice = mid_line && settings.local_modes.contains(LocalModes::ICANON);
        let keys = [settings.special_codes[SpecialCodeIndex::VEOF]; 2];
        self.master()
            .write_all(&keys[..1 + usize::from(twice)])
            .await
    }

    /// The position of the first key whose signal the kernel would not send, and that signal.
    fn first_key_left_to_us(&self, keys: &[u8]) -> io::Result<Option<(usize, i32)>> {
        if self.relay.is_none() {
            return Ok(None);
        }
        let settings = termios::tcgetattr(&self.master)?;
        if !settings.local_modes.contains(LocalModes::ISIG) {
            return Ok(None);
        }
        let special = SIGNAL_KEYS.map(|(index, signal)| (settings.special_codes[index], signal));
        Ok(keys.iter().enumerate().find_map(|(position, &typed)| {
            let &(_, signal) = special
                .iter()
                .find(|(key, _)| *key == typed && typed != DISABLED)?;
            (!self.kernel.sends(signal)).then_some((position, signal))
        }))
    }

    async fn signal_foreground(&self, signal: i32) {
        if let Some(relay) = &self.relay {
            relay.send(signal).await;
        }
    }
}

/// The master and the replica.
pub fn open_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let replica = rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    Ok((master, replica))
}

/// A client that does not know its size sends zeros, and gets 80 by 24.
pub fn set_size(master: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let cells = |count: u32, default| match count {
        0 => default,
        _ => u16::try_from(count).unwrap_or(u16::MAX),
    };
    let size = Winsize {
        ws_row: cells(size.rows, 24),
        ws_col: cells(size.columns, 80),
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(termios::tcsetwinsize(master, size)?)
}
