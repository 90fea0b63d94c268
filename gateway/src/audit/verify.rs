//! Checking the whole chain.

use bulkhead_proto::gateway::v1::VerifyChainResponse;

use super::chain::Row;
use super::{Audit, Head};
use crate::error::{Error, Result};

/// The first record that is wrong or missing, and how.
type Fault = (u64, String);

impl Audit {
    pub async fn verify(&self) -> Result<VerifyChainResponse> {
        let _upkeep = self.upkeep.lock().await;
        let anchored = match self.anchor().await {
            Err(Error::Damaged(_)) => self.anchored().await?,
            anchored => anchored?,
        };
        let start = self.checkpoint().await?;
        let (last, hash, lowest, highest): (u64, Vec<u8>, Option<u64>, Option<u64>) =
            sqlx::query_as(
                "SELECT sequence, hash, (SELECT min(sequence) FROM audit_records),
                 (SELECT max(sequence) FROM audit_records) FROM audit_head",
            )
            .fetch_one(self.store.readers())
            .await?;
        let head = Head::new(last, &hash)?;

        let fault = match lowest.filter(|lowest| *lowest <= start.sequence) {
            Some(stray) => Some(added(stray)),
            None => self.walk(start, head, anchored).await?,
        };
        let beyond = highest.is_some_and(|highest| highest > last);
        let fault = fault.or_else(|| beyond.then(|| added(last + 1)));
        let intact = fault.is_none();
        let (first_bad_sequence, problem) = fault.unwrap_or_default();
        Ok(VerifyChainResponse {
            intact,
            first_sequence: lowest.unwrap_or(0),
            last_sequence: highest.unwrap_or(0),
            head_hash: hex::encode(head.hash),
            first_bad_sequence,
            problem,
        })
    }

    /// Rehashes from `start` to `head`. The way must lead through `anchored`.
    async fn walk(&self, start: Head, head: Head, anchored: Head) -> Result<Option<Fault>> {
        let mut at = start;
        if start.sequence > 0 && anchored.sequence <= start.sequence {
            return Ok(Some(forked(anchored.sequence.max(1))));
        }
        loop {
            let rows = self.rows(at.sequence, head.sequence).await?;
            if rows.is_empty() {
                break;
            }
            for row in &rows {
                at = at.then(&row.digest());
                if let Some(fault) = check(row, at, anchored) {
                    return Ok(Some(fault));
                }
            }
        }
        let (next, end) = (at.sequence + 1, head.sequence.max(anchored.sequence));
        if next <= end {
            let problem = format!("the tail was cut: records {next} to {end} are missing");
            return Ok(Some((next, problem)));
        }
        Ok((at != head).then(|| forked(head.sequence)))
    }
}

/// `expected` is the head that the records so far make with this one.
fn check(row: &Row, expected: Head, anchored: Head) -> Option<Fault> {
    let sequence = expected.sequence;
    if row.sequence != sequence {
        let problem = format!(
            "there is a gap: records {sequence} to {} are missing",
            row.sequence - 1
        );
        return Some((sequence, problem));
    }
    if row.hash != expected.hash {
        return Some((
            sequence,
            format!("record {sequence} was edited: it does not match its hash"),
        ));
    }
    let columns_agree = row.parse().is_some_and(|record| {
        (record.sequence, record.time.as_microsecond()) == (row.sequence, row.time)
            && (&record.kind, &record.group) == (&row.kind, &row.group_name)
            && record.session_id == row.session_id
    });
    if !columns_agree {
        let problem =
            format!("record {sequence} was edited: filters would not find it by what it says");
        return Some((sequence, problem));
    }
    (sequence == anchored.sequence && expected != anchored).then(|| forked(sequence))
}

fn forked(sequence: u64) -> Fault {
    let problem = format!(
        "the chain was forked: it was rewritten at or before record {sequence}, and no longer \
         leads to the head that was kept"
    );
    (sequence, problem)
}

fn added(sequence: u64) -> Fault {
    (
        sequence,
        format!("record {sequence} was added: it is outside the chain"),
    )
}
