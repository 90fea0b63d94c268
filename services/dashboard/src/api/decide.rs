//! The routes that change something. Only `bulkhead dashboard` has them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::extract::{Path, Query, State};
use bulkhead_client::required;
use bulkhead_grants::{Change, ChangeId, Narrowing};
use bulkhead_proto::gateway::v1 as pb;
use serde::Deserialize;
use serde_json::json;

use crate::reply::{Error, Reply, Result, words};
use crate::{Gateway, Signer, review};

const MAX_REVIEWS: usize = 32;

pub struct Desk {
    gateway: Gateway,
    signer: Arc<dyn Signer>,
    /// What the approver has been shown. Nothing else is ever signed.
    reviews: Mutex<VecDeque<Review>>,
}

struct Review {
    change: Change,
    /// It is a narrower copy, which the gateway has not seen yet.
    is_copy: bool,
}

impl Desk {
    pub fn new(gateway: Gateway, signer: Arc<dyn Signer>) -> Self {
        Self {
            gateway,
            signer,
            reviews: Mutex::default(),
        }
    }

    fn reviews(&self) -> MutexGuard<'_, VecDeque<Review>> {
        self.reviews.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, review: Review) {
        let mut reviews = self.reviews();
        reviews.push_front(review);
        reviews.truncate(MAX_REVIEWS);
    }

    fn take(&self, id: &ChangeId) -> Option<Review> {
        let mut reviews = self.reviews();
        let place = reviews.iter().position(|it| it.change.id() == id)?;
        reviews.remove(place)
    }
}

/// A misspelt choice is refused, since to ignore it would grant more than was meant.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Choices {
    uses: Option<u64>,
    seconds: Option<u64>,
    /// Only for the session that asked.
    session: bool,
}

/// Describes a pending change, or a narrower copy of it, and keeps its bytes for [`approve`].
pub async fn review(
    State(desk): State<Arc<Desk>>,
    Path(id): Path<String>,
    Query(choices): Query<Choices>,
) -> Result {
    let asked = desk.gateway.change(&id.parse()?).await?;
    if asked.progress.state != pb::ChangeState::Pending {
        let state = words(asked.progress.state);
        let message = format!("this change is {state}, and no longer pending");
        return Err(Error::Conflict(message));
    }
    let asker = asked.change.proposal().requester.session();
    if choices.session && asker.is_none() {
        return Err(Error::Conflict("no session asked for this change".into()));
    }
    let narrowing = Narrowing {
        uses: choices.uses,
        duration: choices.seconds.map(Duration::from_secs),
        session: asker.filter(|_| choices.session).cloned(),
    };
    let is_copy = narrowing != Narrowing::default();
    let change = if is_copy {
        asked.change.narrowed(&narrowing)?
    } else {
        asked.change
    };
    let diff = review::diff(&desk.gateway, &change, pb::ChangeState::Pending).await?;
    desk.keep(Review { change, is_copy });
    Ok(Reply(diff))
}

/// Signs the very bytes that were reviewed. A copy is submitted only once it has been signed, so
/// a key that fails leaves nothing behind.
pub async fn approve(State(desk): State<Arc<Desk>>, Path(id): Path<String>) -> Result {
    let id: ChangeId = id.parse()?;
    let Some(Review { change, is_copy }) = desk.take(&id) else {
        let message = "this change has not been reviewed here; open it again";
        return Err(Error::Conflict(message.into()));
    };
    let (signer, document) = (desk.signer.clone(), change.bytes().to_vec());
    let signed = tokio::task::spawn_blocking(move || signer.sign(&change)).await;
    let signed = signed.unwrap_or_else(|panic| Err(panic.into()));
    let signature = signed.map_err(Error::Unsigned)?;

    let mut changes = desk.gateway.changes();
    if is_copy {
        let request = pb::SubmitChangeRequest {
            source: Some(pb::submit_change_request::Source::Document(document)),
            ..Default::default()
        };
        let held = changes.submit_change(request).await?.into_inner().change;
        if required(held)?.id != id.as_str() {
            let message = "a copy this narrow is already pending; approve that one";
            return Err(Error::Conflict(message.into()));
        }
    }
    let request = pb::ApproveChangeRequest {
        id: id.to_string(),
        signature,
    };
    let reply = changes.approve_change(request).await?.into_inner();
    let checked = desk.gateway.check(&id, required(reply.change)?)?;
    Ok(Reply(review::progress(&checked.progress)))
}

pub async fn reject(State(desk): State<Arc<Desk>>, Path(id): Path<String>) -> Result {
    let request = pb::RejectChangeRequest { id };
    desk.gateway.changes().reject_change(request).await?;
    Ok(Reply(json!({})))
}

pub async fn revoke(State(desk): State<Arc<Desk>>, Path(id): Path<String>) -> Result {
    let request = pb::RevokeGrantRequest { id };
    desk.gateway.changes().revoke_grant(request).await?;
    Ok(Reply(json!({})))
}

pub async fn stop(State(desk): State<Arc<Desk>>, Path(id): Path<String>) -> Result {
    let request = pb::StopSessionRequest { id };
    desk.gateway.sessions().stop_session(request).await?;
    Ok(Reply(json!({})))
}
