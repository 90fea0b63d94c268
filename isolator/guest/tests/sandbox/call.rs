//! The gateway's side of one call of `Run`.

use bulkhead_proto::gateway::v1::process_input::Event as In;
use bulkhead_proto::gateway::v1::process_output::Event as Out;
use bulkhead_proto::gateway::v1::{Command, ExitStatus, ProcessInput};
use bulkhead_proto::guest::v1::run_request::Frame;
use bulkhead_proto::guest::v1::{RunRequest, RunResponse};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::harness::Sandbox;

pub struct Call {
    pub terminal: bool,
    requests: mpsc::UnboundedSender<RunRequest>,
    responses: Streaming<RunResponse>,
    seen: Finished,
}

#[derive(Default, Debug)]
pub struct Finished {
    pub stdout: Vec<u8>,
    pub stderr: String,
    pub exit: ExitStatus,
}

pub fn command(argv: &[&str]) -> Command {
    Command {
        argv: argv.iter().map(|&word| word.into()).collect(),
        ..Command::default()
    }
}

pub fn shell(script: &str) -> Command {
    command(&["sh", "-c", script])
}

/// Every byte value, with no short period.
pub fn noise(length: u32) -> Vec<u8> {
    (0..length)
        .map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect()
}

impl Sandbox {
    pub async fn open(&self, first: Frame) -> Result<Call, Status> {
        let (requests, stream) = mpsc::unbounded_channel();
        requests
            .send(RunRequest {
                frame: Some(first),
                call_id: 0,
            })
            .unwrap();
        let stream = UnboundedReceiverStream::new(stream);
        let mut responses = self.client.clone().run(stream).await?.into_inner();
        let first = responses.message().await?.unwrap().output.unwrap().event;
        let Some(Out::Started(started)) = first else {
            panic!("the first frame is {first:?}");
        };
        Ok(Call {
            terminal: started.terminal,
            requests,
            responses,
            seen: Finished::default(),
        })
    }

    pub async fn spawn(&self, command: Command) -> Call {
        self.open(Frame::Start(command)).await.unwrap()
    }

    pub async fn run(&self, command: Command) -> Finished {
        self.spawn(command).await.finish().await
    }

    /// The stdout of a script that must succeed.
    pub async fn sh(&self, script: &str) -> String {
        let finished = self.run(shell(script)).await;
        assert_eq!(finished.exit.code, 0, "{script}: {}", finished.stderr);
        finished.text()
    }

    pub async fn wait_until(&self, condition: &str) {
        self.sh(&format!("until {condition}; do sleep 0.02; done"))
            .await;
    }
}

impl Call {
    pub fn send(&self, event: In) {
        let frame = Some(Frame::Input(ProcessInput { event: Some(event) }));
        // The command may have ended.
        let _ = self.requests.send(RunRequest { frame, call_id: 0 });
    }

    pub fn write(&self, bytes: impl AsRef<[u8]>) {
        for chunk in bytes.as_ref().chunks(1 << 20) {
            self.send(In::Stdin(chunk.to_vec().into()));
        }
    }

    /// Takes stdout up to and including `text`.
    pub async fn expect(&mut self, text: &str) -> String {
        loop {
            let stdout = &mut self.seen.stdout;
            if let Some(start) = stdout
                .windows(text.len())
                .position(|part| part == text.as_bytes())
            {
                let taken: Vec<u8> = stdout.drain(..start + text.len()).collect();
                return String::from_utf8_lossy(&taken).into();
            }
            assert!(
                self.advance().await,
                "no {text:?} in {:?}",
                self.seen.text()
            );
        }
    }

    pub async fn finish(mut self) -> Finished {
        while self.advance().await {}
        assert_eq!(
            self.responses.message().await.unwrap(),
            None,
            "`exit` comes last"
        );
        self.seen
    }

    /// False once the command has ended.
    async fn advance(&mut self) -> bool {
        let response = self.responses.message().await.unwrap().unwrap();
        match response.output.unwrap().event.unwrap() {
            Out::Stdout(bytes) => self.seen.stdout.extend_from_slice(&bytes),
            Out::Stderr(bytes) => self.seen.stderr += &String::from_utf8_lossy(&bytes),
            Out::Started(_) => panic!("it started twice"),
            Out::Exit(exit) => {
                self.seen.exit = exit;
                return false;
            }
        }
        true
    }
}

impl Finished {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }
}
