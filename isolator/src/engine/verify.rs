//! Holds what the engine made against what it was asked for.
//!
//! An engine drops options that it does not know and adds defaults of its own, both silently. So
//! each field must be as asked, or unset if it was not asked for, unless it is listed here.

use std::collections::BTreeSet;

use bollard::models::{ContainerCreateBody, ContainerInspectResponse, HostConfig};
use serde::Serialize;
use serde_json::Value;

/// Fields that the engine fills in, and that open nothing.
const ENGINE_DEFAULTS: [&str; 7] = [
    "CgroupParent",
    "CgroupnsMode",
    "ConsoleSize",
    "Isolation",
    "MemorySwappiness",
    "OomScoreAdj",
    "ShmSize",
];
/// Fields that come from the image, and that do nothing in a sealed container.
const IMAGE_DEFAULTS: [&str; 7] = [
    "ArgsEscaped",
    "Env",
    "ExposedPorts",
    "OnBuild",
    "Shell",
    "StopSignal",
    "Volumes",
];
/// Fields that must have all that was asked for, and may have more.
const MAY_GROW: [&str; 3] = ["Healthcheck", "Labels", "Ulimits"];
/// The engine's own lists of what to hide in `/proc` and `/sys`, which must not be empty.
const MUST_BE_SET: [&str; 2] = ["MaskedPaths", "ReadonlyPaths"];

/// The names of the fields that differ.
pub(super) fn differences(
    asked: &ContainerCreateBody,
    found: &ContainerInspectResponse,
) -> Vec<String> {
    let mut config = asked.clone();
    let host = config.host_config.take().unwrap_or_default();
    let found_host = json(&found.host_config);
    let mut differing = differing_fields(&json(&config), &json(&found.config));
    differing.extend(differing_fields(&json(&host), &found_host));

    let unset = MUST_BE_SET.iter().filter(|f| is_unset(&found_host[f]));
    differing.extend(unset.map(ToString::to_string));
    let networks = found.network_settings.iter().flat_map(|all| &all.networks);
    let checks = [
        ("Image", found.image == asked.image),
        // A tmpfs with no options would pass as unset.
        (
            "Tmpfs",
            keys(&found_host["Tmpfs"]).count() == host.tmpfs.iter().flatten().count(),
        ),
        ("Mounts", has_only_asked_mounts(&host, found)),
        ("Networks", networks.flatten().all(|(n, _)| n == "none")),
    ];
    let failed = checks.iter().filter(|(_, holds)| !holds);
    differing.extend(failed.map(|(field, _)| field.to_string()));
    differing.into_iter().collect()
}

fn differing_fields(asked: &Value, found: &Value) -> BTreeSet<String> {
    let agrees = |field: &str| {
        let mut free = (ENGINE_DEFAULTS.iter().chain(&IMAGE_DEFAULTS)).chain(&MUST_BE_SET);
        if MAY_GROW.contains(&field) {
            return includes(&found[field], &asked[field]);
        }
        free.any(|free| *free == field) || same(&asked[field], &found[field])
    };
    let fields = keys(asked).chain(keys(found));
    fields.filter(|field| !agrees(field)).cloned().collect()
}

/// The mounts as the engine resolved them, which is where an anonymous volume would show.
fn has_only_asked_mounts(asked: &HostConfig, found: &ContainerInspectResponse) -> bool {
    let wanted = asked.mounts.iter().flatten().map(|mount| {
        let writable = mount.read_only != Some(true);
        (&mount.target, mount.source.as_ref(), writable)
    });
    let is_asked_tmpfs = |path: &String| asked.tmpfs.iter().any(|all| all.contains_key(path));
    let resolved = found.mounts.iter().flatten().filter(|mount| {
        mount.typ.as_deref() != Some("tmpfs") || !mount.destination.iter().all(is_asked_tmpfs)
    });
    let resolved = resolved.map(|mount| {
        let source = mount.name.as_ref().or(mount.source.as_ref());
        (&mount.destination, source, mount.rw != Some(false))
    });
    wanted.collect::<BTreeSet<_>>() == resolved.collect()
}

/// Equal, where absent, null, false, zero and empty all mean unset.
fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(_), Value::Object(_)) => {
            (keys(a).chain(keys(b))).all(|key| same(&a[key], &b[key]))
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
        }
        _ => a == b || (is_unset(a) && is_unset(b)),
    }
}

fn includes(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Array(whole), Value::Array(part)) => part.iter().all(|item| whole.contains(item)),
        (Value::Object(_), Value::Object(_)) => keys(part).all(|key| whole[key] == part[key]),
        _ => false,
    }
}

fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_unset),
    }
}

fn keys(value: &Value) -> impl Iterator<Item = &String> {
    value.as_object().into_iter().flat_map(|map| map.keys())
}

fn json(model: &impl Serialize) -> Value {
    serde_json::to_value(model).expect("the engine's models are JSON")
}
