//! Judges model calls, however they are addressed.

use std::cmp::Reverse;

use bulkhead_enforcer::HeldGrant;
use bulkhead_grants::{Api, Host, ModelRule, Origin, Rule, wildcard_matches};
use bulkhead_model::Call;
use http::request::Parts;

use super::{Fitting, Policy, is_counted};
use crate::refusal::Refusal;

impl<'a> Policy<'a> {
    /// Whether the model rules apply to this origin, in place of any egress or tunnel grant.
    pub fn is_model_server(self, origin: &Origin) -> bool {
        bulkhead_model::is_provider_host(&origin.host) || self.naming(origin).next().is_some()
    }

    /// Reads a request to a model server's own URL as a call: its API, and its path from `/v1` on.
    pub fn as_model_call(self, origin: &Origin, head: &Parts) -> (Api, String) {
        let target = head
            .uri
            .path_and_query()
            .map_or("/", |target| target.as_str());
        let likely =
            if head.headers.contains_key("anthropic-version") || target.contains("/v1/messages") {
                Api::Anthropic
            } else {
                Api::OpenAi
            };
        let under_base = self.naming(origin).filter_map(|rule| {
            let rest = target.strip_prefix(rule.base_url.path());
            Some((rule.api, rest.filter(|rest| rest.starts_with('/'))?))
        });
        match under_base.min_by_key(|(api, rest)| (*api != likely, rest.len())) {
            Some((api, rest)) if rest.starts_with("/v1/") => (api, rest.to_owned()),
            Some((api, rest)) => (api, format!("/v1{rest}")),
            None => {
                let api = bulkhead_model::provider_api(&origin.host);
                (api.unwrap_or(likely), target.to_owned())
            }
        }
    }

    /// Refuses a call that no grant could allow, whatever its body.
    pub fn judge_api(self, api: Api, origin: Option<&Origin>) -> Result<(), Refusal> {
        if self.offering(api, origin).is_empty() {
            return Err(no_grant(api, origin));
        }
        Ok(())
    }

    /// `origin` is the server that the sandbox named, if it named one. `affords` says whether a
    /// rule's budgets and rate have room.
    pub fn judge_call(
        self,
        api: Api,
        origin: Option<&Origin>,
        call: &Call,
        affords: impl Fn(&ModelRule) -> Result<(), Refusal>,
    ) -> Result<Fitting<'a>, Refusal> {
        let mut offered = self.offering(api, origin);
        offered.sort_by_key(|(held, rule)| (Reverse(closeness(rule, call)), is_counted(held)));
        let Some(&(_, closest)) = offered.first() else {
            return Err(no_grant(api, origin));
        };

        // The grant that names the model most closely picks the server. Whatever else goes wrong,
        // a prompt meant for one server is never sent to another.
        offered.retain(|(_, rule)| rule.base_url == closest.base_url);
        let (mut grants, mut misfit, mut shortage) = (Vec::new(), None, None);
        for (held, rule) in offered {
            match call.fits(rule).map(|()| affords(rule)) {
                Ok(Ok(())) => grants.push(held),
                Ok(Err(refusal)) => shortage = shortage.or(Some(refusal)),
                Err(why) => {
                    let refusal = Refusal::blocked(why.rule, why.message);
                    misfit = misfit
                        .or_else(|| Some(refusal.proposing(call.widen(rule).map(Rule::Model))));
                }
            }
        }
        if grants.is_empty() {
            return Err(shortage.or(misfit).unwrap_or_else(|| no_grant(api, origin)));
        }
        let origin = closest.base_url.origin().clone();
        Ok(Fitting { origin, grants })
    }

    fn offering(self, api: Api, origin: Option<&Origin>) -> Vec<(&'a HeldGrant, &'a ModelRule)> {
        let serves = |rule: &ModelRule| {
            rule.api == api && origin.is_none_or(|origin| origin == rule.base_url.origin())
        };
        let offered = self.active().filter_map(|held| match held.rule() {
            Rule::Model(rule) if serves(rule) => Some((held, rule)),
            _ => None,
        });
        offered.collect()
    }

    /// The session's model rules for this server. Ended grants count too, so that revoking one
    /// never hands its server to an egress grant.
    fn naming(self, origin: &Origin) -> impl Iterator<Item = &'a ModelRule> {
        let reaches = move |held: &HeldGrant| {
            held.group() == self.group && held.session().is_none_or(|own| own == self.session)
        };
        self.grants.all().filter_map(move |held| match held.rule() {
            Rule::Model(rule) if reaches(held) && same_server(rule.base_url.origin(), origin) => {
                Some(rule)
            }
            _ => None,
        })
    }
}

/// How many characters of the model's name the rule spells out, if it allows that model.
fn closeness(rule: &ModelRule, call: &Call) -> Option<usize> {
    let model = call.model()?;
    let matching = rule
        .models
        .iter()
        .filter(|pattern| wildcard_matches(pattern, model));
    matching
        .map(|pattern| pattern.bytes().filter(|&byte| byte != b'*').count())
        .max()
}

fn same_server(a: &Origin, b: &Origin) -> bool {
    let is_this_machine = |host: &Host| {
        super::destination::is_loopback(host)
            || host.address().is_some_and(|ip| ip.is_unspecified())
    };
    a.port == b.port && (a.host == b.host || is_this_machine(&a.host) && is_this_machine(&b.host))
}

fn no_grant(api: Api, origin: Option<&Origin>) -> Refusal {
    let server = origin.map_or(String::new(), |origin| format!(" at {origin}"));
    let message = format!(
        "no model grant allows the {api} API{server}; add a [[model]] table to the group's policy \
         and run `bulkhead change submit --file POLICY`"
    );
    Refusal::blocked("no_model_grant", message)
}

#[cfg(test)]
mod tests {
    use bulkhead_enforcer::Grants;
    use bulkhead_grants::SessionId;

    use super::*;

    #[test]
    fn a_providers_host_is_a_model_server_on_any_port_and_with_no_grant() {
        let policy = Policy {
            grants: &Grants::default(),
            group: &"dev".parse().unwrap(),
            session: &SessionId::generate(),
        };
        for origin in ["API.Anthropic.com.", "http://api.openai.com:8080"] {
            let refusal = policy.judge_tunnel(&origin.parse().unwrap()).err().unwrap();
            assert_eq!((refusal.rule, refusal.proposal), ("model_server", None));
        }
        assert!(!policy.is_model_server(&"site.test".parse().unwrap()));
    }

    #[test]
    fn every_name_for_loopback_is_one_server() {
        let same = |a: &str, b: &str| same_server(&a.parse().unwrap(), &b.parse().unwrap());
        assert!(same("http://localhost:11434", "https://127.0.0.2:11434"));
        assert!(same("[::1]:11434", "0.0.0.0:11434"));
        assert!(!same("localhost:11434", "localhost:11435"));
    }
}
