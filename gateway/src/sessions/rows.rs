//! The `sessions` table.

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::gateway::v1::{Session, SessionState, StopReason};
use prost::Message;
use sqlx::sqlite::SqliteRow;
use sqlx::{FromRow, QueryBuilder, Row as _, SqliteExecutor};

use crate::audit::Record;
use crate::error::{Error, Result};
use crate::page::Page;
use crate::store::Write;

/// What the other services have yet to do for a session that has no sandbox any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, sqlx::Type)]
#[sqlx(rename_all = "lowercase")]
pub enum Teardown {
    Stop,
    /// To callers, the session is already gone.
    Delete,
}

#[derive(Clone)]
pub struct Row {
    pub position: i64,
    pub id: SessionId,
    pub group: GroupName,
    pub session: Session,
    pub owed: Option<Teardown>,
}

impl FromRow<'_, SqliteRow> for Row {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        let read = || {
            let session = Session::decode(row.try_get::<&[u8], _>("session")?)?;
            Ok(Self {
                position: row.try_get("position")?,
                id: session.id.parse()?,
                group: session.group.parse()?,
                session,
                owed: row.try_get("owed")?,
            })
        };
        read().map_err(sqlx::Error::Decode)
    }
}

impl Row {
    /// A session that is starting for the first time.
    pub fn new(id: SessionId, group: GroupName) -> Self {
        let session = Session {
            id: id.to_string(),
            group: group.to_string(),
            state: SessionState::Starting.into(),
            create_time: crate::store::time_to_proto(crate::store::now()),
            ..Default::default()
        };
        Self {
            position: 0,
            id,
            group,
            session,
            owed: None,
        }
    }

    pub async fn save(&self, write: &mut Write) -> Result<()> {
        sqlx::query(
            "INSERT INTO sessions (id, group_name, state, session, owed) VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT (id) DO UPDATE SET state = ?3, session = ?4, owed = ?5",
        )
        .bind(self.id.as_str())
        .bind(self.group.as_str())
        .bind(self.session.state)
        .bind(self.session.encode_to_vec())
        .bind(self.owed)
        .execute(write.sql())
        .await?;
        Ok(())
    }

    pub fn record(&self, kind: &str) -> Record {
        Record::new(kind).group(&self.group).session(&self.id)
    }

    pub fn require_running(&self) -> Result<()> {
        match self.session.state() {
            SessionState::Running => Ok(()),
            SessionState::Starting => Err(Error::Unavailable(format!(
                "session {} is still starting; try again in a moment",
                self.id
            ))),
            _ => Err(not_running(&self.id, self.session.stop_reason())),
        }
    }
}

/// Which sessions to list. What is left out matches everything.
pub struct Filter {
    pub group: Option<GroupName>,
    pub state: Option<SessionState>,
    pub id_prefix: Option<String>,
}

/// Finds a session even while it is being deleted.
pub async fn find(sql: impl SqliteExecutor<'_>, id: &SessionId) -> Result<Option<Row>> {
    let query = sqlx::query_as("SELECT * FROM sessions WHERE id = ?");
    Ok(query.bind(id.as_str()).fetch_optional(sql).await?)
}

pub async fn get(sql: impl SqliteExecutor<'_>, id: &SessionId) -> Result<Row> {
    let row = find(sql, id).await?;
    row.filter(|row| row.owed != Some(Teardown::Delete))
        .ok_or_else(|| unknown(id))
}

pub async fn group_of(sql: impl SqliteExecutor<'_>, id: &SessionId) -> Result<Option<GroupName>> {
    Ok(find(sql, id).await?.map(|row| row.group))
}

pub async fn list(
    sql: impl SqliteExecutor<'_>,
    filter: &Filter,
    page: &Page<i64>,
) -> Result<Vec<Row>> {
    let mut query = QueryBuilder::new("SELECT * FROM sessions WHERE owed IS NOT 'delete'");
    query
        .push(" AND position < ")
        .push_bind(page.after.unwrap_or(i64::MAX));
    if let Some(group) = &filter.group {
        query.push(" AND group_name = ").push_bind(group.as_str());
    }
    if let Some(state) = filter.state {
        query.push(" AND state = ").push_bind(state as i32);
    }
    if let Some(prefix) = &filter.id_prefix {
        query.push(" AND id >= ").push_bind(prefix);
        query.push(" AND id < ").push_bind(format!("{prefix}~"));
    }
    query
        .push(" ORDER BY position DESC LIMIT ")
        .push_bind(page.limit());
    Ok(query.build_query_as().fetch_all(sql).await?)
}

/// The sessions that have a sandbox, or may still.
pub async fn unsettled(sql: impl SqliteExecutor<'_>) -> Result<Vec<Row>> {
    let query = sqlx::query_as("SELECT * FROM sessions WHERE state != ? OR owed IS NOT NULL");
    Ok(query
        .bind(SessionState::Stopped as i32)
        .fetch_all(sql)
        .await?)
}

pub fn unknown(id: &SessionId) -> Error {
    Error::NotFound(format!(
        "there is no session {id}; list them with `bulkhead session list`"
    ))
}

pub fn not_running(id: &SessionId, reason: StopReason) -> Error {
    let why = explain(reason);
    Error::Conflict(format!(
        "session {id} has stopped: {why}. Start it again with `bulkhead session resume {id}`"
    ))
}

/// Why a session stopped, and how to keep the next one from it.
pub fn explain(reason: StopReason) -> &'static str {
    match reason {
        StopReason::Requested => "an operator stopped it",
        StopReason::Exited => "its main command ended",
        StopReason::OutOfMemory => "it ran out of memory; raise `memory` in the group's limits",
        StopReason::Lifetime => "it reached its lifetime; raise `lifetime` in the group's limits",
        StopReason::Idle => "it was idle for too long; raise `idle` in the group's limits",
        StopReason::DiskLimit => "it passed its disk limit; raise `disk` in the group's limits",
        StopReason::Revoked => {
            "a grant that it was built from was revoked or has ended; see `bulkhead grant list`"
        }
        StopReason::Lost | StopReason::Unspecified => {
            "its sandbox ended by itself or with its engine"
        }
    }
}
