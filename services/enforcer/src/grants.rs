//! What the ledger's record means at one moment.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bulkhead_grants::{
    Change, ChangeId, Grant, GrantId, GroupName, Kind, Limits, Rule, SessionId, Signers, Trust,
};
use jiff::Timestamp;

/// Everything that a ledger has been told and has accepted.
#[derive(Default)]
pub(crate) struct Record {
    pub(crate) changes: HashMap<ChangeId, (Arc<Change>, Signers)>,
    /// The signatures that each change's signers were read from.
    pub(crate) signatures: HashMap<ChangeId, Vec<String>>,
    /// Ids of grants and of whole changes.
    pub(crate) revocations: HashSet<String>,
    pub(crate) uses: HashMap<GrantId, u64>,
}

impl Record {
    pub(crate) fn hold(&mut self, change: Change, signers: Signers, signatures: Vec<String>) {
        let id = change.id().clone();
        self.signatures.insert(id.clone(), signatures);
        self.changes.insert(id, (Arc::new(change), signers));
    }
}

/// Whether a grant counts. Where several reasons apply, it has the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrantState {
    Revoked,
    Expired,
    /// Too few of its signers are approvers now.
    Suspended,
    /// A newer revision of the same setting has been approved.
    Superseded,
    /// It is older than the last restore.
    Restored,
    UsedUp,
    Active,
}

impl GrantState {
    /// Whether what was already running under the grant must stop. A last use runs to its end,
    /// and a sandbox outlives a change to its group's settings.
    pub fn ends_running_work(self) -> bool {
        !matches!(self, Self::Active | Self::UsedUp | Self::Superseded)
    }
}

/// A grant from a verified change. Only a ledger can make one.
#[derive(Clone, Debug)]
pub struct HeldGrant {
    id: GrantId,
    change: Arc<Change>,
    state: GrantState,
    used: u64,
}

impl HeldGrant {
    pub fn id(&self) -> &GrantId {
        &self.id
    }

    pub fn change(&self) -> &Change {
        &self.change
    }

    pub fn group(&self) -> &GroupName {
        &self.change.proposal().group
    }

    pub fn session(&self) -> Option<&SessionId> {
        self.change.proposal().session.as_ref()
    }

    pub fn grant(&self) -> &Grant {
        &self.change.proposal().grants[self.id.index]
    }

    pub fn rule(&self) -> &Rule {
        &self.grant().rule
    }

    /// Reads the clock, so an expiry counts from its very moment.
    pub fn state(&self) -> GrantState {
        let expired = self
            .grant()
            .expires_at
            .is_some_and(|end| end <= Timestamp::now());
        if expired && self.state != GrantState::Revoked {
            GrantState::Expired
        } else {
            self.state
        }
    }

    pub fn is_active(&self) -> bool {
        self.state() == GrantState::Active
    }

    pub fn uses_left(&self) -> Option<u64> {
        self.grant().uses.map(|uses| uses.saturating_sub(self.used))
    }
}

/// Every grant that a ledger holds, by group and oldest first.
#[derive(Debug, Default)]
pub struct Grants {
    groups: BTreeMap<GroupName, Vec<HeldGrant>>,
    places: HashMap<GrantId, (GroupName, usize)>,
}

impl Grants {
    /// With no `trust`, as when the approvers file cannot be read, nothing is active.
    pub(crate) fn evaluate(record: &Record, trust: Option<&Trust>) -> Self {
        let mut changes: Vec<_> = record.changes.values().collect();
        changes.sort_by_key(|(change, _)| (change.created_at(), change.id()));

        // Every change that ever verified has its say here, whatever has become of it since.
        // That is why removing a grant can never bring another back.
        let mut removed = HashSet::new();
        let mut newest = HashMap::new();
        for (change, _) in &changes {
            let proposal = change.proposal();
            removed.extend(proposal.removes.iter().map(|id| (&proposal.group, id)));
            for grant in proposal
                .grants
                .iter()
                .filter(|grant| grant.rule.kind().is_setting())
            {
                newest.insert(
                    (&proposal.group, &proposal.session, grant.rule.kind()),
                    change.id(),
                );
            }
        }

        let mut grants = Self::default();
        for (change, signers) in changes {
            let proposal = change.proposal();
            let trust = trust.filter(|trust| {
                trust.deployment.id == *change.deployment() && trust.has_quorum(signers)
            });
            let held = grants.groups.entry(proposal.group.clone()).or_default();
            for (id, grant) in change.grants() {
                let used = record.uses.get(&id).copied().unwrap_or(0);
                let revoked = record.revocations.contains(change.id().as_str())
                    || record.revocations.contains(&id.to_string())
                    || removed.contains(&(&proposal.group, &id));
                let revision = newest.get(&(&proposal.group, &proposal.session, grant.rule.kind()));
                let state = match trust {
                    _ if revoked => GrantState::Revoked,
                    None => GrantState::Suspended,
                    _ if revision.is_some_and(|newest| *newest != change.id()) => {
                        GrantState::Superseded
                    }
                    Some(trust) if Some(change.created_at()) < trust.deployment.restored_at => {
                        GrantState::Restored
                    }
                    _ if grant.uses.is_some_and(|uses| used >= uses) => GrantState::UsedUp,
                    _ => GrantState::Active,
                };
                grants
                    .places
                    .insert(id.clone(), (proposal.group.clone(), held.len()));
                held.push(HeldGrant {
                    id,
                    change: change.clone(),
                    state,
                    used,
                });
            }
        }
        grants
    }

    /// The groups that an approved change has named.
    pub fn groups(&self) -> impl Iterator<Item = &GroupName> {
        self.groups.keys()
    }

    pub fn has_group(&self, group: &GroupName) -> bool {
        self.groups.contains_key(group) || group.is_doctor()
    }

    /// A grant in any state.
    pub fn get(&self, id: &GrantId) -> Option<&HeldGrant> {
        let (group, index) = self.places.get(id)?;
        self.groups.get(group)?.get(*index)
    }

    /// Grants in any state.
    pub fn all(&self) -> impl Iterator<Item = &HeldGrant> {
        self.groups.values().flatten()
    }

    /// The active grants of a group, and of one of its sessions, oldest first.
    pub fn active<'a>(
        &'a self,
        group: &GroupName,
        session: Option<&SessionId>,
    ) -> impl DoubleEndedIterator<Item = &'a HeldGrant> {
        let reaches = move |held: &HeldGrant| held.session().is_none_or(|own| Some(own) == session);
        self.of_group(group)
            .filter(move |held| reaches(held) && held.is_active())
    }

    /// The active grant for a setting. A session's own comes before its group's.
    pub fn setting(
        &self,
        group: &GroupName,
        session: Option<&SessionId>,
        kind: Kind,
    ) -> Option<&HeldGrant> {
        let candidates = self
            .active(group, session)
            .filter(|held| held.rule().kind() == kind);
        candidates.max_by_key(|held| held.session().is_some())
    }

    /// A group's limits. Once their grant has ended, each is the lesser of the default and what
    /// was granted, so that removing a grant never allows more.
    pub fn limits(&self, group: &GroupName) -> Limits {
        let newest = self
            .of_group(group)
            .rev()
            .find_map(|held| match held.rule() {
                Rule::Limits(limits) if held.is_active() => Some(*limits),
                Rule::Limits(limits) => Some(limits.least(Limits::DEFAULT)),
                _ => None,
            });
        newest.unwrap_or(Limits::DEFAULT)
    }

    /// The first expiry after `time`.
    pub(crate) fn next_expiry(&self, time: Timestamp) -> Option<Timestamp> {
        self.all()
            .filter_map(|held| held.grant().expires_at)
            .filter(|end| *end > time)
            .min()
    }

    fn of_group<'a>(&'a self, group: &GroupName) -> std::slice::Iter<'a, HeldGrant> {
        self.groups
            .get(group)
            .map(Vec::as_slice)
            .unwrap_or_default()
            .iter()
    }
}
