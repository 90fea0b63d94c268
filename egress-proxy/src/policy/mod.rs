//! Verdicts: which grants a request fits, and where it may then be sent.
//!
//! A request must fit one grant whole. Each judge returns the grants that it fits, best first, and
//! only those can be turned into a [`Destination`].

mod destination;
mod hosts;
mod models;

use bulkhead_enforcer::{Grants, HeldGrant};
use bulkhead_grants::{Auth, GroupName, Origin, Rule, SecretName, SessionId};

pub use destination::{Destination, Network, Route};
pub use hosts::HostRequest;

/// The grants of one session.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub grants: &'a Grants,
    pub group: &'a GroupName,
    pub session: &'a SessionId,
}

/// Grants that a request fits, with the origin that it goes to. Never empty.
pub struct Fitting<'a> {
    origin: Origin,
    grants: Vec<&'a HeldGrant>,
}

impl<'a> Fitting<'a> {
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The best grant, if only wildcards fit. The sandbox then chose the name, so looking it up
    /// already sends its words out.
    pub fn by_wildcard(&self) -> Option<&'a HeldGrant> {
        let is_wildcard = |held: &&HeldGrant| match held.rule() {
            Rule::Egress(rule) => rule.host.is_wildcard(),
            Rule::Tunnel(rule) => rule.host.is_wildcard(),
            _ => false,
        };
        self.grants.iter().all(is_wildcard).then(|| self.grants[0])
    }
}

impl<'a> Policy<'a> {
    /// Grants that send this origin a secret in another way than `grant` does, one for each way.
    pub fn others_with_secrets(self, grant: &HeldGrant, origin: &Origin) -> Vec<&'a HeldGrant> {
        let mut seen = vec![way(grant.rule(), origin), None];
        let mut others = Vec::new();
        for held in self.active() {
            let way = way(held.rule(), origin);
            if !seen.contains(&way) {
                seen.push(way);
                others.push(held);
            }
        }
        others
    }

    /// Newest first.
    fn active(self) -> impl Iterator<Item = &'a HeldGrant> {
        self.grants.active(self.group, Some(self.session)).rev()
    }
}

fn way<'r>(rule: &'r Rule, origin: &Origin) -> Option<(&'r SecretName, Option<&'r Auth>)> {
    let auth = match rule {
        Rule::Egress(rule) => Some(&rule.auth),
        _ => None,
    };
    Some((rule.secret_for(origin)?, auth))
}

fn is_counted(held: &HeldGrant) -> bool {
    held.grant().uses.is_some()
}
