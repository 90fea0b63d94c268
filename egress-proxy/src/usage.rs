//! The stored record of model use.

use std::collections::HashMap;

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_mesh::Database;
use bulkhead_model::Spent;
use bulkhead_proto::gateway::v1::Usage;
use sqlx::SqliteConnection;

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
pub struct Row {
    pub session: SessionId,
    pub group: GroupName,
    pub day: i64,
    pub model: String,
    pub window: Window,
}

/// What to add to one row. The journal stores these.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Change {
    #[prost(string, tag = 1)]
    pub session: String,
    #[prost(sint64, tag = 2)]
    pub day: i64,
    #[prost(string, tag = 3)]
    pub model: String,
    #[prost(string, tag = 4)]
    pub group: String,
    #[prost(sint64, tag = 5)]
    pub requests: i64,
    #[prost(sint64, tag = 6)]
    pub estimated_requests: i64,
    #[prost(sint64, tag = 7)]
    pub input_tokens: i64,
    #[prost(sint64, tag = 8)]
    pub output_tokens: i64,
    /// The window is not added: the later of the two stays.
    #[prost(sint64, tag = 9)]
    pub window_start: i64,
    #[prost(uint32, tag = 10)]
    pub window_calls: u32,
}

impl Row {
    /// A change in what the call is charged. `None` is no charge at all.
    pub fn recharge(&self, from: Option<Spent>, to: Option<Spent>) -> Change {
        let change = |count: fn(Spent) -> u64| {
            let count = |spent: Option<Spent>| spent.map_or(0, count).min(MAX_CALL_TOKENS);
            count(to).cast_signed() - count(from).cast_signed()
        };
        Change {
            session: self.session.as_str().to_owned(),
            day: self.day,
            model: self.model.clone(),
            group: self.group.as_str().to_owned(),
            requests: change(|_| 1),
            estimated_requests: change(|spent| spent.estimated.into()),
            input_tokens: change(|spent| spent.input_tokens),
            output_tokens: change(|spent| spent.output_tokens),
            window_start: self.window.start,
            window_calls: self.window.calls,
        }
    }
}

impl Change {
    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.estimated_requests += other.estimated_requests;
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        (self.window_start, self.window_calls) =
            (self.window_start, self.window_calls).max((other.window_start, other.window_calls));
    }
}

/// Writes each row once, however many of the changes are to it.
pub async fn apply(sql: &mut SqliteConnection, changes: &[&Change]) -> sqlx::Result<()> {
    let mut sums = HashMap::<_, Change>::new();
    for &change in changes {
        sums.entry((&change.session, change.day, &change.model))
            .and_modify(|sum| sum.add(change))
            .or_insert_with(|| change.clone());
    }
    for sum in sums.into_values() {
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
        .bind(sum.session)
        .bind(sum.day)
        .bind(sum.model)
        .bind(sum.group)
        .bind(sum.requests)
        .bind(sum.estimated_requests)
        .bind(sum.input_tokens)
        .bind(sum.output_tokens)
        .bind(sum.window_start)
        .bind(sum.window_calls)
        .execute(&mut *sql)
        .await?;
    }
    Ok(())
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
