//! Running a program, with failures that say what it printed.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

/// So that a hang fails one test and not the whole run.
const TIME_LIMIT_SECONDS: &str = "240";

/// A program that is yet to run.
pub struct Run {
    pub command: Command,
    stdin: Vec<u8>,
}

/// A program that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ran {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

impl Run {
    pub fn new(program: impl AsRef<OsStr>, arguments: &[&str]) -> Self {
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", "--kill-after=5", TIME_LIMIT_SECONDS])
            .arg(program)
            .args(arguments);
        Self {
            command,
            stdin: Vec::new(),
        }
    }

    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn dir(mut self, dir: impl AsRef<std::path::Path>) -> Self {
        self.command.current_dir(dir);
        self
    }

    pub fn stdin(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            stdin: bytes.into(),
            ..self
        }
    }

    /// Starts it with all three streams piped.
    pub fn spawn(&mut self) -> Child {
        self.command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    pub fn run(&mut self) -> Ran {
        let mut child = self.spawn();
        let (mut pipe, input) = (child.stdin.take().unwrap(), std::mem::take(&mut self.stdin));
        std::thread::spawn(move || pipe.write_all(&input));
        let output = child.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        Ran {
            code: output.status.code().unwrap_or(-1),
            stdout: output.stdout,
            stderr,
        }
    }

    /// It must succeed. Returns its stdout, trimmed.
    #[track_caller]
    pub fn ok(mut self) -> String {
        let ran = self.run();
        assert!(
            ran.code == 0,
            "{:?} exited {}\n{}\n{}",
            self.command,
            ran.code,
            ran.text(),
            ran.stderr
        );
        ran.text().trim().to_owned()
    }

    /// It must succeed, and print one JSON value.
    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.ok();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in {text}"))
    }

    /// It must fail, and say each of these things on stderr. Returns that.
    #[track_caller]
    pub fn fails(mut self, saying: &[&str]) -> String {
        let ran = self.run();
        assert!(
            ran.code != 0,
            "{:?} succeeded\n{}",
            self.command,
            ran.text()
        );
        for words in saying {
            assert!(
                ran.stderr.contains(words),
                "{:?} did not say {words:?}\n{}",
                self.command,
                ran.stderr
            );
        }
        ran.stderr
    }
}

pub fn docker(arguments: &[&str]) -> Run {
    Run::new("docker", arguments)
}
