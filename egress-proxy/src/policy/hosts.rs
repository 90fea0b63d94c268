//! Judges requests to approved hosts, and tunnels.

use bulkhead_enforcer::HeldGrant;
use bulkhead_grants::{
    EgressRule, HostPattern, Method, Origin, PathPattern, RequestPath, Rule, TunnelRule,
};
use percent_encoding::percent_decode_str;

use super::{Fitting, Policy, is_counted};
use crate::refusal::Refusal;

/// Query parameters with which some frameworks replace a request's method.
const METHOD_PARAMETERS: [&str; 4] = [
    "_method",
    "_httpmethod",
    "$httpmethod",
    "x-http-method-override",
];
const GIT_SERVICES: [&str; 2] = ["git-upload-pack", "git-receive-pack"];

pub struct HostRequest<'a> {
    pub origin: &'a Origin,
    pub method: &'a http::Method,
    pub path: &'a RequestPath,
    pub query: &'a str,
    pub has_body: bool,
    pub websocket: bool,
}

impl<'a> Policy<'a> {
    /// The caller has found that the origin is no model server.
    pub fn judge_request(self, request: &HostRequest) -> Result<Fitting<'a>, Refusal> {
        let method = request.checked_method()?;
        let fits = |rule: &EgressRule| {
            rule.methods.contains(&method)
                && (rule.websocket || !request.websocket)
                && request.is_within(rule)
        };
        let fitting = self.egress(request.origin).filter(|(_, rule)| fits(rule));
        let mut fitting: Vec<_> = fitting.collect();
        fitting.sort_by_key(|(held, rule)| (rule.secret.is_none(), is_counted(held)));
        if fitting.is_empty() {
            let what = if request.websocket {
                "a WebSocket to"
            } else {
                method.as_str()
            };
            let message = format!("no grant allows {what} {}", request.origin);
            let message = message + &bulkhead_grants::text::excerpt(request.path.as_str(), 200);
            let proposal = self.propose(request, method).map(Rule::Egress);
            return Err(Refusal::blocked("no_grant", message).proposing(proposal));
        }
        Ok(Fitting {
            origin: request.origin.clone(),
            grants: fitting.into_iter().map(|(held, _)| held).collect(),
        })
    }

    pub fn judge_tunnel(self, origin: &Origin) -> Result<Fitting<'a>, Refusal> {
        if self.is_model_server(origin) {
            let message = format!(
                "{} is a model server, to which no tunnel is allowed",
                origin.host
            );
            return Err(Refusal::blocked("model_server", message));
        }
        let fits = |held: &&HeldGrant| matches!(held.rule(), Rule::Tunnel(rule) if rule.host.matches(origin));
        let mut grants: Vec<_> = self.active().filter(fits).collect();
        grants.sort_by_key(|held| is_counted(held));
        if grants.is_empty() {
            let host = HostPattern::exact(origin.host.clone(), Some(origin.port));
            let message = format!("no grant allows a tunnel to {host}");
            let addresses = Vec::new();
            let proposal =
                may_propose(origin).then_some(Rule::Tunnel(TunnelRule { host, addresses }));
            return Err(Refusal::blocked("no_tunnel_grant", message).proposing(proposal));
        }
        let origin = origin.clone();
        Ok(Fitting { origin, grants })
    }

    /// The narrowest rule that lets the tool behind this request finish its job.
    fn propose(self, request: &HostRequest, method: Method) -> Option<EgressRule> {
        let origin = request.origin;
        let port = Some(origin.port).filter(|&port| port != origin.scheme.default_port());
        let mut rule = EgressRule::new(HostPattern::exact(origin.host.clone(), port));
        rule.addresses = self.known_addresses(origin);
        if let Some(paths) = request.git_paths() {
            (rule.methods, rule.paths) = (vec![Method::Get, Method::Post], paths);
        } else if request.websocket || !is_read(method) {
            (rule.methods, rule.paths) = (vec![method], vec![PathPattern::exact(request.path)?]);
            rule.websocket = request.websocket;
        } else {
            return may_propose(origin).then_some(rule);
        }
        // A secret is proposed only for paths on which a grant already sends it.
        let mut widened = self.egress(origin).map(|(_, rule)| rule);
        if let Some(widened) = widened.find(|old| old.secret.is_some() && request.is_within(old)) {
            (rule.secret, rule.auth) = (widened.secret.clone(), widened.auth.clone());
        }
        may_propose(origin).then_some(rule)
    }

    fn known_addresses(self, origin: &Origin) -> Vec<ipnet::IpNet> {
        let mut known = self.egress(origin).map(|(_, rule)| &rule.addresses);
        known
            .find(|addresses| !addresses.is_empty())
            .cloned()
            .unwrap_or_default()
    }

    fn egress(self, origin: &Origin) -> impl Iterator<Item = (&'a HeldGrant, &'a EgressRule)> {
        self.active().filter_map(move |held| match held.rule() {
            Rule::Egress(rule) if rule.host.matches(origin) => Some((held, rule)),
            _ => None,
        })
    }
}

impl HostRequest<'_> {
    /// Refuses what no grant could allow.
    fn checked_method(&self) -> Result<Method, Refusal> {
        let refuse = |message: &str| Err(Refusal::blocked("bad_method", message));
        let mut methods = Method::ALL.iter().copied();
        let Some(method) = methods.find(|method| method.as_str() == self.method.as_str()) else {
            return refuse("no grant can allow this method");
        };
        if self.has_body && is_read(method) {
            return refuse("a GET or HEAD cannot have a body; use POST");
        }
        if self.websocket && method != Method::Get {
            return refuse("a WebSocket starts with a GET");
        }
        let overrides = self.query.split(['&', ';']).any(|pair| {
            let name = pair.split('=').next().unwrap_or_default();
            let name = percent_decode_str(name).decode_utf8_lossy();
            METHOD_PARAMETERS
                .iter()
                .any(|known| known.eq_ignore_ascii_case(&name))
        });
        if overrides {
            return refuse("the query overrides the method; send the real method instead");
        }
        Ok(method)
    }

    fn is_within(&self, rule: &EgressRule) -> bool {
        rule.paths.iter().any(|pattern| pattern.matches(self.path))
    }

    /// If this is a step of a git fetch or push, the two paths of that one operation.
    fn git_paths(&self) -> Option<Vec<PathPattern>> {
        let path = self.path.as_str();
        let (repository, service) = match (self.method.as_str(), self.websocket) {
            ("GET", false) => (
                path.strip_suffix("/info/refs")?,
                self.query.strip_prefix("service=")?,
            ),
            ("POST", false) => path.rsplit_once('/')?,
            _ => return None,
        };
        let pattern = |end: &str| PathPattern::exact(&format!("{repository}/{end}").parse().ok()?);
        GIT_SERVICES
            .contains(&service)
            .then_some(vec![pattern("info/refs")?, pattern(service)?])
    }
}

fn is_read(method: Method) -> bool {
    matches!(method, Method::Get | Method::Head)
}

fn may_propose(origin: &Origin) -> bool {
    !origin
        .host
        .address()
        .is_some_and(crate::address::may_serve_metadata)
}
