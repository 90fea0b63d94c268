//! Turning an enforcer's events into audit records, and acting on a few of them.

use bulkhead_grants::{
    Change, DeploymentId, GroupName, Proposal, Requester, Rule, SessionId, text,
};
use bulkhead_mesh::Service;
use bulkhead_proto::enforcer::v1::Event;

use super::{Links, cursor};
use crate::audit::Record;
use crate::changes::Raised;
use crate::error::{Result, cut};
use crate::sessions;
use crate::store::{Write, signed};

const MAX_BATCH_EVENTS: usize = 1024;
const MAX_NAME_BYTES: usize = 64;
const MAX_DETAILS: usize = 32;
const MAX_DETAIL_BYTES: usize = 2048;
const MAX_PROPOSAL_BYTES: usize = 16 * 1024;
/// What only the gateway can have seen.
const OWN_KINDS: [&str; 5] = ["change.", "session.", "command.", "audit.", "grant.revoked"];
/// Frequent events, which need only survive a killed process.
const ROUTINE_KINDS: [&str; 3] = ["request.", "model.", "sandbox."];

impl Links {
    /// Stores each event once: the cursor moves in the same transaction, and whatever is at or
    /// behind it is skipped.
    pub(super) async fn store_events(
        &self,
        service: Service,
        mut events: Vec<Event>,
    ) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        events.truncate(MAX_BATCH_EVENTS);
        for event in &events {
            self.react(service, event).await?;
        }
        let deployment = self
            .changes
            .trust()
            .await
            .ok()
            .map(|trust| trust.deployment.id);
        let mut write = if events
            .iter()
            .all(|event| is_among(&ROUTINE_KINDS, &event.kind))
        {
            self.store.quick().await?
        } else {
            self.store.durable().await?
        };

        let mut stored = cursor(write.sql(), service).await?;
        let (mut records, mut raised) = (Vec::new(), Vec::new());
        for mut event in events {
            if event.sequence <= stored {
                continue;
            }
            stored = event.sequence;
            let proposal = event.details.remove("proposal");
            let cause = event.details.remove("traceparent").unwrap_or_default();
            let mut record = bounded(service, event);
            let change = proposal.zip(deployment.as_ref());
            if let Some(change) = change.and_then(|(rule, id)| propose(service, &record, &rule, id))
            {
                // Raising adds a record of its own, which must come after these.
                write.audit_all(std::mem::take(&mut records)).await?;
                raised.extend(self.raise(&mut write, &mut record, change, &cause).await?);
            }
            records.push(record);
        }
        write.audit_all(records).await?;
        sqlx::query("INSERT OR REPLACE INTO outbox_cursors VALUES (?, ?)")
            .bind(service.name())
            .bind(signed(stored))
            .execute(write.sql())
            .await?;
        write.commit().await?;
        if !raised.is_empty() {
            let new: Vec<_> = raised.into_iter().filter_map(Raised::into_new).collect();
            self.changes.publish(&new);
        }
        Ok(())
    }

    /// These do no harm when repeated, so they come before the commit and a crash loses none.
    async fn react(&self, service: Service, event: &Event) -> Result<()> {
        let live = event
            .session_id
            .parse()
            .ok()
            .and_then(|id| self.sessions.live(&id));
        match (service, live) {
            (Service::EgressProxy, Some(live)) => live.touch(),
            (Service::Isolator, Some(live)) if event.kind == "sandbox.ended" => live.doubt(),
            _ => {}
        }
        if (service, event.kind.as_str()) == (Service::EgressProxy, "grant.used") {
            let grant = event.details.get("grant").and_then(|id| id.parse().ok());
            let uses = event.details.get("uses").and_then(|uses| uses.parse().ok());
            if let Some((grant, uses)) = grant.zip(uses) {
                self.changes.note_uses(&grant, uses).await?;
            }
        }
        Ok(())
    }

    /// Holds the change that would allow a refused request, and notes in its record what came of it.
    async fn raise(
        &self,
        write: &mut Write,
        record: &mut Record,
        change: Change,
        cause: &str,
    ) -> Result<Option<Raised>> {
        let Proposal {
            group, requester, ..
        } = change.proposal();
        let Some(session) = requester.session().cloned() else {
            return Ok(None);
        };
        // A short session may be gone by now, and its refusals are still worth raising.
        let own_group = sessions::group_of(write.sql(), &session).await?;
        if own_group.is_some_and(|own| own != *group) || !self.changes.grants().has_group(group) {
            tracing::warn!(%session, %group, "left out a proposal for another group");
            return Ok(None);
        }
        let raised = self.changes.raise(write, &session, change, cause).await?;
        let (key, value) = match &raised {
            Raised::New(change) => ("change", change.id().to_string()),
            Raised::Repeated(id) => ("change", id.to_string()),
            Raised::InForce(id) => ("not_raised", format!("change {id} has since granted it")),
            Raised::Rejected(id) => ("not_raised", format!("change {id} was rejected")),
            Raised::TooMany => ("not_raised", Raised::TOO_MANY.to_owned()),
        };
        record.details.insert(key.to_owned(), value);
        Ok(Some(raised))
    }
}

/// The change that the proxy proposes for a request that it refused.
fn propose(
    service: Service,
    record: &Record,
    rule: &str,
    deployment: &DeploymentId,
) -> Option<Change> {
    let parse = || {
        if (service, record.kind.as_str()) != (Service::EgressProxy, "request.blocked") {
            return None;
        }
        let rule: Rule = serde_json::from_str(cut(rule, MAX_PROPOSAL_BYTES)).ok()?;
        let rule = Some(rule).filter(|rule| rule.kind().is_way_out())?;
        let requester = Requester::Refusal(record.session_id.parse().ok()?);
        let detail = |key| record.details.get(key).map_or("", String::as_str);
        let request = format!(
            "{} {}{}",
            detail("method"),
            detail("origin"),
            detail("path")
        );
        let reason = format!("The proxy refused {}", text::excerpt(request.trim(), 160));
        let proposal = Proposal::new(requester, record.group.parse().ok()?, vec![rule.into()]);
        Change::new(deployment.clone(), Proposal { reason, ..proposal }).ok()
    };
    let change = parse();
    if change.is_none() {
        tracing::warn!(%service, "left out a proposal that cannot be held");
    }
    change
}

/// The record of an event, with every field checked or cut, under the name of its true sender.
fn bounded(service: Service, event: Event) -> Record {
    let mut record = Record::new(&event.kind);
    record.service = service.to_string();
    record.time = event
        .time
        .and_then(bulkhead_proto::time::from_proto)
        .unwrap_or(record.time);
    let is_trace = event.trace_id.len() == 32 && hex::decode(&event.trace_id).is_ok();
    record.trace_id = if is_trace {
        event.trace_id
    } else {
        String::new()
    };
    if let Ok(group) = event.group.parse::<GroupName>() {
        record = record.group(group);
    }
    if let Ok(session) = event.session_id.parse::<SessionId>() {
        record = record.session(session);
    }
    for (key, value) in event.details.iter().take(MAX_DETAILS) {
        record = record.detail(cut(key, MAX_NAME_BYTES), cut(value, MAX_DETAIL_BYTES));
    }
    if !is_kind(&event.kind) || is_among(&OWN_KINDS, &event.kind) {
        let claimed = text::excerpt(&event.kind, MAX_NAME_BYTES);
        tracing::warn!(%service, claimed, "an event has a kind that its sender cannot use");
        record.kind = "event.malformed".to_owned();
        record = record.detail("claimed_kind", claimed);
    }
    record
}

fn is_kind(kind: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    let parts = kind.split_once('.');
    kind.len() <= MAX_NAME_BYTES
        && parts.is_some_and(|(subject, event)| is_word(subject) && is_word(event))
}

fn is_among(prefixes: &[&str], kind: &str) -> bool {
    prefixes.iter().any(|prefix| kind.starts_with(prefix))
}
