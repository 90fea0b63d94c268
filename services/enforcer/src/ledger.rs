//! The durable record of changes, revocations and uses.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bulkhead_grants::{Change, ChangeId, GrantId, Invalid, Namespace, Signers, Trust};
use bulkhead_mesh::database::Transaction;
use bulkhead_mesh::{Database, Mesh};
use bulkhead_proto::enforcer::v1::ApplyRequest;
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use crate::grants::Record;
use crate::{Event, Grants, HeldGrant, Outbox};

/// How long a request waits for a restarted enforcer to catch up.
const CATCH_UP_WAIT: Duration = Duration::from_secs(5);
/// How soon an expiry, or an edit to the approvers file, reaches work that is already running.
const TICK: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error(
        "this service has restarted and has yet to hear from the gateway; check that it is running"
    )]
    NotCaughtUp,
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("the ledger cannot be written; check the free disk space")]
    Storage(#[from] sqlx::Error),
}

impl From<LedgerError> for tonic::Status {
    fn from(error: LedgerError) -> Self {
        match &error {
            LedgerError::NotCaughtUp => Self::unavailable(error.to_string()),
            LedgerError::Invalid(_) => Self::invalid_argument(error.to_string()),
            LedgerError::Storage(cause) => {
                tracing::error!(%cause, "{error}");
                Self::unavailable(error.to_string())
            }
        }
    }
}

/// The grants that this service has verified for itself.
#[derive(Clone)]
pub struct Ledger(Arc<Shared>);

struct Shared {
    database: Database,
    trust_dir: PathBuf,
    state: Mutex<State>,
    grants: watch::Sender<Arc<Grants>>,
    caught_up: watch::Sender<bool>,
}

struct State {
    record: Record,
    trust: Result<Trust, Invalid>,
    next_expiry: Option<Timestamp>,
}

impl Ledger {
    pub async fn open(mesh: &Mesh, database: &Database) -> anyhow::Result<Self> {
        database
            .migrate("ledger", sqlx::migrate!("migrations/ledger"))
            .await?;
        let record = load(database).await.context("cannot read the ledger")?;
        let trust_dir = mesh.layout.trust();
        let state = State {
            record,
            trust: Ok(Trust::load(&trust_dir)?),
            next_expiry: None,
        };
        let ledger = Self(Arc::new(Shared {
            database: database.clone(),
            trust_dir,
            state: Mutex::new(state),
            grants: watch::Sender::default(),
            caught_up: watch::Sender::new(false),
        }));
        ledger.publish(&mut *ledger.0.state.lock().await);
        tokio::spawn(ledger.clone().tick(mesh.shutdown.clone()));
        Ok(ledger)
    }

    /// The grants to decide by. After a restart there are none until the gateway has resent every
    /// revocation.
    pub async fn grants(&self) -> Result<Arc<Grants>, LedgerError> {
        if !self.is_caught_up() {
            let mut caught_up = self.0.caught_up.subscribe();
            let wait = tokio::time::timeout(CATCH_UP_WAIT, caught_up.wait_for(|&done| done));
            wait.await
                .ok()
                .and_then(Result::ok)
                .ok_or(LedgerError::NotCaughtUp)?;
        }
        Ok(self.0.grants.borrow().clone())
    }

    pub fn is_caught_up(&self) -> bool {
        *self.0.caught_up.borrow()
    }

    /// Changes whenever a grant's state may have. For ending work, never for allowing it.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Grants>> {
        self.0.grants.subscribe()
    }

    /// Returns when work running under this grant must stop.
    pub async fn ended(&self, id: &GrantId) {
        let ended = |grants: &Arc<Grants>| {
            grants
                .get(id)
                .is_none_or(|held| held.state().ends_running_work())
        };
        let _ = self.subscribe().wait_for(ended).await;
    }

    /// The host's trust files as they are now. The grants follow them before this returns.
    pub async fn trust(&self) -> Result<Trust, Invalid> {
        let mut state = self.0.state.lock().await;
        self.refresh(&mut state);
        state.trust.clone()
    }

    /// Stores the revocations and the changes that verify. Returns why each other change was
    /// refused, by its id. A new change that cannot be judged, as the trust files are unreadable,
    /// fails the call so that it is sent again: it may be one that takes something away.
    pub async fn apply(
        &self,
        request: ApplyRequest,
    ) -> Result<BTreeMap<String, String>, LedgerError> {
        // On a task of its own, so that a caller who hangs up cannot part memory from the disk.
        let ledger = self.clone();
        let task = tokio::spawn(async move { ledger.apply_to_end(request).await });
        task.await.unwrap_or(Err(LedgerError::NotCaughtUp))
    }

    async fn apply_to_end(
        &self,
        request: ApplyRequest,
    ) -> Result<BTreeMap<String, String>, LedgerError> {
        for id in request
            .revocations
            .iter()
            .filter(|id| id.parse::<ChangeId>().is_err())
        {
            id.parse::<GrantId>()?;
        }
        let mut state = self.0.state.lock().await;
        self.refresh(&mut state);

        let (mut accepted, mut refused) = (Vec::new(), BTreeMap::new());
        let mut unjudged = None;
        for signed in &request.changes {
            let id = ChangeId::of(&signed.document);
            let held = state.record.changes.get(&id);
            let trust = match &state.trust {
                Ok(trust) => trust,
                Err(_) if held.is_some() => continue,
                Err(why) => {
                    unjudged = Some(why.clone());
                    break;
                }
            };
            // A further signature is kept, so that the grant outlasts its first signer's key.
            let is_news = state.record.signatures.get(&id) != Some(&signed.signatures);
            if !is_news && held.is_some_and(|(_, signers)| trust.has_quorum(signers)) {
                continue;
            }
            match trust.verify_change(&signed.document, &signed.signatures) {
                Ok(verified) => accepted.push((verified, signed)),
                Err(why) => drop(refused.insert(id.to_string(), why.to_string())),
            }
        }

        // A revocation holds in memory even if the disk then fails. The gateway sends it again.
        state
            .record
            .revocations
            .extend(request.revocations.iter().cloned());
        let stored = async {
            let mut transaction = self.0.database.begin_durable().await?;
            for id in &request.revocations {
                let insert =
                    sqlx::query("INSERT OR IGNORE INTO ledger_revocations (id) VALUES (?)");
                insert.bind(id).execute(&mut *transaction).await?;
            }
            for (verified, signed) in &accepted {
                sqlx::query("INSERT OR REPLACE INTO ledger_changes (id, document, signatures) VALUES (?, ?, ?)")
                    .bind(verified.change().id().as_str())
                    .bind(&signed.document)
                    .bind(serde_json::json!(signed.signatures).to_string())
                    .execute(&mut *transaction)
                    .await?;
            }
            transaction.commit().await
        };
        let stored = stored.await;
        if stored.is_ok() {
            for (verified, signed) in accepted {
                let (change, signers) = verified.into_parts();
                state
                    .record
                    .hold(change, signers, signed.signatures.clone());
            }
        }
        self.publish(&mut state);
        stored?;
        if let Some(why) = unjudged {
            return Err(why.into());
        }
        if request.complete {
            self.0.caught_up.send_replace(true);
        }
        Ok(refused)
    }

    /// Takes one use of a grant that counts them, for good, and stores `event` with it. Returns how
    /// many have now been taken, or `None` if the grant is no longer active.
    pub async fn spend(
        &self,
        id: &GrantId,
        outbox: &Outbox,
        event: Event,
    ) -> Result<Option<u64>, LedgerError> {
        if !self.is_caught_up() {
            return Err(LedgerError::NotCaughtUp);
        }
        let mut state = self.0.state.lock().await;
        if !self
            .0
            .grants
            .borrow()
            .get(id)
            .is_some_and(HeldGrant::is_active)
        {
            return Ok(None);
        }
        let used = state.record.uses.get(id).copied().unwrap_or(0) + 1;
        let transaction = self.set_uses(&mut state, id, used).await?;
        let event = event.detail("grant", id).detail("uses", used).encode();
        outbox.commit_encoded(transaction, &[&event]).await?;
        Ok(Some(used))
    }

    /// Notes how many uses another enforcer has taken. The count never falls.
    pub async fn note_uses(&self, id: &GrantId, used: u64) -> Result<(), LedgerError> {
        let mut state = self.0.state.lock().await;
        let used = used.max(state.record.uses.get(id).copied().unwrap_or(0));
        Ok(self.set_uses(&mut state, id, used).await?.commit().await?)
    }

    /// Memory first: if the write fails or is abandoned, the use is gone, not free.
    async fn set_uses(
        &self,
        state: &mut State,
        id: &GrantId,
        used: u64,
    ) -> sqlx::Result<Transaction> {
        state.record.uses.insert(id.clone(), used);
        self.publish(state);
        let mut transaction = self.0.database.begin_durable().await?;
        sqlx::query("INSERT OR REPLACE INTO ledger_uses (grant_id, uses) VALUES (?, ?)")
            .bind(id.to_string())
            .bind(i64::try_from(used).unwrap_or(i64::MAX))
            .execute(&mut *transaction)
            .await?;
        Ok(transaction)
    }

    async fn tick(self, shutdown: CancellationToken) {
        while shutdown
            .run_until_cancelled(tokio::time::sleep(TICK))
            .await
            .is_some()
        {
            self.refresh(&mut *self.0.state.lock().await);
        }
    }

    fn refresh(&self, state: &mut State) {
        let trust = Trust::load(&self.0.trust_dir);
        let changed = trust != state.trust;
        if let (true, Err(why)) = (changed, &trust) {
            tracing::error!("every grant is suspended: {why}");
        }
        state.trust = trust;
        if changed || state.next_expiry.is_some_and(|end| end <= Timestamp::now()) {
            self.publish(state);
        }
    }

    fn publish(&self, state: &mut State) {
        let grants = Grants::evaluate(&state.record, state.trust.as_ref().ok());
        state.next_expiry = grants.next_expiry(Timestamp::now());
        self.0.grants.send_replace(Arc::new(grants));
    }
}

async fn load(database: &Database) -> anyhow::Result<Record> {
    let readers = database.readers();
    let mut record = Record::default();

    let changes =
        sqlx::query_as::<_, (Vec<u8>, String)>("SELECT document, signatures FROM ledger_changes");
    for (document, signatures) in changes.fetch_all(readers).await? {
        let signatures: Vec<String> = serde_json::from_str(&signatures)?;
        let signers = Signers::of(Namespace::Change, &document, &signatures);
        record.hold(Change::parse(document)?, signers, signatures);
    }

    let revocations = sqlx::query_scalar::<_, String>("SELECT id FROM ledger_revocations");
    record
        .revocations
        .extend(revocations.fetch_all(readers).await?);

    let uses = sqlx::query_as::<_, (String, u64)>("SELECT grant_id, uses FROM ledger_uses");
    for (id, used) in uses.fetch_all(readers).await? {
        record.uses.insert(id.parse()?, used);
    }
    Ok(record)
}
