//! Finding and following records.

use std::sync::Arc;

use async_stream::try_stream;
use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::gateway::v1::AuditRecord;
use futures::Stream;
use jiff::Timestamp;
use prost::Message;
use sqlx::{QueryBuilder, Sqlite};

use super::chain::{Row, SELECT_ROWS};
use super::{Audit, Head};
use crate::error::Result;
use crate::store::{signed, time_to_proto};

const FRAME_RECORDS: u32 = 500;
const FRAME_BYTES: usize = 1 << 20;

pub struct Filter {
    pub session: Option<SessionId>,
    pub group: Option<GroupName>,
    /// A whole kind, or a subject.
    pub kind: Option<String>,
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    pub after: u64,
    pub before: Option<u64>,
    /// Begins with only this many of the newest matches, unless it is zero.
    pub last: u32,
    pub follow: bool,
}

impl Audit {
    /// The matching records, oldest first, in frames.
    pub fn read(self: Arc<Self>, filter: Filter) -> impl Stream<Item = Result<Vec<AuditRecord>>> {
        try_stream! {
            let mut audited = self.store.audited();
            let mut through = Head::load(self.store.readers()).await?.sequence;
            let mut after = self.skip_to_last(&filter, through).await?;
            loop {
                let frame = self.frame(&filter, after, through).await?;
                if let Some(last) = frame.last() {
                    after = last.sequence;
                    yield frame;
                    continue;
                }
                if !filter.follow || audited.changed().await.is_err() {
                    break;
                }
                after = after.max(through);
                through = Head::load(self.store.readers()).await?.sequence;
            }
        }
    }

    async fn skip_to_last(&self, filter: &Filter, through: u64) -> Result<u64> {
        if filter.last == 0 {
            return Ok(filter.after);
        }
        let mut query = filter.query("SELECT sequence FROM audit_records", filter.after, through);
        query
            .push(" ORDER BY sequence DESC LIMIT 1 OFFSET ")
            .push_bind(filter.last);
        let skipped = query
            .build_query_scalar()
            .fetch_optional(self.store.readers());
        Ok(skipped.await?.unwrap_or(filter.after))
    }

    async fn frame(&self, filter: &Filter, after: u64, through: u64) -> Result<Vec<AuditRecord>> {
        let mut query = filter.query(SELECT_ROWS, after, through);
        query
            .push(" ORDER BY sequence LIMIT ")
            .push_bind(FRAME_RECORDS);
        let rows = query
            .build_query_as()
            .fetch_all(self.store.readers())
            .await?;
        let mut bytes = 0;
        let fits = |record: &AuditRecord| {
            let before = bytes;
            bytes += record.encoded_len();
            before < FRAME_BYTES
        };
        Ok(rows.into_iter().map(view).take_while(fits).collect())
    }
}

impl Filter {
    fn query(&self, select: &str, after: u64, through: u64) -> QueryBuilder<Sqlite> {
        let mut query = QueryBuilder::new(select);
        query.push(" WHERE sequence > ").push_bind(signed(after));
        query.push(" AND sequence <= ").push_bind(signed(through));
        if let Some(before) = self.before {
            query.push(" AND sequence < ").push_bind(signed(before));
        }
        if let Some(session) = &self.session {
            query.push(" AND session_id = ").push_bind(session.as_str());
        }
        if let Some(group) = &self.group {
            query.push(" AND group_name = ").push_bind(group.as_str());
        }
        if let Some(kind) = &self.kind {
            let column = if kind.contains('.') {
                "kind"
            } else {
                "subject"
            };
            query.push(format_args!(" AND {column} = ")).push_bind(kind);
        }
        if let Some(start) = self.start {
            query
                .push(" AND time >= ")
                .push_bind(start.as_microsecond());
        }
        if let Some(end) = self.end {
            query.push(" AND time < ").push_bind(end.as_microsecond());
        }
        query
    }
}

/// A record that cannot be read still shows, so that damage never hides its neighbours.
fn view(row: Row) -> AuditRecord {
    let Some(record) = row.parse() else {
        return AuditRecord {
            sequence: row.sequence,
            hash: hex::encode(&row.hash),
            time: time_to_proto(row.time),
            kind: row.kind,
            details: [("damaged".into(), "run `bulkhead audit verify`".into())].into(),
            ..Default::default()
        };
    };
    AuditRecord {
        sequence: row.sequence,
        ..record.into_view(&row.hash)
    }
}
