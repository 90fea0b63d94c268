//! `guest ask`, by which any program in the sandbox requests a change, and PID 1's side of it.
//!
//! They exchange one line of JSON each way, on a socket that exists only inside the sandbox.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bulkhead_proto::gateway::v1::ChangeState;
use bulkhead_proto::guest::v1::outbound::ChangeRequest;
use bulkhead_proto::sandbox::RUN_DIR;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::egress::RETRY;
use crate::queues::{Asked, MAX_CHANGE_REQUEST_BYTES, Queues};

/// Further askers wait in the listener's backlog.
const MAX_ASKERS: usize = 32;
/// Holds the largest request, even if JSON escapes every byte of it.
const MAX_LINE_BYTES: u64 = 8 * MAX_CHANGE_REQUEST_BYTES as u64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// The kind of change, such as `egress`.
    kind: String,
    /// What to grant, as for `bulkhead change submit --value`.
    value: Option<String>,
    /// Tells the operators why.
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Waits for the decision, and succeeds only if the change is approved.
    #[arg(long)]
    wait: bool,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Change { summary: String, approved: bool },
    Failed(String),
}

pub fn socket_path() -> PathBuf {
    Path::new(RUN_DIR).join("ask.sock")
}

pub fn run(options: Options) -> Result<ExitCode> {
    let request = line(&options)?;
    ensure!(
        request.len() as u64 <= MAX_LINE_BYTES,
        "a change request may have at most {MAX_CHANGE_REQUEST_BYTES} bytes"
    );
    let mut stream = std::os::unix::net::UnixStream::connect(socket_path())
        .context("cannot reach PID 1; `ask` works only inside a Bulkhead sandbox")?;
    stream.write_all(&request)?;

    let answers = std::io::BufReader::new(stream.take(MAX_LINE_BYTES));
    let mut succeeded = false;
    for answer in serde_json::Deserializer::from_reader(answers).into_iter() {
        match answer? {
            Answer::Failed(problem) => return Err(anyhow!(problem)),
            Answer::Change { summary, approved } => {
                writeln!(std::io::stdout(), "{summary}")?;
                succeeded = approved || !options.wait;
            }
        }
    }
    Ok(ExitCode::from(u8::from(!succeeded)))
}

/// Answers `guest ask`. No error ends the listener.
pub async fn serve(listener: UnixListener, queues: Arc<Queues>) {
    let slots = Arc::new(Semaphore::new(MAX_ASKERS));
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        let queues = Arc::clone(&queues);
        tokio::spawn(async move {
            if let Err(error) = answer(&mut stream, &queues).await {
                let _ = send(&mut stream, Answer::Failed(error.to_string())).await;
            }
            drop(slot);
        });
    }
}

async fn answer(stream: &mut UnixStream, queues: &Queues) -> Result<()> {
    let mut request = String::new();
    let mut reader = BufReader::new((&mut *stream).take(MAX_LINE_BYTES));
    timeout(REQUEST_TIMEOUT, reader.read_line(&mut request)).await??;
    let options: Options = serde_json::from_str(&request)?;

    let request = ChangeRequest {
        kind: options.kind,
        value: options.value.unwrap_or_default(),
        reason: options.reason.unwrap_or_default(),
        reply_to: 0,
    };
    let mut asked = queues.request_change(request).await?;
    let is_pending = asked.outcome().state() == ChangeState::Pending;
    send(stream, Answer::from(&asked)).await?;
    if !(options.wait && is_pending) {
        return Ok(());
    }
    tokio::select! {
        () = asked.decided() => send(stream, Answer::from(&asked)).await,
        _hung_up = stream.read_u8() => Ok(()),
    }
}

async fn send(stream: &mut UnixStream, answer: Answer) -> Result<()> {
    Ok(stream.write_all(&line(&answer)?).await?)
}

fn line(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

impl From<&Asked> for Answer {
    fn from(asked: &Asked) -> Self {
        Self::Change {
            summary: asked.summary(),
            approved: asked.outcome().state() == ChangeState::Approved,
        }
    }
}
