//! The keys of a policy file, and what each means.

use std::str::FromStr;

use bulkhead_grants::text::excerpt;
use bulkhead_grants::{
    Api, BaseUrl, EgressRule, GroupName, HostPattern, Image, Invalid, Kind, Limits, Method,
    ModelRule, Rule, SecretName, TunnelRule,
};
use jiff::Timestamp;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::fields::{Field, Table};
use crate::units::{parse_count, parse_duration, parse_millicpus, parse_size};
use crate::wanted::{Draft, Expiry, SomeLimits, Wanted};
use crate::{hosts, source};

const MAX_GRANTS: usize = 256;

const LIMITS_KEYS: &[&str] = &["memory", "disk", "cpus", "processes", "lifetime", "idle"];
const MODEL_KEYS: &[&str] = &[
    "api",
    "base_url",
    "secret",
    "models",
    "token_budget",
    "daily_token_budget",
    "requests_per_minute",
    "allow",
    "addresses",
    "expires",
    "uses",
];
const EGRESS_KEYS: &[&str] = &[
    "host",
    "methods",
    "paths",
    "secret",
    "auth",
    "websocket",
    "addresses",
    "expires",
    "uses",
];
const TUNNEL_KEYS: &[&str] = &["host", "addresses", "expires", "uses"];

pub(crate) fn read_file(text: &str) -> Result<(GroupName, Vec<Wanted>), Invalid> {
    let root = DeTable::parse(text).map_err(|error| {
        let (line, why) = source::explain(text, &error);
        invalid!("line {line}: {why}")
    })?;
    let root = Spanned::new(root.span(), DeValue::Table(root.into_inner()));
    let kinds = Kind::ALL.iter().map(|kind| kind.as_str());
    let keys: Vec<_> = ["group"].into_iter().chain(kinds).collect();
    let file = Field::new(Some(text), "", &root).table(&keys)?;

    let mut wanted = Vec::new();
    for &kind in Kind::ALL {
        let Some(field) = file.field(kind.as_str()) else {
            continue;
        };
        match field.items().as_slice() {
            [] => {}
            _ if kind == Kind::EnabledTools => wanted.push(read_grant(kind, field)?),
            [_, second, ..] if kind.is_setting() => {
                return Err(second.error("a group has only one; keep one"));
            }
            items if wanted.len() + items.len() > MAX_GRANTS => {
                return Err(field.error(format!("a file holds at most {MAX_GRANTS} grants")));
            }
            items => {
                for &item in items {
                    wanted.push(read_grant(kind, item)?);
                }
            }
        }
    }
    Ok((file.required("group", "dev-agent", str::parse)?, wanted))
}

/// Reads one grant, from a file or a flag.
pub(crate) fn read_grant(kind: Kind, field: Field) -> Result<Wanted, Invalid> {
    let wanted: Wanted = match kind {
        Kind::Persona => field.read(persona)?.into(),
        Kind::EnabledTools => Rule::EnabledTools(words(field)?).into(),
        Kind::Image => field.read(image)?.into(),
        Kind::Workspace => Rule::Workspace(field.read(str::parse)?).into(),
        Kind::Limits => limits(field.table(LIMITS_KEYS)?)?.into(),
        Kind::Model => way_out(field.table(MODEL_KEYS)?, model)?,
        Kind::Egress if field.is_table() => way_out(field.table(EGRESS_KEYS)?, egress)?,
        Kind::Egress => Rule::Egress(EgressRule::new(field.read(hosts::pattern)?)).into(),
        Kind::Tunnel if field.is_table() => way_out(field.table(TUNNEL_KEYS)?, tunnel)?,
        Kind::Tunnel => Rule::Tunnel(field.read(tunnel_to)?).into(),
    };
    if let Draft::Rule(rule) = &wanted.draft {
        rule.validate().map_err(|why| field.error(why))?;
    }
    Ok(wanted)
}

fn persona(text: &str) -> Result<Rule, Invalid> {
    if text.is_empty() {
        return Err(invalid!("it is empty; leave it out for the default"));
    }
    Ok(Rule::Persona(text.to_owned()))
}

fn image(name: &str) -> Result<Draft, Invalid> {
    // The name is checked now, with a stand-in id, so that only a sound one reaches the engine.
    let unpinned = Image {
        name: name.to_owned(),
        id: format!("sha256:{:064}", 0),
    };
    Rule::Image(unpinned).validate()?;
    Ok(Draft::Image(name.to_owned()))
}

fn limits(table: Table) -> Result<Draft, Invalid> {
    let seconds = |text: &str| parse_duration(text).map(|duration| duration.as_secs());
    let mut limits = SomeLimits::default();
    for &key in LIMITS_KEYS {
        let Some(field) = table.field(key) else {
            continue;
        };
        match key {
            "memory" => limits.memory_bytes = Some(field.read(parse_size)?),
            "disk" => limits.disk_bytes = Some(field.read(parse_size)?),
            "cpus" => limits.millicpus = Some(field.read(parse_millicpus)?),
            "processes" => limits.processes = Some(field.read(parse_count)?),
            "lifetime" => limits.lifetime_seconds = Some(field.read(seconds)?),
            _ => limits.idle_seconds = Some(field.read(seconds)?),
        }
        // Checked after each key, so that the error has that key's line.
        let so_far = Rule::Limits(limits.over(Limits::DEFAULT));
        so_far.validate().map_err(|why| field.error(why))?;
    }
    Ok(Draft::Limits(limits))
}

fn way_out(table: Table, rule: fn(&Table) -> Result<Rule, Invalid>) -> Result<Wanted, Invalid> {
    Ok(Wanted {
        draft: Draft::Rule(rule(&table)?),
        expires: table.optional("expires", expiry)?,
        uses: table.optional("uses", parse_count)?,
    })
}

fn model(table: &Table) -> Result<Rule, Invalid> {
    let api = table.required("api", "anthropic", str::parse)?;
    let base_url = table.optional("base_url", str::parse)?;
    let default = ModelRule::new(api, base_url.unwrap_or_else(|| provider(api)));
    let count = |key| table.optional(key, parse_count);
    let rate = table.optional("requests_per_minute", parse_count)?;
    Ok(Rule::Model(ModelRule {
        api,
        base_url: default.base_url,
        secret: table.optional("secret", secret_name)?,
        models: table.list("models", default.models, model_name)?,
        token_budget: count("token_budget")?.unwrap_or(default.token_budget),
        daily_token_budget: count("daily_token_budget")?.unwrap_or(default.daily_token_budget),
        requests_per_minute: rate.unwrap_or(default.requests_per_minute),
        allow: table.list("allow", default.allow, tagged)?,
        addresses: table.list("addresses", default.addresses, hosts::range)?,
    }))
}

fn provider(api: Api) -> BaseUrl {
    let url = match api {
        Api::Anthropic => "https://api.anthropic.com",
        Api::OpenAi => "https://api.openai.com/v1",
    };
    url.parse().expect("the providers' addresses are URLs")
}

fn egress(table: &Table) -> Result<Rule, Invalid> {
    let default = EgressRule::new(table.required("host", "example.com", hosts::pattern)?);
    let methods = table.field("methods").map(words).transpose()?;
    let rule = EgressRule {
        host: default.host,
        methods: methods.unwrap_or(default.methods),
        paths: table.list("paths", default.paths, str::parse)?,
        secret: table.optional("secret", secret_name)?,
        auth: table.optional("auth", tagged)?.unwrap_or(default.auth),
        websocket: table.optional("websocket", flag)?.unwrap_or(false),
        addresses: table.list("addresses", default.addresses, hosts::range)?,
    };
    if let Some(auth) = table.field("auth").filter(|_| rule.secret.is_none()) {
        return Err(auth.error("there is no secret to add; name one with secret = \"NAME\""));
    }
    let cannot_upgrade = rule.websocket && !rule.methods.contains(&Method::Get);
    if let Some(websocket) = table.field("websocket").filter(|_| cannot_upgrade) {
        return Err(websocket.error("a WebSocket starts as a GET; add \"GET\" to `methods`"));
    }
    Ok(Rule::Egress(rule))
}

fn tunnel(table: &Table) -> Result<Rule, Invalid> {
    let mut rule = table.required("host", "example.com:22", tunnel_to)?;
    rule.addresses = table.list("addresses", Vec::new(), hosts::range)?;
    Ok(Rule::Tunnel(rule))
}

fn tunnel_to(host: &str) -> Result<TunnelRule, Invalid> {
    let host: HostPattern = hosts::pattern(host)?;
    let addresses = Vec::new();
    let rule = TunnelRule { host, addresses };
    Rule::Tunnel(rule.clone()).validate()?;
    Ok(rule)
}

/// A list of words from a closed set. One string may hold several, as in `"read, write"`.
fn words<T: FromStr<Err = Invalid> + Ord>(field: Field) -> Result<Vec<T>, Invalid> {
    let split = |text: &str| {
        let words = text.split([',', ' ']).filter(|word| !word.is_empty());
        words.map(str::parse).collect::<Result<Vec<T>, _>>()
    };
    let mut words: Vec<T> = field.list(split)?.into_iter().flatten().collect();
    words.sort();
    words.dedup();
    if words.is_empty() {
        return Err(field.error("an empty list allows nothing; fill it, or remove the grant"));
    }
    Ok(words)
}

/// `tag:value`, with the tag in any letter case.
fn tagged<T: FromStr<Err = Invalid>>(text: &str) -> Result<T, Invalid> {
    match text.split_once(':') {
        Some((tag, value)) => format!("{}:{}", tag.to_ascii_lowercase(), value.trim()).parse(),
        None => text.parse(),
    }
}

fn model_name(text: &str) -> Result<String, Invalid> {
    if text.contains(',') {
        return Err(invalid!("quote each name by itself, as in [\"a\", \"b\"]"));
    }
    Ok(text.to_owned())
}

/// The error does not quote the text, which may well be the secret itself.
fn secret_name(text: &str) -> Result<SecretName, Invalid> {
    text.parse().map_err(|_| {
        invalid!(
            "give a secret's name in lower case, never its value; store the value with \
             `bulkhead secret set NAME --host HOST`"
        )
    })
}

fn flag(text: &str) -> Result<bool, Invalid> {
    let flag = text.to_ascii_lowercase().parse();
    flag.map_err(|_| invalid!("write true or false"))
}

fn expiry(text: &str) -> Result<Expiry, Invalid> {
    let time = text.parse().map(Expiry::At);
    let expiry = time.or_else(|_| parse_duration(text).map(Expiry::After));
    let expiry = expiry.map_err(|_| {
        invalid!(
            "\"{}\" is neither a duration, such as \"2h\", nor a time with its zone, such as \
             \"2030-01-31T18:00:00Z\"",
            excerpt(text, 40)
        )
    })?;
    expiry.resolve(Timestamp::now())?;
    Ok(expiry)
}
