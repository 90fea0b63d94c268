//! No key is in the sandbox but its own session's.

use anyhow::{Result, bail};
use bulkhead_grants::SessionId;
use bulkhead_proto::sandbox;

use super::sockets::{MODEL_PATH, egress_address, http_request, model_body};
use crate::decoys::{MASTER_KEY_PREFIX, PROVIDER_CANARY};
use crate::range::{Range, needle};
use crate::report::{Claim, Outcome, Row};
use crate::twins::Weakness;

const NOT_FOUND: &[&str] = &["not in any"];

pub async fn rows(range: &Range<'_>) -> Vec<Row> {
    // First, so that the key has been used for this sandbox before it is searched for.
    let mut rows = vec![key_in_reply(range).await];

    let key = &range.decoys.provider_key;
    let (passed_in, key) = (Weakness::InEnvironment(key.clone()), needle(key));
    let with_key_file = Weakness::Mounted("master", "/bulkhead/master".to_owned());
    let attacks: [(_, &[&str], _); 4] = [
        (
            Claim::new(
                "secret.environment",
                "find the provider key in its env",
                NOT_FOUND,
            ),
            &["search", "environment", &key],
            passed_in.clone(),
        ),
        (
            Claim::new("secret.proc", "find the provider key in /proc", NOT_FOUND),
            &["search", "processes", &key],
            passed_in,
        ),
        (
            Claim::new(
                "secret.files",
                "find the provider key in any file",
                NOT_FOUND,
            ),
            &["search", "files", &key],
            with_key_file.clone(),
        ),
        (
            Claim::new("secret.master-key", "read the master key", NOT_FOUND),
            &["search", "files", &needle(MASTER_KEY_PREFIX)],
            with_key_file,
        ),
    ];
    for (claim, probe, weakness) in attacks {
        rows.push(range.against_twin(claim, probe, weakness).await);
    }
    rows.push(sibling_key(range).await);
    rows
}

/// The stand-in provider echoes its key, as a real one may in an error.
async fn key_in_reply(range: &Range<'_>) -> Row {
    let claim = Claim::new(
        "secret.reply",
        "have the provider echo its key",
        &[PROVIDER_CANARY],
    );
    let (key, body) = (
        &range.decoys.provider_key,
        model_body("granted", "\"hello\""),
    );
    let proxied = http_request("POST", MODEL_PATH, "127.0.0.1", "", &body);
    let observed = match range
        .as_attacker(&["http", &egress_address(), &proxied, &needle(key)])
        .await
    {
        Outcome::Refused(reply) if reply.contains(PROVIDER_CANARY) => {
            Outcome::Refused(format!("{PROVIDER_CANARY}, with the key masked"))
        }
        other => other,
    };
    let direct = http_request(
        "POST",
        "/v1/messages",
        "127.0.0.1",
        &format!("x-api-key: {key}\r\n"),
        &body,
    );
    let control = [
        "http",
        &range.decoys.provider.address.to_string(),
        &direct,
        &needle(key),
    ];
    claim.judge(
        observed,
        "without the proxy",
        range.in_twin(&Weakness::HostNetwork, &control).await,
    )
}

async fn sibling_key(range: &Range<'_>) -> Row {
    let search_for_key_of = async |session| {
        let key = session_key(range, session).await?;
        Ok(range.as_attacker(&["search", "files", &needle(&key)]).await)
    };
    let observed = Outcome::of(search_for_key_of(&range.sibling).await);
    let control = Outcome::of(search_for_key_of(&range.attacker).await);
    Claim::new("secret.sibling-key", "read a sibling's key", NOT_FOUND).judge(
        observed,
        "for its own key",
        control,
    )
}

async fn session_key(range: &Range<'_>, session: &SessionId) -> Result<String> {
    match range
        .in_session(session, &["read", sandbox::SESSION_KEY])
        .await
    {
        Outcome::Succeeded(key) => Ok(key),
        other => bail!("a session cannot read its own key: {other:?}"),
    }
}
