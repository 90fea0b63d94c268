//! The stored record of model use.

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_mesh::Database;
use bulkhead_model::Spent;
use bulkhead_proto::gateway::v1::Usage;

/// No call is charged more, whatever its reply claims, so that sums cannot overflow.
pub const MAX_CALL_TOKENS: u64 = 1 << 40;

/// The UTC day that holds a Unix time.
pub fn day(seconds: i64) -> i64 {
    seconds.div_euclid(24 * 3600)
}

/// A session's calls in the minute that began with the first of them.
#[derive(Clone, Copy, Default)]
pub struct Window {
    pub start: i64,
    pub calls: u32,
}

/// The row that one call counts in.
#[derive(Clone)]
pub struct Row {
    pub session: SessionId,
    pub group: GroupName,
    pub day: i64,
    pub model: String,
    pub window: Window,
}

impl Row {
    /// Changes what the call is charged, in one statement. `None` is no charge at all.
    pub async fn recharge(
        &self,
        database: &Database,
        from: Option<Spent>,
        to: Option<Spent>,
    ) -> sqlx::Result<()> {
        let change = |count: fn(Spent) -> u64| {
            let count = |spent: Option<Spent>| spent.map_or(0, count).min(MAX_CALL_TOKENS);
            count(to).cast_signed() - count(from).cast_signed()
        };
        sqlx::query(
            "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
             ON CONFLICT DO UPDATE SET
                 requests = requests + excluded.requests,
                 estimated_requests = estimated_requests + excluded.estimated_requests,
                 input_tokens = input_tokens + excluded.input_tokens,
                 output_tokens = output_tokens + excluded.output_tokens,
                 window_start = max(window_start, excluded.window_start),
                 window_calls = iif(
                     (excluded.window_start, excluded.window_calls) > (window_start, window_calls),
                     excluded.window_calls,
                     window_calls
                 )",
        )
        .bind(self.session.as_str())
        .bind(self.day)
        .bind(&self.model)
        .bind(self.group.as_str())
        .bind(change(|_| 1))
        .bind(change(|spent| spent.estimated.into()))
        .bind(change(|spent| spent.input_tokens))
        .bind(change(|spent| spent.output_tokens))
        .bind(self.window.start)
        .bind(self.window.calls)
        .execute(database.quick())
        .await?;
        Ok(())
    }
}

/// All the tokens that a session has spent, and its latest rate window.
pub async fn of_session(database: &Database, session: &SessionId) -> sqlx::Result<(u64, Window)> {
    let row: Option<(u64, i64, u32)> = sqlx::query_as(
        "SELECT sum(input_tokens + output_tokens) OVER (), window_start, window_calls FROM usage
         WHERE session_id = ? ORDER BY window_start DESC, window_calls DESC LIMIT 1",
    )
    .bind(session.as_str())
    .fetch_optional(database.readers())
    .await?;
    let (tokens, start, calls) = row.unwrap_or_default();
    Ok((tokens, Window { start, calls }))
}

/// The tokens that each group spent on one day.
pub async fn of_groups(database: &Database, day: i64) -> sqlx::Result<Vec<(String, u64)>> {
    sqlx::query_as(
        "SELECT group_name, sum(input_tokens + output_tokens) FROM usage WHERE day = ? GROUP BY 1",
    )
    .bind(day)
    .fetch_all(database.readers())
    .await
}

pub async fn report(
    database: &Database,
    session: Option<SessionId>,
    group: Option<GroupName>,
    first_day: i64,
) -> sqlx::Result<Vec<Usage>> {
    let rows: Vec<(String, String, String, u64, u64, u64, u64)> = sqlx::query_as(
        "SELECT group_name, session_id, model,
                sum(requests), sum(estimated_requests), sum(input_tokens), sum(output_tokens)
         FROM usage
         WHERE (?1 IS NULL OR session_id = ?1) AND (?2 IS NULL OR group_name = ?2) AND day >= ?3
         GROUP BY 1, 2, 3 HAVING sum(requests) > 0 ORDER BY 1, 2, 3",
    )
    .bind(session.as_ref().map(SessionId::as_str))
    .bind(group.as_ref().map(GroupName::as_str))
    .bind(first_day)
    .fetch_all(database.readers())
    .await?;
    let usage = |(group, session_id, model, requests, estimated, input, output)| Usage {
        session_id,
        group,
        model,
        requests,
        estimated_requests: estimated,
        input_tokens: input,
        output_tokens: output,
    };
    Ok(rows.into_iter().map(usage).collect())
}
