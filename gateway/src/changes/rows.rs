//! The `changes` table.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_grants::{Change, ChangeId, GroupName, OperatorName, Requester, SessionId};
use bulkhead_proto::enforcer::v1::SignedChange;
use bulkhead_proto::gateway::v1::ChangeState;
use jiff::SignedDuration;
use sha2::{Digest, Sha256};
use sqlx::sqlite::SqliteRow;
use sqlx::{FromRow, QueryBuilder, Row, Sqlite, SqliteExecutor};

use crate::audit::Record;
use crate::error::{Error, Result};
use crate::store::{Write, now};

/// How long a change can wait for a decision.
const PENDING_LIFETIME: SignedDuration = SignedDuration::from_hours(24);

/// A change and how far it has come.
pub struct Stored {
    pub position: i64,
    pub revision: i64,
    pub change: Change,
    pub state: ChangeState,
    /// Its own id, unless it is a narrower copy.
    pub original: String,
    /// By the operator who gave each.
    pub signatures: BTreeMap<String, String>,
    pub summary: Vec<String>,
    pub request_count: u64,
    pub expires: i64,
    pub decided_by: String,
    pub decided: Option<i64>,
}

impl FromRow<'_, SqliteRow> for Stored {
    fn from_row(row: &SqliteRow) -> sqlx::Result<Self> {
        fn decoded<T>(result: Result<T, impl Into<sqlx::error::BoxDynError>>) -> sqlx::Result<T> {
            result.map_err(|error| sqlx::Error::Decode(error.into()))
        }
        Ok(Self {
            position: row.try_get("position")?,
            revision: row.try_get("revision")?,
            change: decoded(Change::parse(row.try_get("document")?))?,
            state: decoded(row.try_get::<i32, _>("state")?.try_into())?,
            original: row.try_get("original")?,
            signatures: decoded(serde_json::from_str(row.try_get("signatures")?))?,
            summary: decoded(serde_json::from_str(row.try_get("summary")?))?,
            request_count: row.try_get("request_count")?,
            expires: row.try_get("expires")?,
            decided_by: row.try_get("decided_by")?,
            decided: row.try_get("decided")?,
        })
    }
}

impl Stored {
    pub fn id(&self) -> &ChangeId {
        self.change.id()
    }

    pub fn signed(&self) -> SignedChange {
        SignedChange {
            document: self.change.bytes().to_vec(),
            signatures: self.signatures.values().cloned().collect(),
        }
    }

    pub fn require_pending(&self) -> Result<()> {
        if self.state == ChangeState::Pending {
            return Ok(());
        }
        let remedy = match self.state {
            ChangeState::Approved => "end its grants with `bulkhead grant revoke`",
            _ => "if it is still wanted, submit it again with `bulkhead change submit`",
        };
        let state = word(self.state);
        Err(Error::Conflict(format!(
            "this change is already {state}; {remedy}"
        )))
    }
}

/// Which changes to read. What is left out matches everything.
#[derive(Clone, Default)]
pub struct Filter {
    pub state: Option<ChangeState>,
    pub group: Option<GroupName>,
    /// A session that asked for it.
    pub session: Option<SessionId>,
    pub id_prefix: Option<String>,
}

impl Filter {
    pub fn in_state(state: ChangeState) -> Self {
        Self {
            state: Some(state),
            ..Self::default()
        }
    }

    /// Selects [`Stored`] rows. More conditions can follow, each after an `AND`.
    pub(super) fn query(&self) -> QueryBuilder<Sqlite> {
        let mut query = QueryBuilder::new(
            "SELECT *, (SELECT json_group_object(operator, signature) FROM change_signatures
                 WHERE change_id = changes.id) AS signatures FROM changes WHERE true",
        );
        if let Some(state) = self.state {
            query.push(" AND state = ").push_bind(state as i32);
        }
        if let Some(group) = &self.group {
            query.push(" AND group_name = ").push_bind(group.as_str());
        }
        if let Some(session) = &self.session {
            query.push(" AND original IN (SELECT change_id FROM change_askers WHERE session_id = ");
            query.push_bind(session.as_str()).push(")");
        }
        if let Some(prefix) = &self.id_prefix {
            query.push(" AND id >= ").push_bind(prefix);
            query.push(" AND id < ").push_bind(format!("{prefix}~"));
        }
        query
    }
}

pub async fn find(sql: impl SqliteExecutor<'_>, id: &ChangeId) -> Result<Option<Stored>> {
    let mut query = Filter::default().query();
    query.push(" AND id = ").push_bind(id.as_str());
    Ok(query.build_query_as().fetch_optional(sql).await?)
}

pub async fn get(sql: impl SqliteExecutor<'_>, id: &ChangeId) -> Result<Stored> {
    let unknown = || format!("there is no change {id}; list them with `bulkhead change history`");
    find(sql, id)
        .await?
        .ok_or_else(|| Error::NotFound(unknown()))
}

/// Holds a new change as pending. `by` is the operator who submitted it, if one did.
pub async fn insert(
    write: &mut Write,
    change: &Change,
    original: &str,
    summary: &[String],
    by: Option<&OperatorName>,
) -> Result<()> {
    let proposal = change.proposal();
    let raised_by = proposal
        .requester
        .session()
        .filter(|_| proposal.narrows.is_none());
    sqlx::query(
        "INSERT INTO changes (id, document, state, group_name, fingerprint, original, raised_by,
             summary, created, expires, traceparent, revision)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, (SELECT coalesce(max(revision), 0) + 1 FROM changes))",
    )
    .bind(change.id().as_str())
    .bind(change.bytes())
    .bind(ChangeState::Pending as i32)
    .bind(proposal.group.as_str())
    .bind(fingerprint(change))
    .bind(original)
    .bind(raised_by.map(SessionId::as_str))
    .bind(serde_json::json!(summary).to_string())
    .bind(change.created_at().as_microsecond())
    .bind(expiry(change))
    .bind(super::trace::begin(change.id()))
    .execute(write.sql())
    .await?;

    let requester = match proposal.requester {
        Requester::Operator(_) => "operator",
        Requester::Agent(_) => "agent",
        Requester::Refusal(_) => "refusal",
    };
    let record = record("change.submitted", change).by(by);
    let record = record.detail("requester", requester);
    write
        .audit(record.detail("kinds", kinds(change).join(",")))
        .await
}

/// Ends a change's wait.
pub async fn settle(
    write: &mut Write,
    change: &Change,
    state: ChangeState,
    by: Option<&OperatorName>,
) -> Result<()> {
    sqlx::query("UPDATE changes SET state = ?, decided_by = ?, decided = ? WHERE id = ?")
        .bind(state as i32)
        .bind(by.map_or("", OperatorName::as_str))
        .bind(now())
        .bind(change.id().as_str())
        .execute(write.sql())
        .await?;
    touch(write, change.id()).await?;
    let kind = format!("change.{}", word(state));
    write.audit(record(&kind, change).by(by)).await
}

pub async fn sign(
    write: &mut Write,
    change: &Change,
    by: &OperatorName,
    signature: &str,
) -> Result<()> {
    sqlx::query("INSERT OR REPLACE INTO change_signatures VALUES (?, ?, ?)")
        .bind(change.id().as_str())
        .bind(by.as_str())
        .bind(signature)
        .execute(write.sql())
        .await?;
    touch(write, change.id()).await
}

/// Has watchers see the change again.
pub async fn touch(write: &mut Write, id: &ChangeId) -> Result<()> {
    sqlx::query(
        "UPDATE changes SET revision = (SELECT max(revision) + 1 FROM changes) WHERE id = ?",
    )
    .bind(id.as_str())
    .execute(write.sql())
    .await?;
    Ok(())
}

/// Whether it had not been revoked before.
pub async fn revoke(write: &mut Write, id: &str) -> Result<bool> {
    let insert = sqlx::query("INSERT OR IGNORE INTO revocations (id) VALUES (?)");
    Ok(insert.bind(id).execute(write.sql()).await?.rows_affected() > 0)
}

pub fn record(kind: &str, change: &Change) -> Record {
    let proposal = change.proposal();
    let session = proposal.session.as_ref().or(proposal.requester.session());
    let record = Record::new(kind).group(&proposal.group);
    let record = record.session(session.map_or("", SessionId::as_str));
    record.detail("change", change.id())
}

pub fn kinds(change: &Change) -> Vec<String> {
    let kinds: BTreeSet<_> = change
        .grants()
        .map(|(_, grant)| grant.rule.kind())
        .collect();
    kinds.iter().map(ToString::to_string).collect()
}

/// Equal for changes that ask for the same, whoever asks, why, and until when.
pub fn fingerprint(change: &Change) -> String {
    let proposal = change.proposal();
    let grants = proposal.grants.iter();
    let grants: Vec<_> = grants.map(|grant| (&grant.rule, grant.uses)).collect();
    let scope = (&proposal.group, &proposal.session);
    let essence = serde_json::json!([scope, grants, proposal.removes, proposal.narrows]);
    hex::encode(Sha256::digest(essence.to_string()))
}

/// A change stops being approvable when it is stale, or when approving it would do nothing.
pub fn expiry(change: &Change) -> i64 {
    let proposal = change.proposal();
    let stale = change.created_at().as_microsecond() + PENDING_LIFETIME.as_micros() as i64;
    let ends = proposal.grants.iter().map(|grant| grant.expires_at);
    let last_end = ends
        .map(|end| end.map_or(stale, |end| end.as_microsecond()))
        .max();
    match last_end {
        Some(end) if proposal.removes.is_empty() => end.min(stale),
        _ => stale,
    }
}

fn word(state: ChangeState) -> String {
    let name = state.as_str_name();
    name.trim_start_matches("CHANGE_STATE_").to_lowercase()
}
