//! One grant from one line of text, as `--value` and an agent's request give it.

use bulkhead_grants::{Invalid, Kind};
use toml::Spanned;
use toml::de::DeValue;

use crate::fields::Field;
use crate::wanted::Wanted;
use crate::{Policy, source, tables};

pub(crate) fn read(kind: Kind, value: &str) -> Result<Wanted, Invalid> {
    if value.len() > Policy::MAX_BYTES {
        let most = Policy::MAX_BYTES / 1024;
        return Err(invalid!("a value is at most {most} KiB; shorten it"));
    }
    let value = source::unix_lines(value.trim());
    let is_table = match kind {
        Kind::Limits | Kind::Model => true,
        Kind::Egress | Kind::Tunnel => starts_as_table(&value),
        Kind::Persona | Kind::EnabledTools | Kind::Image | Kind::Workspace => false,
    };
    let toml = match kind {
        _ if is_table => inline_table(&value),
        Kind::EnabledTools if value.starts_with('[') => value,
        _ => {
            let text = Spanned::new(0..0, DeValue::String(value.into()));
            return tables::read_grant(kind, Field::new(None, kind.as_str(), &text));
        }
    };
    let parsed = DeValue::parse(&toml).map_err(|error| {
        let (_, why) = source::explain(&toml, &error);
        invalid!("{kind}: {why}. For example: {}", example(kind))
    })?;
    tables::read_grant(kind, Field::new(None, kind.as_str(), &parsed))
}

pub(crate) fn example(kind: Kind) -> &'static str {
    match kind {
        Kind::Persona => "--value 'You fix failing tests.'",
        Kind::EnabledTools => "--value read,write",
        Kind::Image => "--value my-agent:latest",
        Kind::Workspace => "--value disk",
        Kind::Limits => r#"--value 'memory="4GiB", lifetime="8h"'"#,
        Kind::Model => r#"--value 'api="anthropic", secret="anthropic"'"#,
        Kind::Egress => r#"--value 'host="api.github.com", methods=["GET"]'"#,
        Kind::Tunnel => "--value github.com:22",
    }
}

/// A pasted URL may hold `=` too, but only after a `/` or a `?`.
fn starts_as_table(value: &str) -> bool {
    let first_key = value.split_once('=').map(|(key, _)| key);
    value.starts_with('{') || first_key.is_some_and(|key| !key.contains(['/', '?']))
}

/// Adds the braces, and the quotes too where a shell has taken them all: `memory=4g, cpus=2`.
fn inline_table(value: &str) -> String {
    let braced = value.strip_prefix('{').and_then(|it| it.strip_suffix('}'));
    let keys = braced.unwrap_or(value);
    if !keys.is_ascii() || keys.contains(['"', '\'', '[']) {
        return format!("{{{keys}}}");
    }
    let quote = |pair: &str| match pair.split_once('=') {
        Some((key, value)) => format!("{key}='{}'", value.trim()),
        None => pair.to_owned(),
    };
    let pairs: Vec<_> = keys.split(',').map(quote).collect();
    format!("{{{}}}", pairs.join(","))
}
