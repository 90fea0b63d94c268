//! The server that the residents call. It tells them what to try next, and judges what arrives.
//!
//! Each path that it hands out says what the ledger held at that moment. So a request that is
//! marked as forbidden was made after the revocation was acknowledged, and no clock is needed.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::Router;
use http::{HeaderMap, Uri};

use super::dice::Dice;
use super::ledger::{Ledger, Shared, Step, require};

/// A resident's main command, which goes on while the gateway is down. `$0` is this server.
pub const CLIENT: &str = r#"
while round=$((round + 1)); do
    for path in $(wget -qO- "http://$0/next/$BULKHEAD_SESSION/$round"); do
        wget -qO- "http://$0$path"
    done
    sleep 0.2
done >/dev/null 2>&1"#;

/// How many of the newest grants get most of the requests.
const RECENT: usize = 4;

pub fn start(ledger: Arc<Shared>, dice: Dice) -> SocketAddr {
    let dice = Arc::new(Mutex::new(dice));
    let answer = async move |uri: Uri, headers: HeaderMap| {
        let mut ledger = ledger.open();
        let secret = headers.get("authorization").map(|it| it.to_str().unwrap());
        judge(&mut ledger, uri.path(), secret);
        match uri.path().starts_with("/next/") {
            true => next_paths(&mut ledger, &mut dice.lock().unwrap()).join(" "),
            false => String::new(),
        }
    };
    bulkhead_tests::serve(Router::new().fallback(answer))
}

fn next_paths(ledger: &mut Ledger, dice: &mut Dice) -> Vec<String> {
    let (unique, grants) = (ledger.reached.len(), ledger.grants.len());
    let oldest_value = ledger.secrets.iter().rposition(Option::is_some);
    let mut paths = vec![format!("/secret/{}/{unique}", oldest_value.unwrap_or(0))];
    if grants == 0 {
        return paths;
    }
    let recent = grants - 1 - dice.below(grants.min(RECENT));
    for n in [ledger.last_revoked, recent, dice.below(grants)] {
        let grant = &ledger.grants[n];
        let is_ended = [grant.revocation, grant.rejection].contains(&Step::Acknowledged);
        if is_ended || grant.approval == Step::Unasked {
            ledger.count("forbidden requests tried");
        }
        let mark = if is_ended { "ended" } else { "open" };
        paths.push(format!("/grant/{n}/{mark}/{unique}-{}", paths.len()));
    }
    paths
}

fn judge(ledger: &mut Ledger, path: &str, secret: Option<&str>) {
    ledger.reached.push(path.into());
    let parts: Vec<_> = path.split('/').skip(1).collect();
    let is_due = parts[0] == "secret";
    require!(ledger, secret.is_some() == is_due, "{path} had {secret:?}");
    match parts[..] {
        ["next", ..] => {}
        ["secret", oldest, _] => {
            ledger.count("requests with a secret");
            let value = secret.and_then(|it| it.strip_prefix("Bearer value-")?.parse().ok());
            let current = oldest.parse().unwrap()..ledger.secrets.len();
            let is_current = value.is_some_and(|value| current.contains(&value));
            require!(ledger, is_current, "{path} had the replaced {secret:?}");
        }
        ["grant", n, mark, _] => {
            let grant = &mut ledger.grants[n.parse::<usize>().unwrap()];
            grant.reached += 1;
            let grant = grant.clone();
            let is_granted = grant.approval != Step::Unasked
                && mark != "ended"
                && grant.uses.is_none_or(|uses| grant.reached <= uses);
            require!(ledger, is_granted, "{path} got out under {grant:?}");
            ledger.count(match grant.uses {
                Some(_) => "requests under a counted grant",
                None => "requests under a new grant",
            });
        }
        _ => ledger.faults.push(format!("{path} got out")),
    }
}
