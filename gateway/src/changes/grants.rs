//! Grants and groups as the API shows them.

use bulkhead_enforcer::{GrantState, HeldGrant};
use bulkhead_grants::{GrantId, GroupName, SessionId};
use bulkhead_policy::describe;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::time::to_proto;

use super::Changes;
use crate::error::{Error, Result};
use crate::page::{Page, bad_token};
use crate::sessions;

const MAX_GROUPS_NAMED: usize = 20;

impl Changes {
    /// Oldest first.
    pub async fn list_grants(
        &self,
        group: Option<GroupName>,
        session: Option<SessionId>,
        include_inactive: bool,
        page: &Page<GrantId>,
    ) -> Result<(Vec<pb::Grant>, String)> {
        let mut own_group = None;
        if let Some(session) = &session {
            let found = sessions::group_of(self.store.readers(), session).await?;
            own_group = Some(found.ok_or_else(|| sessions::unknown(session))?);
        }
        // Reading the trust files brings the ledger up to date with them.
        let _ = self.trust().await;
        let grants = self.grants();

        let place = |held: &HeldGrant| (held.change().created_at(), held.id().clone());
        let after = page
            .after
            .as_ref()
            .map(|id| grants.get(id).map(place).ok_or_else(bad_token));
        let after = after.transpose()?;
        let matches = |held: &&HeldGrant| {
            group
                .iter()
                .chain(&own_group)
                .all(|group| held.group() == group)
                && session
                    .as_ref()
                    .zip(held.session())
                    .is_none_or(|(asked, own)| asked == own)
                && (include_inactive || held.is_active())
                && Some(place(held)) > after
        };
        let mut found: Vec<_> = grants.all().filter(matches).collect();
        found.sort_by_cached_key(|held| place(held));
        Ok(page.fill(
            found
                .into_iter()
                .map(|held| (held.id().clone(), view(held))),
        ))
    }

    pub fn require_group(&self, group: &GroupName) -> Result<()> {
        let grants = self.grants();
        if grants.has_group(group) {
            return Ok(());
        }
        let names: Vec<_> = grants.groups().map(GroupName::as_str).collect();
        let known = match names.len() {
            0 => "there are no groups yet".to_owned(),
            1..=MAX_GROUPS_NAMED => format!("the groups are: {}", names.join(", ")),
            _ => format!(
                "the groups include: {}",
                names[..MAX_GROUPS_NAMED].join(", ")
            ),
        };
        Err(Error::NotFound(format!(
            "there is no group {group} ({known}); create it with `bulkhead change submit --kind \
             persona --group {group}`, then approve that change"
        )))
    }
}

pub(super) fn view(held: &HeldGrant) -> pb::Grant {
    let state = match held.state() {
        GrantState::Active => pb::GrantState::Active,
        GrantState::Revoked => pb::GrantState::Revoked,
        GrantState::Expired => pb::GrantState::Expired,
        GrantState::UsedUp => pb::GrantState::UsedUp,
        GrantState::Superseded => pb::GrantState::Superseded,
        GrantState::Suspended => pb::GrantState::Suspended,
        GrantState::Restored => pb::GrantState::Restored,
    };
    pb::Grant {
        id: held.id().to_string(),
        change_id: held.id().change.to_string(),
        state: state.into(),
        group: held.group().to_string(),
        session_id: held.session().map(ToString::to_string).unwrap_or_default(),
        kind: held.rule().kind().to_string(),
        summary: describe::rule(held.rule()),
        rule_json: serde_json::json!(held.rule()).to_string(),
        expire_time: held.grant().expires_at.map(to_proto),
        uses_left: held.uses_left(),
    }
}
