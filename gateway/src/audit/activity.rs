//! Verdicts and tokens over time.

use std::time::Duration;

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::gateway::v1::Activity;

use super::Audit;
use crate::error::{Error, Result};
use crate::store::{now, time_to_proto};

const MAX_STEPS: u32 = 1000;
const SHORTEST_STEP: Duration = Duration::from_secs(1);
const LONGEST_STEP: Duration = Duration::from_secs(366 * 24 * 3600);

/// Equal steps of time, in microseconds. Each starts at a multiple of their length, so that a
/// chart that is drawn again holds still.
pub struct Steps {
    start: i64,
    length: i64,
    count: i64,
}

impl Steps {
    pub fn until_now(length: Duration, count: u32) -> Result<Self> {
        if !(SHORTEST_STEP..=LONGEST_STEP).contains(&length) {
            return Err(Error::invalid("`step` must be from a second to a year"));
        }
        if !(1..=MAX_STEPS).contains(&count) {
            return Err(Error::invalid("`steps` must be from 1 to 1,000"));
        }
        let (length, count) = (length.as_micros() as i64, i64::from(count));
        Ok(Self {
            start: (now() / length - (count - 1)) * length,
            length,
            count,
        })
    }

    fn start_of(&self, step: i64) -> i64 {
        self.start + step * self.length
    }
}

impl Audit {
    /// Reads only an index, and parses no record.
    pub async fn activity(
        &self,
        steps: Steps,
        group: Option<GroupName>,
        session: Option<SessionId>,
    ) -> Result<Vec<Activity>> {
        // Unlike `sum`, `total` cannot overflow.
        let rows: Vec<(i64, u64, u64, f64, f64)> = sqlx::query_as(
            "SELECT (time - ?1) / ?3, sum(kind = 'request.allowed'), sum(kind = 'request.blocked'),
                 total(input_tokens), total(output_tokens)
             FROM audit_records INDEXED BY audit_activity
             WHERE kind IN ('request.allowed', 'request.blocked', 'model.usage')
                 AND time >= ?1 AND time < ?2
                 AND (?4 IS NULL OR group_name = ?4) AND (?5 IS NULL OR session_id = ?5)
             GROUP BY 1",
        )
        .bind(steps.start)
        .bind(steps.start_of(steps.count))
        .bind(steps.length)
        .bind(group.as_ref().map(GroupName::as_str))
        .bind(session.as_ref().map(SessionId::as_str))
        .fetch_all(self.store.readers())
        .await?;

        let idle = |step| Activity {
            start_time: time_to_proto(steps.start_of(step)),
            ..Activity::default()
        };
        let mut activity: Vec<_> = (0..steps.count).map(idle).collect();
        for (step, allowed_requests, blocked_requests, input, output) in rows {
            activity[step as usize] = Activity {
                allowed_requests,
                blocked_requests,
                input_tokens: input as u64,
                output_tokens: output as u64,
                ..idle(step)
            };
        }
        Ok(activity)
    }
}
