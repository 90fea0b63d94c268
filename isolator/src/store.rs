//! What the isolator remembers of each session, and the audit events that go with it.

use bulkhead_enforcer::{Event, Outbox};
use bulkhead_grants::{GroupName, SessionId};
use bulkhead_mesh::Database;
use bulkhead_mesh::database::Transaction;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::runtimes::Runtime;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Session {
    pub(crate) id: SessionId,
    pub(crate) group: GroupName,
    pub(crate) runtime: Runtime,
    /// What its latest sandbox was built from, or its first would be.
    pub(crate) plan: Plan,
    /// The id of the image that it last ran in.
    pub(crate) image_id: Option<String>,
    pub(crate) state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    /// It has never run.
    Created,
    /// It waits in the pool, and is nobody's session yet.
    Pooled,
    Running {
        until: Timestamp,
    },
    Stopped(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reason {
    Requested,
    OutOfMemory,
    Lifetime,
    DiskLimit,
    /// The engine's disk has too little free space.
    DiskFloor,
    Revoked,
    Lost,
}

impl Session {
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub(crate) fn is_pooled(&self) -> bool {
        self.state == State::Pooled
    }

    pub(crate) fn event(&self, kind: &str) -> Event {
        Event::new(kind).group(&self.group).session(&self.id)
    }

    fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a session has only string keys")
    }

    fn from_json(json: &str) -> Result<Self> {
        Ok(serde_json::from_str(json).map_err(|error| sqlx::Error::Decode(error.into()))?)
    }
}

pub(crate) struct Store {
    database: Database,
    outbox: Outbox,
}

impl Store {
    pub(crate) async fn open(database: Database, outbox: Outbox) -> anyhow::Result<Self> {
        database.migrate("isolator", sqlx::migrate!()).await?;
        Ok(Self { database, outbox })
    }

    /// Fails for an id that has ever been used.
    pub(crate) async fn insert(&self, session: &Session) -> Result<()> {
        sqlx::query("INSERT INTO sessions (id, record) VALUES (?, ?)")
            .bind(session.id.as_str())
            .bind(session.to_json())
            .execute(self.database.durable())
            .await?;
        Ok(())
    }

    /// Power loss may take this back, but it ends every sandbox too.
    pub(crate) async fn update(&self, session: &Session, event: Option<Event>) -> Result<()> {
        self.write(self.database.begin_quick().await?, session, event)
            .await
    }

    /// Survives power loss, or the next run would remove someone's workspace as the pool's.
    pub(crate) async fn claim(&self, session: &Session, event: Event) -> Result<()> {
        self.write(self.database.begin_durable().await?, session, Some(event))
            .await
    }

    async fn write(
        &self,
        mut transaction: Transaction,
        session: &Session,
        event: Option<Event>,
    ) -> Result<()> {
        sqlx::query("UPDATE sessions SET record = ?, running = ? WHERE id = ?")
            .bind(session.to_json())
            .bind(session.is_running())
            .bind(session.id.as_str())
            .execute(&mut *transaction)
            .await?;
        match event {
            Some(event) => Ok(self.outbox.commit(transaction, event).await?),
            None => Ok(transaction.commit().await?),
        }
    }

    /// Leaves only a tombstone.
    pub(crate) async fn bury(&self, id: &SessionId) -> Result<()> {
        sqlx::query("UPDATE sessions SET record = NULL, running = 0 WHERE id = ?")
            .bind(id.as_str())
            .execute(self.database.durable())
            .await?;
        Ok(())
    }

    pub(crate) async fn is_buried(&self, id: &SessionId) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM sessions WHERE id = ? AND record IS NULL");
        let query = query.bind(id.as_str());
        let row = query.fetch_optional(self.database.readers()).await?;
        Ok(row.is_some())
    }

    /// A pooled sandbox is no session, so no call but its claim can reach it.
    pub(crate) async fn get(&self, id: &SessionId) -> Result<Session> {
        let session = self.find(id).await?.filter(|found| !found.is_pooled());
        session.ok_or_else(|| Error::UnknownSession(id.clone()))
    }

    pub(crate) async fn find(&self, id: &SessionId) -> Result<Option<Session>> {
        let record: Option<String> =
            sqlx::query_scalar("SELECT record FROM sessions WHERE id = ? AND record IS NOT NULL")
                .bind(id.as_str())
                .fetch_optional(self.database.readers())
                .await?;
        record.as_deref().map(Session::from_json).transpose()
    }

    pub(crate) async fn all(&self) -> Result<Vec<Session>> {
        self.select("SELECT record FROM sessions WHERE record IS NOT NULL")
            .await
    }

    pub(crate) async fn running(&self) -> Result<Vec<Session>> {
        self.select("SELECT record FROM sessions WHERE record IS NOT NULL AND running = 1")
            .await
    }

    /// Notes that a sandbox was not built. The refusal stands even if it cannot be noted.
    pub(crate) async fn note_refusal(&self, event: Event, why: &Error) {
        if let Err(error) = self.outbox.record(event.detail("message", why)).await {
            tracing::error!(%error, "cannot record a refusal");
        }
    }

    async fn select(&self, query: &'static str) -> Result<Vec<Session>> {
        let query = sqlx::query_scalar::<_, String>(query);
        let records = query.fetch_all(self.database.readers()).await?;
        records.iter().map(|r| Session::from_json(r)).collect()
    }
}
