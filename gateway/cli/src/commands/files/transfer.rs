//! Joins the gateway's streams to work on files, which blocks and so has a thread of its own.

use std::io;

use anyhow::Result;
use bulkhead_grants::SessionId;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_tree::{Changes, Error, MAX_CHANGED_BYTES, Parts, Receiver, Record, Sender};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::client::Client;

/// How many batches may wait between the two threads.
const QUEUE: usize = 8;
const LIST_FRAME_BYTES: usize = 256 << 10;

/// Writes what `produce` sends. `request` says where, and `bytes` about how much it will be.
pub async fn write<T: Send + 'static>(
    client: &Client,
    request: pb::WriteFilesRequest,
    bytes: Option<u64>,
    produce: impl FnOnce(&mut Sender) -> Result<T, Error> + Send + 'static,
) -> Result<T> {
    let (queue, batches) = mpsc::channel(QUEUE);
    let producing = spawn_blocking(move || {
        let bar = progress(bytes);
        produce(&mut Sender::new(|parts: Parts| {
            bar.inc(weight(&parts));
            (queue.blocking_send(parts)).map_err(|_| io::ErrorKind::BrokenPipe.into())
        }))
    });
    let rest = ReceiverStream::new(batches).map(|parts| pb::WriteFilesRequest {
        parts,
        ..Default::default()
    });
    let mut files = client.files();
    match files.write_files(stream::iter([request]).chain(rest)).await {
        Ok(_) => Ok(producing.await??),
        // A file that we cut short is our failure, though the sandbox reports it too.
        Err(status) if producing.is_finished() => match producing.await? {
            Ok(_) | Err(Error::Transfer(_)) => Err(status.into()),
            Err(error) => Err(error.into()),
        },
        Err(status) => Err(status.into()),
    }
}

pub async fn read<T: Send + 'static>(
    client: &Client,
    id: &SessionId,
    path: Vec<u8>,
    max_bytes: u64,
    consume: impl FnOnce(&mut Receiver) -> Result<T, Error> + Send + 'static,
) -> Result<T> {
    let session_id = id.to_string();
    let request = pb::ReadFilesRequest { session_id, path };
    let frames = client.files().read_files(request).await?.into_inner();
    receive(frames.map_ok(|frame| frame.parts), max_bytes, consume).await
}

pub async fn compare(client: &Client, id: &SessionId, record: Record) -> Result<(Record, Changes)> {
    let mut frames = Vec::new();
    let mut frame = pb::CompareFilesRequest {
        session_id: id.to_string(),
        known: Vec::new(),
    };
    let mut bytes = 0;
    for entry in record.known() {
        bytes += entry.encoded_len();
        frame.known.push(entry);
        if bytes >= LIST_FRAME_BYTES {
            frames.push(std::mem::take(&mut frame));
            bytes = 0;
        }
    }
    frames.push(frame);
    let replies = client.files().compare_files(stream::iter(frames)).await?;
    let replies = replies.into_inner().map_ok(|frame| frame.parts);
    receive(replies, MAX_CHANGED_BYTES, move |from| {
        record.receive(from).map(|changes| (record, changes))
    })
    .await
}

async fn receive<T: Send + 'static>(
    mut batches: impl Stream<Item = Result<Parts, Status>> + Unpin,
    max_bytes: u64,
    consume: impl FnOnce(&mut Receiver) -> Result<T, Error> + Send + 'static,
) -> Result<T> {
    // The end is a message of its own, so a stream that fails is never taken for one that ended.
    let (queue, mut queued) = mpsc::channel::<Option<Parts>>(QUEUE);
    let consuming = spawn_blocking(move || {
        consume(&mut Receiver::new(max_bytes, || {
            (queued.blocking_recv()).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
        }))
    });
    let passing = async move {
        loop {
            let batch = batches.try_next().await?;
            let is_end = batch.is_none();
            if queue.send(batch).await.is_err() || is_end {
                return Ok::<_, Status>(());
            }
        }
    };
    let (passed, consumed) = (passing.await, consuming.await?);
    passed?;
    Ok(consumed?)
}

/// It shows only on a terminal.
fn progress(bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match bytes {
        Some(bytes) => (
            ProgressBar::new(bytes),
            "Copying {wide_bar} {bytes} of {total_bytes}",
        ),
        None => (ProgressBar::no_length(), "Copying {bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

fn weight(parts: &Parts) -> u64 {
    parts.iter().map(|part| part.data.len() as u64).sum()
}
