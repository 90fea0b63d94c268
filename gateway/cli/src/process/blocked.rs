//! Tells the user what the proxy refused, since many programs hide the text of a 403.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use bulkhead_grants::text::excerpt;
use bulkhead_grants::{ChangeId, SessionId};
use bulkhead_proto::gateway::v1::{AuditRecord, ReadRecordsRequest};
use bulkhead_proto::time::to_proto;
use jiff::Timestamp;
use tonic::Status;

use crate::client::Client;
use crate::output::{PLAIN, Text, YELLOW};

const MAX_NOTICES: usize = 20;
const MAX_DETAIL_CHARS: usize = 300;
/// A command that ends sooner than this needs only the last read.
const FOLLOW_DELAY: Duration = Duration::from_millis(100);
/// How long our exit may wait for the last records.
const LAST_READ_TIMEOUT: Duration = Duration::from_secs(3);

/// One session's refusals. They are a courtesy: failing to read them fails nothing.
pub struct Blocked {
    client: Client,
    request: ReadRecordsRequest,
    seen: BTreeSet<String>,
    unsaid: Vec<Text>,
}

impl Blocked {
    pub fn new(client: &Client, session: &SessionId, since: Option<Timestamp>) -> Self {
        Self {
            client: client.clone(),
            request: ReadRecordsRequest {
                session_id: session.to_string(),
                kind: "request.blocked".to_owned(),
                start_time: since.map(to_proto),
                ..Default::default()
            },
            seen: BTreeSet::new(),
            unsaid: Vec::new(),
        }
    }

    /// Collects refusals until it is dropped, and prints each as it comes if `at_once`.
    pub async fn follow(&mut self, at_once: bool) -> Infallible {
        tokio::time::sleep(FOLLOW_DELAY).await;
        let _ = self.read(true, at_once).await;
        std::future::pending().await
    }

    /// Prints what was held back, and what happened too late for [`Self::follow`] to hear.
    pub async fn finish(&mut self) {
        let _ = tokio::time::timeout(LAST_READ_TIMEOUT, self.read(false, false)).await;
        self.say();
    }

    async fn read(&mut self, follow: bool, at_once: bool) -> Result<(), Status> {
        let request = ReadRecordsRequest {
            follow,
            ..self.request.clone()
        };
        let mut frames = self
            .client
            .audit()
            .read_records(request)
            .await?
            .into_inner();
        while let Some(frame) = frames.message().await? {
            frame.records.iter().for_each(|record| self.add(record));
            if at_once {
                self.say();
            }
        }
        Ok(())
    }

    fn add(&mut self, record: &AuditRecord) {
        self.request.after_sequence = record.sequence;
        let detail = |key: &str| {
            let value = record.details.get(key).map_or("", String::as_str);
            excerpt(value, MAX_DETAIL_CHARS)
        };
        let change = detail("change").parse::<ChangeId>().ok();
        let subject = change
            .as_ref()
            .map_or_else(|| detail("origin"), ChangeId::to_string);
        if self.seen.len() > MAX_NOTICES || !self.seen.insert(subject) {
            return;
        }
        let mut notice = Text::default();
        notice.span(YELLOW, "bulkhead: ");
        if self.seen.len() > MAX_NOTICES {
            let session = &self.request.session_id;
            let more = format!("more was blocked; see `bulkhead audit list --session {session}`");
            notice.line(PLAIN, more);
        } else {
            let [method, origin, path, why] = ["method", "origin", "path", "message"].map(detail);
            notice.line(PLAIN, format!("blocked {method} {origin}{path}: {why}"));
            if let Some(change) = change {
                notice.line(
                    PLAIN,
                    format!("  to allow it: bulkhead change approve {change}"),
                );
            }
        }
        self.unsaid.push(notice);
    }

    fn say(&mut self) {
        self.unsaid.drain(..).for_each(|notice| notice.note());
    }
}
