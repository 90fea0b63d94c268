//! Passing telemetry on. A dead or slow endpoint costs only what does not fit in the queues.

mod client;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::client::{Client, Failure, Signal};
pub use self::upstream::{BadSetting, Upstream};

/// For each signal.
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// A batch takes no further export once it is this large.
const BATCH_BYTES: usize = 1 << 20;
/// The waits between the attempts to send one batch.
const RETRIES: [Duration; 4] = [
    Duration::from_millis(250),
    Duration::from_secs(1),
    Duration::from_secs(4),
    Duration::from_secs(15),
];

/// The signals queue apart, as many endpoints take only one of them.
pub struct Forwarder {
    spans: Queue,
    metrics: Queue,
}

struct Queue {
    exports: mpsc::UnboundedSender<Export>,
    room: Arc<Semaphore>,
}

/// An encoded request, and the room that it takes in its queue.
type Export = (Vec<u8>, OwnedSemaphorePermit);

impl Forwarder {
    pub fn start(upstream: Upstream, shutdown: &CancellationToken) -> anyhow::Result<Self> {
        tracing::info!(host = upstream.host, port = upstream.port, "forwarding");
        let client = Arc::new(Client::new(upstream)?);
        let queue = |signal| {
            let (exports, waiting) = mpsc::unbounded_channel();
            let sending = send_all(client.clone(), signal, waiting);
            tokio::spawn(shutdown.clone().run_until_cancelled_owned(sending));
            let room = Arc::new(Semaphore::new(MAX_QUEUED_BYTES));
            Queue { exports, room }
        };
        Ok(Self {
            spans: queue(Signal::Traces),
            metrics: queue(Signal::Metrics),
        })
    }

    pub fn spans(&self, request: &ExportTraceServiceRequest) {
        self.spans.offer(request.encode_to_vec());
    }

    pub fn metrics(&self, request: &ExportMetricsServiceRequest) {
        self.metrics.offer(request.encode_to_vec());
    }
}

impl Queue {
    fn offer(&self, export: Vec<u8>) {
        let bytes = u32::try_from(export.len()).unwrap_or(u32::MAX);
        if let Ok(room) = self.room.clone().try_acquire_many_owned(bytes) {
            let _ = self.exports.send((export, room));
        }
    }
}

async fn send_all(
    client: Arc<Client>,
    signal: Signal,
    mut waiting: mpsc::UnboundedReceiver<Export>,
) {
    let mut was_failing = false;
    while let Some((mut batch, _)) = waiting.recv().await {
        // Protobuf messages laid end to end read as one, with their lists joined.
        while batch.len() < BATCH_BYTES
            && let Ok((export, _)) = waiting.try_recv()
        {
            batch.extend(export);
        }
        let sent = send(&client, signal, batch.into()).await;
        match (&sent, was_failing) {
            (Err(failure), false) => tracing::warn!(
                "cannot forward {signal}: {failure}; check the OTEL_EXPORTER_OTLP_ settings"
            ),
            (Ok(()), true) => tracing::info!("forwarding {signal} again"),
            _ => {}
        }
        was_failing = sent.is_err();
    }
}

async fn send(client: &Client, signal: Signal, batch: Bytes) -> Result<(), Failure> {
    for wait in RETRIES {
        match client.send(signal, batch.clone()).await {
            Err(failure) if failure.may_pass() => sleep(wait).await,
            settled => return settled,
        }
    }
    client.send(signal, batch).await
}
