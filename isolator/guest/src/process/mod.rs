//! Runs commands, on pipes or on a terminal.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::gateway::v1::process_output::{Event, Started};
use bulkhead_proto::gateway::v1::{Command, ExitStatus, TerminalSize};
use bulkhead_proto::sandbox::WORKSPACE;
use futures::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::{OnceCell, mpsc};

use self::children::{Child, Children};
pub use self::input::Input;
use self::input::Stdin;
use self::job_control::KernelSignals;
pub use self::main_command::MainCommand;
use self::output::Source;
use self::terminal::Terminal;
use crate::endpoint::Endpoint;
use crate::environment::Environment;
use crate::error::Error;

mod children;
mod input;
pub mod job_control;
mod main_command;
mod memory;
mod output;
mod terminal;
mod vfork;

const QUEUED_CHUNKS: usize = 4;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

/// One caller's hold on a command.
pub struct Client {
    pub input: Input,
    /// `Started` first and `Exit` last.
    pub output: BoxStream<'static, Event>,
}

pub struct Launcher {
    children: Children,
    kernel_signals: OnceCell<KernelSignals>,
    stall_timeout: Duration,
}

impl Launcher {
    pub fn start() -> io::Result<Self> {
        Ok(Self {
            children: Children::start()?,
            kernel_signals: OnceCell::new(),
            stall_timeout: input::STALL_TIMEOUT,
        })
    }

    /// Dropping the output kills the command. One that cannot start ends as it would in a shell.
    pub async fn launch(
        &self,
        command: &Command,
        environment: &Environment,
    ) -> Result<Client, Error> {
        let [program, arguments @ ..] = &command.argv[..] else {
            return Err(Error::Malformed(
                "the command is empty; name a program after `--`",
            ));
        };
        if command
            .env
            .keys()
            .any(|name| name.is_empty() || name.contains('='))
        {
            return Err(Error::Malformed(
                "a variable's name cannot be empty or hold `=`",
            ));
        }
        let terminal = command.terminal.is_some();
        let directory = Path::new(WORKSPACE).join(&command.working_directory);
        if let Err(error) = rustix::fs::access(directory.join("."), rustix::fs::Access::EXEC_OK) {
            let problem = format!("cannot enter {directory:?}: {error}");
            return Ok(failed(terminal, CANNOT_RUN, &problem));
        }

        let mut environment = environment.clone();
        environment.extend(command.env.iter().map(|(k, v)| (k.into(), v.into())));
        let launched = match command.terminal {
            Some(size) => {
                let mut process = std::process::Command::new(program);
                process.args(arguments).current_dir(directory).env_clear();
                process.env("TERM", "xterm-256color").envs(environment);
                self.on_terminal(process, size).await
            }
            None => self.on_pipes(&command.argv, &environment, &directory),
        };
        Ok(launched.unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => failed(
                terminal,
                NOT_FOUND,
                &format!("{program:?}: not found in the sandbox"),
            ),
            _ => failed(
                terminal,
                CANNOT_RUN,
                &format!("cannot run {program:?}: {error}"),
            ),
        }))
    }

    fn on_pipes(
        &self,
        argv: &[String],
        environment: &Environment,
        directory: &Path,
    ) -> io::Result<Client> {
        let (their_stdin, stdin) = io::pipe()?;
        let (stdout, their_stdout) = io::pipe()?;
        let (stderr, their_stderr) = io::pipe()?;
        let stdin = Stdin::Pipe(Endpoint::new(stdin)?);
        let sources = vec![
            Source::pipe(Endpoint::new(stdout)?, Event::Stdout),
            Source::pipe(Endpoint::new(stderr)?, Event::Stderr),
        ];
        let streams = [their_stdin.into(), their_stdout.into(), their_stderr.into()];
        let start = || vfork::spawn(argv, environment, directory, streams);
        let child = self.children.spawn_with(start)?;
        Ok(self.connect(child, stdin, sources))
    }

    async fn on_terminal(
        &self,
        mut process: std::process::Command,
        size: TerminalSize,
    ) -> io::Result<Client> {
        let probe = || KernelSignals::detect(&self.children);
        let kernel = *self.kernel_signals.get_or_try_init(probe).await?;
        let terminal = Arc::new(Terminal::open(&mut process, size, kernel)?);
        let child = self.children.spawn(process)?;
        let sources = vec![Source::terminal(terminal.master())];
        Ok(self.connect(child, Stdin::Terminal(terminal), sources))
    }

    fn connect(&self, child: Child, stdin: Stdin, sources: Vec<Source>) -> Client {
        let started = started(matches!(stdin, Stdin::Terminal(_)));
        let (events, mut receiver) = mpsc::channel(QUEUED_CHUNKS);
        let input = Input::new(stdin, child.clone(), events.downgrade(), self.stall_timeout);
        tokio::spawn(output::relay(child, sources, events));
        let relayed = stream::poll_fn(move |context| receiver.poll_recv(context));
        Client {
            input,
            output: started.chain(relayed).boxed(),
        }
    }
}

fn started(terminal: bool) -> impl Stream<Item = Event> {
    stream::iter([Event::Started(Started { terminal })])
}

fn failed(terminal: bool, code: i32, problem: &str) -> Client {
    let line = complaint(terminal, problem);
    let exit = Event::Exit(ExitStatus {
        code,
        ..Default::default()
    });
    Client {
        input: Input::default(),
        output: started(terminal).chain(stream::iter([line, exit])).boxed(),
    }
}

fn complaint(terminal: bool, problem: &str) -> Event {
    if terminal {
        Event::Stdout(format!("bulkhead: {problem}\r\n").into())
    } else {
        Event::Stderr(format!("bulkhead: {problem}\n").into())
    }
}
