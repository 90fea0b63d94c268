//! What the audit log must agree with, read from the engine.

use anyhow::{Context, Result};

use super::{docker, master_key};
use crate::home::Home;
use crate::rehash::Anchor;

const RETENTION: &str = "BULKHEAD_AUDIT_MAX_RECORDS=";

/// `None` if no engine here shows the keyvault's container.
pub fn audit_anchor(home: &Home) -> Result<Option<Anchor>> {
    let is_here = |project: &String| {
        docker::service_container(project, "keyvault").is_ok_and(|found| found.is_some())
    };
    let Some(project) = home.project().filter(is_here) else {
        return Ok(None);
    };
    let max_records = retention(&project)?;
    let unread = "cannot read the keyvault's audit head; run `bulkhead up`";
    let head = master_key::ask_keyvault(&project, "audit-head", None).context(unread)?;
    let hash = head["hash"].as_str().and_then(bulkhead_audit::parse_hash);
    Ok(Some(Anchor {
        sequence: head["sequence"].as_u64().context(unread)?,
        hash: hash.context(unread)?,
        max_records,
    }))
}

fn retention(project: &str) -> Result<u64> {
    let unread = "cannot read the gateway's retention setting; run `bulkhead up`";
    let gateway = docker::service_container(project, "gateway")?.context(unread)?;
    let variables = docker::run(&["inspect", "--format", "{{json .Config.Env}}", &gateway])?;
    serde_json::from_str::<Vec<String>>(&variables)?
        .iter()
        .find_map(|variable| variable.strip_prefix(RETENTION)?.trim().parse().ok())
        .context(unread)
}
