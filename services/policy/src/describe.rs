//! Grants and changes in plain language: what an approver reads before signing.
//!
//! Nothing is cut short and all text is escaped. Each rule is taken apart field by field, so a new
//! field does not compile until it is described.

use std::fmt::{self, Display};
use std::time::Duration;

use bulkhead_grants::text::escape;
use bulkhead_grants::{
    Api, Auth, Change, EgressRule, Grant, Image, Limits, ModelRule, PathPattern, Rule, SessionId,
    TunnelRule, Workspace,
};
use ipnet::IpNet;

use crate::InForce;
use crate::units::{format_count, format_duration, format_size};
pub use crate::warnings::warnings;

/// One line of a change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    pub sign: Sign,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Adds,
    Removes,
}

impl Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sign {
            Sign::Adds => write!(f, "+ {}", self.text),
            Sign::Removes => write!(f, "- {}", self.text),
        }
    }
}

/// What a change removes, then what it adds, with each setting after the one that it replaces.
///
/// The additions come from the change alone; `in_force` only puts words to what goes. The caller
/// shows the group, the requester and the reason.
pub fn change(change: &Change, in_force: &[InForce]) -> Vec<Line> {
    let proposal = change.proposal();
    let scope = proposal.session.as_ref();
    let mut lines = Vec::new();
    let mut push = |sign, text| lines.push(Line { sign, text });

    for id in &proposal.removes {
        let text = match in_force.iter().find(|held| held.id == *id) {
            Some(held) => removal(held),
            None => format!("grant {id} (not in force now)"),
        };
        push(Sign::Removes, text);
    }
    for added in &proposal.grants {
        let kind = added.rule.kind();
        let is_replaced = |held: &&InForce| {
            kind.is_setting()
                && held.grant.rule.kind() == kind
                && held.id.change != *change.id()
                && !proposal.removes.contains(&held.id)
        };
        let replaced = |scope: Option<&SessionId>| {
            let mut settings = in_force.iter().filter(is_replaced);
            settings.find(|held| held.session.as_ref() == scope)
        };
        if let Some(held) = replaced(scope).or_else(|| replaced(None)) {
            push(Sign::Removes, scoped(&held.grant, scope) + " (replaced)");
        }
        push(Sign::Adds, scoped(added, scope));
    }
    if proposal.grants.is_empty() && proposal.removes.is_empty() {
        let text = format!("group {}, with no new grants", proposal.group);
        push(Sign::Adds, text);
    }
    lines
}

/// A rule and how long it lasts, on one line.
pub fn grant(grant: &Grant) -> String {
    let Grant {
        rule: allowed,
        expires_at,
        uses,
    } = grant;
    let mut parts = vec![rule(allowed)];
    parts.extend(uses.map(|uses| match uses {
        1 => "good for 1 use".to_owned(),
        _ => format!("good for {} uses", format_count(uses)),
    }));
    parts.extend(expires_at.map(|end| format!("until {end:.0}")));
    parts.join("; ")
}

/// A rule on one line, which starts with its kind.
pub fn rule(rule: &Rule) -> String {
    let text = match rule {
        Rule::Persona(text) => quoted(text),
        Rule::EnabledTools(tools) => list(tools),
        Rule::Image(Image { name, id }) => format!("{name}, pinned to {id}"),
        Rule::Workspace(Workspace::Scratch) => {
            "scratch (in memory; programs cannot run from it)".to_owned()
        }
        Rule::Workspace(Workspace::Disk) => {
            "disk (kept until the session is removed; programs can run from it)".to_owned()
        }
        Rule::Limits(rule) => limits(rule),
        Rule::Model(rule) => model(rule),
        Rule::Egress(rule) => egress(rule),
        Rule::Tunnel(rule) => tunnel(rule),
    };
    format!("{}: {}", rule.kind(), escape(&text))
}

fn scoped(allowed: &Grant, session: Option<&SessionId>) -> String {
    match session {
        Some(session) => format!("{}; for session {session} only", grant(allowed)),
        None => grant(allowed),
    }
}

fn removal(held: &InForce) -> String {
    let text = scoped(&held.grant, held.session.as_ref());
    match held.grant.rule {
        Rule::Limits(_) => text + " (any above the default falls to it)",
        _ => text,
    }
}

fn limits(rule: &Limits) -> String {
    let Limits {
        memory_bytes,
        disk_bytes,
        millicpus,
        processes,
        lifetime_seconds,
        idle_seconds,
    } = *rule;
    let time = |seconds| format_duration(Duration::from_secs(seconds));
    format!(
        "memory {}, disk {}, cpus {}, processes {processes}, lifetime {}, idle {}",
        format_size(memory_bytes),
        format_size(disk_bytes),
        f64::from(millicpus) / 1000.0,
        time(lifetime_seconds),
        time(idle_seconds),
    )
}

fn model(rule: &ModelRule) -> String {
    let ModelRule {
        api,
        base_url,
        secret,
        models,
        token_budget,
        daily_token_budget,
        requests_per_minute,
        allow,
        addresses,
    } = rule;
    let api = match api {
        Api::Anthropic => "Anthropic",
        Api::OpenAi => "OpenAI",
    };
    let models = match models.as_slice() {
        [all] if all == "*" => "any model".to_owned(),
        _ => list(models),
    };
    let mut parts = vec![format!("{models} at {base_url} ({api} API)")];
    parts.extend(secret.iter().map(|name| format!("adds secret {name}")));
    parts.push(format!(
        "{} tokens a session, {} a day for the group, {} requests a minute",
        format_count(*token_budget),
        format_count(*daily_token_budget),
        format_count((*requests_per_minute).into()),
    ));
    parts.extend((!allow.is_empty()).then(|| format!("also allows {}", list(allow))));
    parts.extend(resolving_to(addresses));
    parts.join("; ")
}

fn egress(rule: &EgressRule) -> String {
    let EgressRule {
        host,
        methods,
        paths,
        secret,
        auth,
        websocket,
        addresses,
    } = rule;
    let paths = match paths.as_slice() {
        [all] if *all == PathPattern::all() => "any path".to_owned(),
        [only] => format!("path {only}"),
        _ => format!("paths {}", list(paths)),
    };
    let how = match auth {
        Auth::Bearer => "as a bearer token".to_owned(),
        Auth::Header(name) => format!("in header {name}"),
        Auth::Basic(user) => format!("as the password of {user}"),
    };
    let mut parts = vec![format!("{} to {host}, {paths}", list(methods))];
    parts.extend(secret.iter().map(|it| format!("adds secret {it} {how}")));
    parts.extend(websocket.then(|| "WebSockets too".to_owned()));
    parts.extend(resolving_to(addresses));
    parts.join("; ")
}

fn tunnel(TunnelRule { host, addresses }: &TunnelRule) -> String {
    let mut parts = vec![format!("uninspected TCP to {host}")];
    parts.extend(resolving_to(addresses));
    parts.join("; ")
}

/// Ranges are shown from their first address, so that a wide one cannot pass for a single host.
fn resolving_to(addresses: &[IpNet]) -> Option<String> {
    let ranges: Vec<_> = addresses.iter().map(IpNet::trunc).collect();
    (!ranges.is_empty()).then(|| format!("may resolve to {}", list(&ranges)))
}

/// Free text cannot close its own quotes, and so cannot pose as an expiry or a scope.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

pub(crate) fn list(items: &[impl Display]) -> String {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    items.join(", ")
}
