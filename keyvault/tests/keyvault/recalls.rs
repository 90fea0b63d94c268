use std::time::Duration;

use bulkhead_grants::Grant;
use bulkhead_proto::keyvault::v1::{WatchRecallsRequest, WatchRecallsResponse};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::harness::{Keyvault, ORIGIN, assert_refused, rule};

/// The proxy's end of a recall stream.
struct Watcher {
    recalls: Streaming<WatchRecallsResponse>,
    acknowledgements: mpsc::Sender<WatchRecallsRequest>,
}

impl Watcher {
    /// With the first recall acknowledged.
    async fn open(keyvault: &Keyvault) -> Result<Self, Status> {
        let (acknowledgements, outgoing) = mpsc::channel(1);
        let reply = keyvault
            .proxy()
            .watch_recalls(ReceiverStream::new(outgoing))
            .await?;
        let mut watcher = Self {
            recalls: reply.into_inner(),
            acknowledgements,
        };
        let first = watcher.next().await?;
        watcher.acknowledge(first).await;
        Ok(watcher)
    }

    async fn next(&mut self) -> Result<u64, Status> {
        let message = tokio::time::timeout(Duration::from_secs(60), self.recalls.message());
        Ok(message.await.expect("no recall came")?.unwrap().recall)
    }

    async fn acknowledge(&self, recall: u64) {
        // If the stream has been cut, its next message says so.
        let _ = self
            .acknowledgements
            .send(WatchRecallsRequest { recall })
            .await;
    }

    /// Fails if `call` returns before its recall is acknowledged.
    async fn holds_up<T>(&mut self, keyvault: &Keyvault, call: impl Future<Output = T>) -> T {
        let mut call = std::pin::pin!(call);
        let recalled = async {
            let recall = self.next().await.unwrap();
            // A call that did not wait would finish during this longer one.
            keyvault.list().await;
            recall
        };
        let recall = tokio::select! {
            recall = recalled => recall,
            _ = &mut call => panic!("it returned before the acknowledgement"),
        };
        self.acknowledge(recall).await;
        call.await
    }
}

#[tokio::test]
async fn setting_and_deleting_wait_for_the_proxy() {
    let (keyvault, _) = Keyvault::with_secret().await;
    let mut watcher = Watcher::open(&keyvault).await.unwrap();
    watcher
        .holds_up(&keyvault, keyvault.set("github", "new"))
        .await
        .unwrap();
    watcher
        .holds_up(&keyvault, keyvault.delete("github"))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_revocation_waits_for_the_proxy() {
    let (keyvault, grant) = Keyvault::with_secret().await;
    let mut watcher = Watcher::open(&keyvault).await.unwrap();
    watcher.holds_up(&keyvault, keyvault.revoke(&grant)).await;
}

#[tokio::test]
async fn an_expiry_recalls_leases() {
    let (keyvault, _) = Keyvault::with_secret().await;
    let mut watcher = Watcher::open(&keyvault).await.unwrap();
    let expires_at = Timestamp::now() + Duration::from_secs(2);
    let grant = Grant {
        expires_at: Some(expires_at),
        ..rule("api.example.test", "github").into()
    };
    let grant = watcher.holds_up(&keyvault, keyvault.grant(grant)).await;

    while Timestamp::now() < expires_at {
        let recall = watcher.next().await.unwrap();
        watcher.acknowledge(recall).await;
    }
    assert_refused(
        keyvault.lease(&grant, ORIGIN).await,
        Code::PermissionDenied,
        "not active",
    );
}

#[tokio::test]
async fn a_stream_that_does_not_acknowledge_this_recall_is_cut() {
    let (keyvault, _) = Keyvault::with_secret().await;
    let mut watcher = Watcher::open(&keyvault).await.unwrap();
    let misbehave = async {
        let recall = watcher.next().await.unwrap();
        watcher.acknowledge(recall - 1).await;
        watcher.acknowledge(u64::MAX).await;
        watcher.next().await
    };
    let (deleted, cut) = tokio::join!(keyvault.delete("github"), misbehave);
    deleted.unwrap();
    assert_refused(cut, Code::DeadlineExceeded, "not acknowledged");
}

#[tokio::test]
async fn streams_are_capped_and_a_closed_one_frees_its_place() {
    let keyvault = Keyvault::started().await;
    let mut watchers = Vec::new();
    for _ in 0..16 {
        watchers.push(Watcher::open(&keyvault).await.unwrap());
    }
    assert_refused(
        Watcher::open(&keyvault).await,
        Code::ResourceExhausted,
        "too many",
    );

    watchers.pop();
    bulkhead_testkit::eventually("a place is free", async || {
        Watcher::open(&keyvault).await.ok()
    })
    .await;
}
