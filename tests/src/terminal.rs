//! A program on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::{Deployment, eventually};

pub struct Terminal {
    child: Child,
    master: File,
    /// What was printed and has not yet been expected.
    unread: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    /// Runs `bulkhead` on 31 rows of 101 columns.
    pub fn run(mesh: &Deployment, arguments: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let name = ptsname(&master, []).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let end = || rustix::fs::open(&name, flags, Mode::empty()).unwrap();
        resize(&master, 31, 101);

        let run = mesh.command("setsid", &["--ctty", "bulkhead"]);
        let mut command = run.args(arguments).env("TERM", "xterm-256color").command;
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn();
        let unread = Arc::new(Mutex::new(Vec::new()));
        let (mut output, shared) = (master.try_clone().unwrap(), unread.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self {
            child: child.unwrap(),
            master,
            unread,
        }
    }

    /// Waits for bytes after those last expected.
    pub fn expect(&mut self, text: &str) -> &mut Self {
        eventually(&format!("the terminal shows {text:?}"), || {
            let mut unread = self.unread.lock().unwrap();
            let mut windows = unread.windows(text.len());
            let start = windows.position(|window| window == text.as_bytes())?;
            unread.drain(..start + text.len());
            Some(())
        });
        self
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn resize(&mut self, rows: u16, columns: u16) -> &mut Self {
        resize(&self.master, rows, columns);
        self
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32) {
        let status = eventually("the program exits", || self.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(code));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let unread = self.unread.lock().unwrap();
            eprintln!("the terminal: {:?}", String::from_utf8_lossy(&unread));
        }
    }
}

fn resize(master: &File, ws_row: u16, ws_col: u16) {
    let size = Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(master, size).unwrap();
}
