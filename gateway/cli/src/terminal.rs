//! The user's terminal and standard streams: modes, size, and questions.

use std::io::{self, IsTerminal, stderr, stdin, stdout};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use bulkhead_proto::gateway::v1::TerminalSize;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::termios::{
    self, LocalModes, OptionalActions, QueueSelector, SpecialCodeIndex, Termios,
};
use tokio::task::spawn_blocking;
use zeroize::Zeroizing;

use crate::output::{self, BOLD, Text};

/// The kernel cuts a typed line to this length, its line feed included, without saying so.
const MAX_TYPED_BYTES: usize = 4096;
const DEFAULT_SIZE: TerminalSize = TerminalSize {
    rows: 24,
    columns: 80,
};

/// Whether there is someone to see a question and answer it.
pub fn can_prompt() -> bool {
    stdin().is_terminal() && stderr().is_terminal()
}

pub fn size() -> TerminalSize {
    size_if_any().unwrap_or(DEFAULT_SIZE)
}

/// The size of the terminal that we write to.
pub fn size_if_any() -> Option<TerminalSize> {
    let sizes = [
        termios::tcgetwinsize(stdout()),
        termios::tcgetwinsize(stderr()),
    ];
    let size = sizes.into_iter().flatten().next()?;
    let known = |cells: u16, otherwise| if cells == 0 { otherwise } else { cells.into() };
    Some(TerminalSize {
        rows: known(size.ws_row, DEFAULT_SIZE.rows),
        columns: known(size.ws_col, DEFAULT_SIZE.columns),
    })
}

/// Holds the terminal in another mode, and puts the old one back when dropped.
pub struct Mode(Termios);

impl Mode {
    /// Every key goes to the program, as it is pressed.
    pub fn raw() -> Result<Self> {
        Self::set(Termios::make_raw)
    }

    /// Keys arrive one by one and unseen. Ctrl-C still interrupts.
    pub fn keys() -> Result<Self> {
        Self::set(|mode| {
            mode.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            mode.special_codes[SpecialCodeIndex::VMIN] = 1;
            mode.special_codes[SpecialCodeIndex::VTIME] = 0;
        })
    }

    fn set(change: impl FnOnce(&mut Termios)) -> Result<Self> {
        let before = termios::tcgetattr(stdin()).context("cannot read the terminal's mode")?;
        let mut mode = before.clone();
        change(&mut mode);
        termios::tcsetattr(stdin(), OptionalActions::Now, &mode)
            .context("cannot set the terminal's mode")?;
        Ok(Self(before))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        // Unread input was meant for us, and must not reach the user's shell.
        let _ = termios::tcflush(stdin(), QueueSelector::IFlush);
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Asks, and returns what one read gives: a line, or a key under [`Mode::keys`]. It is empty at
/// the end of input. Whatever was typed before the question is no answer to it.
pub async fn ask(question: &str) -> Result<Zeroizing<Vec<u8>>> {
    termios::tcflush(stdin(), QueueSelector::IFlush).context("cannot use the terminal")?;
    Text::default().span(BOLD, question).note();
    spawn_blocking(|| {
        let mut answer = Zeroizing::new(vec![0; MAX_TYPED_BYTES]);
        let length = read_stdin(&mut answer).context("cannot read the terminal")?;
        answer.truncate(length);
        Ok(answer)
    })
    .await?
}

pub async fn confirm(question: &str) -> Result<bool> {
    let answer = ask(&format!("{question} [y/N] ")).await?;
    let answer = answer.trim_ascii().to_ascii_lowercase();
    Ok(answer == b"y" || answer == b"yes")
}

/// Reads a line without showing it.
pub async fn ask_hidden(question: &str) -> Result<Zeroizing<Vec<u8>>> {
    let _hidden = Mode::set(|mode| mode.local_modes -= LocalModes::ECHO)?;
    let answer = ask(question).await?;
    output::note("");
    ensure!(
        answer.len() < MAX_TYPED_BYTES,
        "that is too long for a terminal to take whole; pipe it in instead"
    );
    Ok(answer)
}

/// Reads stdin to its end, or to one byte past `limit`, so that the caller can tell.
pub async fn read_stdin_up_to(limit: usize) -> Result<Zeroizing<Vec<u8>>> {
    spawn_blocking(move || {
        let (mut bytes, mut filled) = (Zeroizing::new(vec![0; limit + 1]), 0);
        while filled <= limit {
            match read_stdin(&mut bytes[filled..]).context("cannot read stdin")? {
                0 => break,
                length => filled += length,
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    })
    .await?
}

/// One unbuffered, blocking read.
pub fn read_stdin(buffer: &mut [u8]) -> io::Result<usize> {
    when_ready(stdin(), PollFlags::IN, || {
        rustix::io::read(stdin(), &mut *buffer)
    })
}

/// An unbuffered, blocking write.
pub fn write_all(stream: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = when_ready(&stream, PollFlags::OUT, || {
            rustix::io::write(&stream, bytes)
        })?;
        bytes = &bytes[written..];
    }
    Ok(())
}

/// Our parent may have left a stream non-blocking, and the flag is shared, so it is not ours to
/// clear.
fn when_ready(
    stream: impl AsFd,
    readiness: PollFlags,
    mut attempt: impl FnMut() -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&stream, readiness)], None))?;
            }
            outcome => return Ok(outcome?),
        }
    }
}
