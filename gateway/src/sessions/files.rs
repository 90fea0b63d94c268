//! Carries one job of copying or comparing between a client and `guest files`.
//!
//! The gateway bounds the frames and the time, and reads no path: the client checks those.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use bulkhead_grants::{OperatorName, SessionId, text};
use bulkhead_mesh::layout::remove_if_present;
use bulkhead_mesh::socket;
use bulkhead_proto::gateway::v1::{
    Command, FilePart, ProcessInput, Workspace, process_input, process_output,
};
use bulkhead_proto::guest::v1::FileFrame;
use bulkhead_proto::guest::v1::file_frame::{Control, Failure};
use bulkhead_proto::isolator::v1::{StartCopierRequest, StopCopierRequest};
use bulkhead_proto::sandbox::{
    DATA_DIR, FILES_GREETING, FILES_SOCKET, GUEST, MAX_FILE_FRAME_BYTES,
};
use bytes::{BufMut, Bytes, BytesMut};
use futures::future::{pending, ready};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::StreamReader;
use tonic::Code;

use super::{Run, Sessions, rows, take_turn};
use crate::error::{Error, Result};
use crate::peers::call;

const DIAL_TIMEOUT: Duration = Duration::from_secs(15);
/// How long either end may hold up a job.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const JOB_TIMEOUT: Duration = Duration::from_secs(3600);
const STDIN_BYTES: usize = 256 << 10;
const MAX_QUOTED_CHARS: usize = 500;

pub type Parts = Vec<FilePart>;
type Output = mpsc::Sender<Parts>;

impl Sessions {
    /// Starts a job. Its output ends when the sandbox is running again.
    pub fn move_files(
        self: &Arc<Self>,
        by: OperatorName,
        id: SessionId,
        job: Control,
        input: BoxStream<'static, Result<Parts>>,
    ) -> impl Stream<Item = Result<Parts>> + use<> {
        let (output, frames) = mpsc::channel(2);
        let sessions = self.clone();
        // The result comes apart, so that a gateway that stops cannot look like a job that ended.
        let (report, result) = tokio::sync::oneshot::channel();
        self.tasks.background(async move {
            let _ = report.send(sessions.do_job(by, id, job, input, output).await);
        });
        try_stream! {
            for await parts in ReceiverStream::new(frames) {
                yield parts;
            }
            result.await.unwrap_or_else(|_| Err(broke_off("the gateway is stopping")))?;
        }
    }

    async fn do_job(
        self: Arc<Self>,
        by: OperatorName,
        id: SessionId,
        job: Control,
        input: BoxStream<'static, Result<Parts>>,
        output: Output,
    ) -> Result<()> {
        let (kind, path) = match &job {
            Control::Read(job) => ("files.read", &job.path[..]),
            Control::Write(job) => ("files.written", &job.path[..]),
            _ => ("files.compared", &[][..]),
        };
        let in_data_dir = (path.strip_prefix(DATA_DIR.as_bytes()))
            .is_some_and(|rest| matches!(rest, [] | [b'/', ..]));
        let on_volume = in_data_dir || !path.starts_with(b"/");
        let writes = matches!(job, Control::Write(_));

        let _turn = take_turn(&self.copying, &id).await;
        let mut write = self.store.quick().await?;
        let row = rows::get(write.sql(), &id).await?;
        write.audit(row.record(kind).by(&by)).await?;
        write.commit().await?;

        let input = frames(job, input);
        if row.session.workspace() != Workspace::Disk || !on_volume {
            return self.job_in_sandbox(by, id, input, &output).await;
        }
        let live = self.live(&id);
        let stay_awake = async {
            loop {
                live.iter().for_each(|live| live.touch());
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let done = tokio::select! {
            done = self.job_in_copier(&id, writes, input, &output) => done,
            never = stay_awake => never,
        };
        let request = StopCopierRequest {
            session_id: id.to_string(),
        };
        let stopped = call!(self.peers, copier.stop_copier(request)).await;
        done.and(stopped.map(drop))
    }

    async fn job_in_copier(
        &self,
        id: &SessionId,
        writable: bool,
        input: impl Stream<Item = Result<Bytes>>,
        output: &Output,
    ) -> Result<()> {
        let path = self.control_socket(id).with_file_name(FILES_SOCKET);
        let session_id = id.to_string();
        // A start or a stop that is under way finishes first. A later one ends the job.
        let lock = self.lock(id).await;
        call!(
            self.peers,
            copier.start_copier(StartCopierRequest {
                session_id,
                writable
            })
        )
        .await?;
        drop(lock);
        // The socket exists only while the sandbox is paused, so nothing in there can dial it.
        let listener = socket::listen(&path).map_err(broke_off)?;
        let dialled = timeout(DIAL_TIMEOUT, socket::accept(&listener)).await;
        drop(listener);
        remove_if_present(&path).map_err(broke_off)?;
        let mut copier = dialled.map_err(|_| broke_off("the copier did not start"))?;

        let (reader, mut writer) = copier.split();
        let feed = async {
            let mut input = pin!(input);
            while let Some(frame) = input.try_next().await? {
                // A copier that has stopped reading says why on the other side.
                if writer.write_all(&frame).await.is_err() {
                    break;
                }
            }
            pending().await
        };
        tokio::select! {
            failed = feed => failed,
            done = relay(reader, output) => done,
        }
    }

    async fn job_in_sandbox(
        self: Arc<Self>,
        by: OperatorName,
        id: SessionId,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
        output: &Output,
    ) -> Result<()> {
        let command = Command {
            argv: vec![GUEST.into(), "files".into()],
            working_directory: "/".into(),
            ..Default::default()
        };
        let stdin = try_stream! {
            for await frame in input {
                let mut frame: Bytes = frame?;
                while !frame.is_empty() {
                    let piece = frame.split_to(frame.len().min(STDIN_BYTES));
                    yield ProcessInput { event: Some(process_input::Event::Stdin(piece)) };
                }
            }
        };
        let events = self.run(by, id, Run::Command(command), stdin).await?;
        let stdout = events.try_filter_map(|output| {
            ready(Ok(match output.event {
                Some(process_output::Event::Stdout(bytes)) => Some(bytes),
                _ => None,
            }))
        });
        let mut stdout = pin!(StreamReader::new(stdout.map_err(io::Error::other)));
        relay(&mut stdout, output).await?;
        // Its exit is next, and goes on record if it is waited for.
        let _ = timeout(DIAL_TIMEOUT, stdout.read_u8()).await;
        Ok(())
    }
}

/// The job, its input and the end, as they go on the wire.
fn frames(
    job: Control,
    mut input: BoxStream<'static, Result<Parts>>,
) -> impl Stream<Item = Result<Bytes>> {
    let encode = |control, parts| {
        let frame = FileFrame { control, parts };
        let length = frame.encoded_len();
        let mut bytes = Vec::with_capacity(4 + length);
        bytes.put_u32(length as u32);
        frame.encode(&mut bytes).map_err(broke_off)?;
        Ok::<_, Error>(Bytes::from(bytes))
    };
    try_stream! {
        yield encode(Some(job), Vec::new())?;
        while let Some(parts) = timeout(SILENCE_TIMEOUT, input.next()).await.map_err(stalled)? {
            yield encode(None, parts?)?;
        }
        yield encode(Some(Control::End(true)), Vec::new())?;
    }
}

/// Passes on what `guest files` sends, up to its last frame.
async fn relay(mut reader: impl AsyncRead + Unpin, output: &Output) -> Result<()> {
    let relaying = async {
        let mut greeting = [0; FILES_GREETING.len()];
        let greeted = timeout(DIAL_TIMEOUT, reader.read_exact(&mut greeting)).await;
        greeted.map_err(stalled)?.map_err(unreadable)?;
        if greeting != FILES_GREETING {
            return Err(broke_off("the sandbox's guest is of another version"));
        }
        loop {
            let frame = timeout(SILENCE_TIMEOUT, read_frame(&mut reader)).await;
            let frame = frame.map_err(stalled)?.map_err(unreadable)?;
            match frame.control {
                None => (output.send_timeout(frame.parts, SILENCE_TIMEOUT).await)
                    .map_err(|_| broke_off("the client stopped reading"))?,
                Some(Control::Failure(failure)) => return Err(quote(&failure)),
                Some(_) => return Ok(()),
            }
        }
    };
    tokio::select! {
        done = timeout(JOB_TIMEOUT, relaying) => done.map_err(|_| broke_off("it took over an hour"))?,
        () = output.closed() => Err(broke_off("the client has gone")),
    }
}

async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<FileFrame> {
    let length = reader.read_u32().await? as usize;
    if length > MAX_FILE_FRAME_BYTES {
        return Err(io::Error::other("a frame is too long"));
    }
    let mut frame = BytesMut::zeroed(length);
    reader.read_exact(&mut frame).await?;
    check_part_count(&frame)?;
    Ok(FileFrame::decode(frame.freeze())?)
}

/// An empty part takes two bytes on the wire, and a hundred times that once it is decoded.
fn check_part_count(mut frame: &[u8]) -> io::Result<()> {
    use prost::encoding::{DecodeContext, decode_key, skip_field};
    const MAX_PARTS: usize = 8192;
    for _ in 0..MAX_PARTS {
        if frame.is_empty() {
            return Ok(());
        }
        let (tag, wire_type) = decode_key(&mut frame)?;
        skip_field(wire_type, tag, &mut frame, DecodeContext::default())?;
    }
    Err(io::Error::other("a frame has too many parts"))
}

fn quote(failure: &Failure) -> Error {
    let code = match Code::from(failure.code) {
        code @ (Code::NotFound | Code::InvalidArgument | Code::ResourceExhausted) => code,
        _ => Code::FailedPrecondition,
    };
    let words = text::excerpt(&failure.message, MAX_QUOTED_CHARS);
    Error::Refused(code, format!("in the sandbox: {words}"))
}

fn unreadable(error: io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(error) => error,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            broke_off("the session was stopped or resumed, or ran out of memory")
        }
        Err(error) => broke_off(error),
    }
}

fn stalled(_: tokio::time::error::Elapsed) -> Error {
    broke_off("nothing moved for too long")
}

fn broke_off(why: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("the copy broke off: {why}; try again"))
}
