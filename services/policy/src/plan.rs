//! The difference between a policy and the grants in force.

use bulkhead_grants::{Grant, Invalid, Limits, Proposal, Requester, Rule};
use jiff::Timestamp;

use crate::wanted::{Expiry, Wanted};
use crate::{InForce, Mode, Policy};

impl Policy {
    /// The change that puts this policy in force, or `None` for a file or preset that already is.
    ///
    /// `image_id` is the engine's id for [`Self::image_name`], and `in_force` is the group's active
    /// grants. Those confined to a session are neither counted nor removed.
    pub fn plan(
        &self,
        requester: Requester,
        image_id: Option<&str>,
        in_force: &[InForce],
    ) -> Result<Option<Proposal>, Invalid> {
        let held: Vec<_> = in_force.iter().filter(|it| it.session.is_none()).collect();
        let limits = match self.mode {
            Mode::File => Limits::DEFAULT,
            Mode::Preset | Mode::Flags => limits_of(&held),
        };
        let now = Timestamp::from_second(Timestamp::now().as_second())
            .expect("the start of this second is a time");
        let resolve = |wanted: &Wanted| {
            Ok(Target {
                grant: wanted.resolve(image_id, limits, now)?,
                relative: matches!(wanted.expires, Some(Expiry::After(_))),
            })
        };
        let targets = self.wanted.iter().map(resolve);
        let targets = targets.collect::<Result<Vec<_>, Invalid>>()?;

        let mut proposal = Proposal::new(requester, self.group.clone(), Vec::new());
        for target in &targets {
            let is_held = held.iter().any(|held| target.is_met_by(&held.grant));
            let is_added = proposal.grants.iter().any(|added| target.is(added));
            if self.mode == Mode::Flags || !(is_held || is_added) {
                proposal.grants.push(target.grant.clone());
            }
        }
        if self.mode == Mode::File {
            let is_stale = |held: &Grant| !targets.iter().any(|it| it.accounts_for(held));
            let stale = held.iter().filter(|held| is_stale(&held.grant));
            proposal.removes = stale.map(|held| held.id.clone()).collect();
        }

        // With no grant in force the group may not exist yet, and an empty change creates it.
        let is_needed =
            !proposal.grants.is_empty() || !proposal.removes.is_empty() || in_force.is_empty();
        Ok(is_needed.then_some(proposal))
    }
}

/// A grant that the policy asks for.
struct Target {
    grant: Grant,
    /// Whether its expiry was written as a duration.
    relative: bool,
}

impl Target {
    fn is(&self, other: &Grant) -> bool {
        self.grant.expires_at == other.expires_at && self.is_met_by(other)
    }

    /// A grant that is already counting down meets a duration, unless it would outlast it.
    fn is_met_by(&self, held: &Grant) -> bool {
        let ends_alike = match (self.grant.expires_at, held.expires_at) {
            (Some(wanted), Some(held)) if self.relative => held <= wanted,
            (wanted, held) => wanted == held,
        };
        ends_alike && self.grant.uses == held.uses && same_rule(&self.grant.rule, &held.rule)
    }

    /// Whether `held` needs no removal: it is either wanted, or a setting that this supersedes.
    fn accounts_for(&self, held: &Grant) -> bool {
        let kind = self.grant.rule.kind();
        (kind.is_setting() && kind == held.rule.kind()) || self.is_met_by(held)
    }
}

fn limits_of(held: &[&InForce]) -> Limits {
    let limits = held.iter().find_map(|held| match held.grant.rule {
        Rule::Limits(limits) => Some(limits),
        _ => None,
    });
    limits.unwrap_or(Limits::DEFAULT)
}

/// Equality, with lists compared as sets.
fn same_rule(a: &Rule, b: &Rule) -> bool {
    match (a, b) {
        (Rule::EnabledTools(_), Rule::EnabledTools(_)) => sorted(a) == sorted(b),
        (Rule::Model(x), Rule::Model(y)) => x.base_url == y.base_url && sorted(a) == sorted(b),
        (Rule::Egress(x), Rule::Egress(y)) => x.host == y.host && sorted(a) == sorted(b),
        (Rule::Tunnel(x), Rule::Tunnel(y)) => x.host == y.host && sorted(a) == sorted(b),
        _ => a == b,
    }
}

fn sorted(rule: &Rule) -> Rule {
    fn as_set<T: ToString + PartialEq>(list: &mut Vec<T>) {
        list.sort_by_cached_key(T::to_string);
        list.dedup();
    }

    let mut rule = rule.clone();
    match &mut rule {
        Rule::EnabledTools(tools) => as_set(tools),
        Rule::Model(rule) => {
            as_set(&mut rule.models);
            as_set(&mut rule.allow);
            as_set(&mut rule.addresses);
        }
        Rule::Egress(rule) => {
            as_set(&mut rule.methods);
            as_set(&mut rule.paths);
            as_set(&mut rule.addresses);
        }
        Rule::Tunnel(rule) => as_set(&mut rule.addresses),
        Rule::Persona(_) | Rule::Image(_) | Rule::Workspace(_) | Rule::Limits(_) => {}
    }
    rule
}
