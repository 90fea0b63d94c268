//! Approving, rejecting and revoking. Each is recorded under one lock, and then enforced.

use std::sync::Arc;

use bulkhead_grants::{
    Change, ChangeId, GrantId, Namespace, OperatorName, Posture, Signers, SigningKey, Trust,
};
use bulkhead_proto::enforcer::v1::ApplyRequest;
use bulkhead_proto::gateway::v1::{self as pb, ChangeState};
use sqlx::SqliteConnection;
use zeroize::Zeroizing;

use super::rows::{self, Filter, Stored};
use super::{Changes, grants};
use crate::error::{Error, Result};
use crate::store::Write;

/// A signature over one change, which counts as one approver's.
struct Approval {
    signature: String,
    /// The caller, or in the demo posture the gateway.
    signer: OperatorName,
}

impl Changes {
    pub async fn approve(
        self: Arc<Self>,
        by: OperatorName,
        id: ChangeId,
        signature: String,
    ) -> Result<pb::Change> {
        let _in_transit = self.begin_transit(&id);
        let deciding = self.deciding.lock().await;
        self.expire().await?;
        let trust = self.trust().await?;

        let mut write = self.store.durable().await?;
        let stored = rows::get(write.sql(), &id).await?;
        if stored.state != ChangeState::Approved {
            stored.require_pending()?;
        }
        let approval = self.check_approval(&trust, &by, &stored.change, signature)?;
        if stored.state == ChangeState::Pending && self.is_outdated(&stored.change) {
            rows::settle(&mut write, &stored.change, ChangeState::Superseded, None).await?;
            write.commit().await?;
            return Err(Error::Conflict(
                "a newer revision of that setting has been approved, so this change is \
                 superseded; if it is still wanted, submit it again"
                    .into(),
            ));
        }
        add_signature(&mut write, &trust, &stored, &by, &approval).await?;

        let signed = rows::get(write.sql(), &id).await?.signed();
        let has_quorum = trust
            .verify_change(&signed.document, &signed.signatures)
            .is_ok();
        if has_quorum && stored.state == ChangeState::Pending {
            self.record_approval(&mut write, &stored, &by).await?;
        }
        write.commit().await?;
        if has_quorum {
            let changes = vec![signed];
            self.enforce(
                deciding,
                ApplyRequest {
                    changes,
                    ..Default::default()
                },
            )
            .await?;
        }
        self.get(&id).await
    }

    /// Rejecting an original also rejects its narrower copies. Each is revoked too, so that
    /// signatures already given can never be used.
    pub async fn reject(self: Arc<Self>, by: OperatorName, id: ChangeId) -> Result<pb::Change> {
        let deciding = self.deciding.lock().await;
        let revocations = match self.record_rejection(&by, &id).await {
            Err(Error::Storage(cause)) => {
                let mut reader = self.store.readers().acquire().await?;
                let revocations = ids(&to_reject(&mut reader, &id).await?);
                drop(reader);
                return Err(self.revoke_unrecorded(deciding, revocations, cause).await);
            }
            recorded => recorded?,
        };
        self.publish(None);
        self.enforce(
            deciding,
            ApplyRequest {
                revocations,
                ..Default::default()
            },
        )
        .await?;
        self.get(&id).await
    }

    pub async fn revoke(self: Arc<Self>, by: OperatorName, id: GrantId) -> Result<pb::Grant> {
        let unknown = || {
            Error::NotFound(format!(
                "there is no grant {id}; list them with `bulkhead grant list`"
            ))
        };
        let deciding = self.deciding.lock().await;
        let revocations = vec![id.to_string()];
        let is_held = self.grants().get(&id).is_some();
        match self.record_revocation(&by, &id).await {
            Err(Error::Storage(cause)) if is_held => {
                return Err(self.revoke_unrecorded(deciding, revocations, cause).await);
            }
            recorded => recorded?.ok_or_else(unknown)?,
        }
        self.enforce(
            deciding,
            ApplyRequest {
                revocations,
                ..Default::default()
            },
        )
        .await?;
        self.grants().get(&id).map(grants::view).ok_or_else(unknown)
    }

    /// Returns the ids to revoke.
    async fn record_rejection(&self, by: &OperatorName, id: &ChangeId) -> Result<Vec<String>> {
        self.expire().await?;
        let mut write = self.store.durable().await?;
        let rejected = to_reject(write.sql(), id).await?;
        for each in &rejected {
            if each.state == ChangeState::Pending {
                rows::settle(&mut write, &each.change, ChangeState::Rejected, Some(by)).await?;
                rows::revoke(&mut write, each.id().as_str()).await?;
            }
        }
        write.commit().await?;
        Ok(ids(&rejected))
    }

    /// `None` if there is no such grant.
    async fn record_revocation(&self, by: &OperatorName, id: &GrantId) -> Result<Option<()>> {
        let mut write = self.store.durable().await?;
        let stored = rows::find(write.sql(), &id.change).await?;
        let Some(stored) = stored.filter(|stored| {
            stored.state == ChangeState::Approved
                && id.index < stored.change.proposal().grants.len()
        }) else {
            return Ok(None);
        };
        if rows::revoke(&mut write, &id.to_string()).await? {
            let record = rows::record("grant.revoked", &stored.change).by(by);
            write.audit(record.detail("grant", id)).await?;
        }
        write.commit().await.map(Some)
    }

    fn check_approval(
        &self,
        trust: &Trust,
        by: &OperatorName,
        change: &Change,
        signature: String,
    ) -> Result<Approval> {
        let on_behalf = signature.trim().is_empty();
        let signature = if on_behalf {
            self.sign_for_demo(trust, change)?
        } else {
            signature
        };
        match signer(trust, change, &signature) {
            Some(signer) if on_behalf || signer == *by => Ok(Approval { signature, signer }),
            Some(signer) => Err(Error::Denied(format!(
                "that signature is {signer}'s, but this token is {by}'s; approve with your own key and token"
            ))),
            None => Err(Error::Denied(
                "that is not an approver's signature over this change; sign its exact bytes with \
                 `ssh-keygen -Y sign -n bulkhead-change`, using a key in the approvers file"
                    .into(),
            )),
        }
    }

    fn sign_for_demo(&self, trust: &Trust, change: &Change) -> Result<String> {
        if trust.deployment.posture != Posture::Demo {
            return Err(Error::Conflict(
                "in the hardened posture an approval needs your own signature: run `bulkhead \
                 change approve`, or save the document and send what `ssh-keygen -Y sign -n \
                 bulkhead-change -f KEY < DOCUMENT` prints"
                    .into(),
            ));
        }
        let pem = std::fs::read_to_string(self.layout.demo_signing_key()).map_err(|error| {
            Error::Conflict(format!(
                "cannot read the demo signing key: {error}; run `bulkhead up --demo`"
            ))
        })?;
        let key = SigningKey::from_openssh(&Zeroizing::new(pem))?;
        Ok(key.sign(Namespace::Change, change.bytes())?)
    }

    /// Whether the enforcers hold a newer revision of one of its settings, and so would ignore it.
    fn is_outdated(&self, change: &Change) -> bool {
        self.grants()
            .all()
            .any(|held| outdates(held.change(), change))
    }

    /// Marks a change approved, and the pending ones that it makes pointless superseded.
    pub(super) async fn record_approval(
        &self,
        write: &mut Write,
        stored: &Stored,
        by: &OperatorName,
    ) -> Result<()> {
        let change = &stored.change;
        rows::settle(write, change, ChangeState::Approved, Some(by)).await?;
        sqlx::query("UPDATE changes SET summary = ? WHERE id = ?")
            .bind(serde_json::json!(self.summary(change)).to_string())
            .bind(change.id().as_str())
            .execute(write.sql())
            .await?;

        let pending = Filter {
            group: Some(change.proposal().group.clone()),
            ..Filter::in_state(ChangeState::Pending)
        };
        for other in pending
            .query()
            .build_query_as::<Stored>()
            .fetch_all(write.sql())
            .await?
        {
            if other.original == stored.original || outdates(change, &other.change) {
                rows::settle(write, &other.change, ChangeState::Superseded, None).await?;
            }
        }
        Ok(())
    }
}

/// A change and its narrower copies, but for those that were settled some other way.
async fn to_reject(sql: &mut SqliteConnection, id: &ChangeId) -> Result<Vec<Stored>> {
    let stored = rows::get(&mut *sql, id).await?;
    if stored.state != ChangeState::Rejected {
        stored.require_pending()?;
    }
    let mut query = Filter::default().query();
    query
        .push(" AND ")
        .push_bind(id.as_str())
        .push(" IN (id, original)");
    let mut found: Vec<Stored> = query.build_query_as().fetch_all(sql).await?;
    found.retain(|each| matches!(each.state, ChangeState::Pending | ChangeState::Rejected));
    Ok(found)
}

fn ids(changes: &[Stored]) -> Vec<String> {
    changes.iter().map(|each| each.id().to_string()).collect()
}

/// Stores an approval, in place of any from the same operator and any that no longer count.
async fn add_signature(
    write: &mut Write,
    trust: &Trust,
    stored: &Stored,
    by: &OperatorName,
    approval: &Approval,
) -> Result<()> {
    let pending = stored.state == ChangeState::Pending;
    for (operator, signature) in &stored.signatures {
        match signer(trust, &stored.change, signature) {
            Some(signer) if signer != approval.signer => {}
            Some(_) if operator == by.as_str() || !pending => return Ok(()),
            Some(signer) => {
                return Err(Error::Conflict(format!(
                    "{signer} has already signed this change, for {operator}, and counts once; \
                     sign with your own key"
                )));
            }
            None if pending => {
                sqlx::query("DELETE FROM change_signatures WHERE change_id = ? AND operator = ?")
                    .bind(stored.id().as_str())
                    .bind(operator)
                    .execute(write.sql())
                    .await?;
            }
            None => {}
        }
    }
    rows::sign(write, &stored.change, by, &approval.signature).await?;
    let record = rows::record("change.signed", &stored.change).by(by);
    write.audit(record.detail("signer", &approval.signer)).await
}

/// The approver whose valid signature over the change this is.
pub(super) fn signer(trust: &Trust, change: &Change, signature: &str) -> Option<OperatorName> {
    let signers = Signers::of(Namespace::Change, change.bytes(), &[signature]);
    trust.approvers.people(&signers).pop_first()
}

/// Whether `newer` holds a later revision of one of `older`'s settings.
fn outdates(newer: &Change, older: &Change) -> bool {
    let (new, old) = (newer.proposal(), older.proposal());
    let kinds = new.grants.iter().map(|grant| grant.rule.kind());
    (&new.group, &new.session) == (&old.group, &old.session)
        && (newer.created_at(), newer.id()) > (older.created_at(), older.id())
        && kinds
            .filter(|kind| kind.is_setting())
            .any(|kind| old.grants.iter().any(|grant| grant.rule.kind() == kind))
}
