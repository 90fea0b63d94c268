//! `bulkhead logs`

use std::io::{self, IsTerminal, Write, stderr, stdout};
use std::os::fd::AsFd;
use std::time::Duration;

use anstream::adapter::StripBytes;
use anyhow::{Context, Result, ensure};
use bulkhead_grants::SessionId;
use bulkhead_grants::text::escape_prose;
use bulkhead_proto::gateway::v1 as pb;
use pb::process_output::Event;
use serde_json::json;
use tokio::time::timeout;

use super::{App, session};
use crate::lookup::Prefix;
use crate::output::{self, ClosedPipe};
use crate::terminal;

/// A sandbox keeps a quarter of this, and says where it ends. One that does not is cut off.
const MAX_RECENT_BYTES: usize = 1 << 20;
const RECENT_TIMEOUT: Duration = Duration::from_secs(10);

type Frames = tonic::Streaming<pb::AttachResponse>;

/// Print the recent output of a running session's main command, and send it nothing
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead logs 3fa9
  bulkhead logs 3fa9 --follow

Output lives only in the sandbox's memory, so a stopped session has none. On a terminal, its escape
sequences are left out.")]
pub struct Logs {
    /// A session's id, or its start
    id: Prefix,
    /// Go on until the command ends
    #[arg(long, short)]
    follow: bool,
}

impl Logs {
    pub async fn run(self, app: &App) -> Result<()> {
        let client = app.connect().await?;
        let id = self.id.session(&client).await?;
        ensure!(
            session::get(&client, &id).await?.state() != pb::SessionState::Stopped,
            "session {id} has stopped, and its output went with its sandbox: Bulkhead stores none; \
             to keep a command's output, redirect it to a file in a disk workspace"
        );
        let frame = Some(pb::attach_request::Frame::SessionId(id.to_string()));
        let request = tokio_stream::once(pb::AttachRequest { frame });
        let printing = async {
            let frames = client.sessions().attach(request).await?.into_inner();
            if app.json {
                return self.print_json(&id, frames).await;
            }
            let (mut out, mut err) = (Sink::new(stdout()), Sink::new(stderr()));
            self.read(frames, |bytes| out.write(bytes), |bytes| err.write(bytes))
                .await
        };
        if self.follow {
            return printing.await;
        }
        timeout(RECENT_TIMEOUT, printing).await.with_context(|| {
            format!("session {id} did not give its output in time; try --follow")
        })?
    }

    async fn print_json(&self, id: &SessionId, frames: Frames) -> Result<()> {
        let (mut out, mut err) = (Vec::new(), Vec::new());
        let keep_out = |bytes: &[u8]| Ok(out.write_all(bytes)?);
        let keep_err = |bytes: &[u8]| Ok(err.write_all(bytes)?);
        self.read(frames, keep_out, keep_err).await?;
        let (out, err) = (String::from_utf8_lossy(&out), String::from_utf8_lossy(&err));
        output::json(&json!({ "id": id, "stdout": out, "stderr": err }))
    }

    async fn read(
        &self,
        mut frames: Frames,
        mut out: impl FnMut(&[u8]) -> Result<()>,
        mut err: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut total = 0_usize;
        while let Some(frame) = frames.message().await? {
            let length = match frame.output.and_then(|output| output.event) {
                Some(Event::Stdout(bytes)) if bytes.is_empty() && !self.follow => break,
                Some(Event::Stdout(bytes)) => out(&bytes).map(|()| bytes.len())?,
                Some(Event::Stderr(bytes)) => err(&bytes).map(|()| bytes.len())?,
                Some(Event::Exit(_)) => break,
                Some(Event::Started(_)) | None => 0,
            };
            total = total.saturating_add(length);
            ensure!(
                self.follow || total <= MAX_RECENT_BYTES,
                "the sandbox sent more than it can have kept; use --follow to read on"
            );
        }
        Ok(())
    }
}

/// One of our streams. Nobody is there to answer a replayed query or undo a replayed mode, so a
/// terminal gets only the text.
struct Sink<S> {
    stream: S,
    strip: Option<StripBytes>,
    /// The start of a character whose end is in the next chunk.
    partial: Vec<u8>,
}

impl<S: AsFd + IsTerminal> Sink<S> {
    fn new(stream: S) -> Self {
        Self {
            strip: stream.is_terminal().then(StripBytes::new),
            stream,
            partial: Vec::new(),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let text = self.strip.as_mut().map(|strip| {
            let mut kept = std::mem::take(&mut self.partial);
            kept.extend(strip.strip_next(bytes).flatten());
            kept.retain(|&byte| byte != b'\r');
            if let Err(error) = str::from_utf8(&kept)
                && error.error_len().is_none()
            {
                self.partial = kept.split_off(error.valid_up_to());
            }
            escape_prose(&String::from_utf8_lossy(&kept)).into_owned()
        });
        match terminal::write_all(&self.stream, text.as_ref().map_or(bytes, String::as_bytes)) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
            written => written.context("cannot write the output"),
        }
    }
}
