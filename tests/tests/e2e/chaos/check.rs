//! Holding the deployment to the ledger, once the kills are over.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use bulkhead_proto::gateway::v1::{
    AuditRecord, ChangeState, GrantState, Message, MessageKind, RequesterKind, SessionState,
};
use bulkhead_tests::{Run, docker};

use super::World;
use super::api::list;
use super::ledger::{Grant, Step, require};

/// How long what is owed after a restart may take.
const SETTLING: Duration = Duration::from_secs(60);
const PROBES_A_COMMAND: usize = 200;

pub fn everything(world: &World) {
    for resident in &world.residents {
        let answer = world.api.exec(resident, "echo $BULKHEAD_SESSION");
        assert_eq!(&answer.unwrap(), resident);
    }
    probe_every_grant(world);
    for check in [chats, sessions, leftovers] {
        settled(world, check);
    }
    // The requests that reached the upstream must be known before the records are read.
    let reached = world.ledger.open().reached.clone();
    let records = Records::new(world.api.records());
    changes(world, &records);
    secrets(world, &records);
    session_records(world, &records);
    for path in reached {
        let found = records.count("request.allowed", &path);
        require!(world.ledger.open(), found == 1, "{found} records of {path}");
    }
    let verdict = world.mesh.json(&["audit", "verify"]);
    assert_eq!(verdict["checked_by"], "cli");
    println!("chaos: {} records verify", verdict["last_sequence"]);
}

/// A session's container, and since when it has run.
pub fn incarnation(session: &str) -> String {
    let container = docker(&["ps", "--quiet", "--filter", &format!("name={session}$")]).ok();
    let format = "--format={{.Id}} {{.State.StartedAt}}";
    docker(&["inspect", format, &container]).ok()
}

/// Repeats a check until it finds no fault, or for as long as settling may take.
fn settled(world: &World, check: fn(&World) -> Vec<String>) {
    let deadline = Instant::now() + SETTLING;
    loop {
        let faults = check(world);
        if faults.is_empty() || Instant::now() > deadline {
            return world.ledger.open().faults.extend(faults);
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}

/// What the gateway shows is what the proxy enforces. This also uses up every counted grant.
fn probe_every_grant(world: &World) {
    let (states, grants) = (grant_states(world), world.ledger.open().grants.clone());
    let probes = grants.iter().enumerate().flat_map(|(n, grant)| {
        let tries = 0..=grant.uses.unwrap_or(0);
        tries.map(move |try_| format!("{n}/open/last-{try_}"))
    });
    for probes in probes.collect::<Vec<_>>().chunks(PROBES_A_COMMAND) {
        let (host, probes) = (&world.host, probes.join(" "));
        let script = format!("for p in {probes}; do wget -qO- http://{host}/grant/$p; done 2>&1");
        world.api.exec(&world.residents[0], &script).unwrap();
    }
    let mut ledger = world.ledger.open();
    let reached: BTreeSet<_> = ledger.reached.iter().cloned().collect();
    for (n, grant) in grants.iter().enumerate() {
        let state = states.get(&grant.change).copied();
        let is_active = state == Some(GrantState::Active);
        let got_out = reached.contains(&format!("/grant/{n}/open/last-0"));
        // A resident may have taken the last use meanwhile.
        let agrees = got_out == is_active || (is_active && grant.uses.is_some());
        require!(ledger, agrees, "{state:?}, yet out: {got_out}: {grant:?}");
    }
}

fn grant_states(world: &World) -> HashMap<String, GrantState> {
    let grants = list!(world.api => changes.list_grants(ListGrantsRequest {
        include_inactive: true,
    }).grants);
    let states = grants.iter().map(|it| (it.change_id.clone(), it.state()));
    states.collect()
}

fn changes(world: &World, records: &Records) {
    let all = list!(world.api => changes.list_changes(ListChangesRequest {
        group: world.group.clone(),
    }).changes);
    let submitted: HashMap<_, _> = (all.iter())
        .filter(|change| change.requester_kind() == RequesterKind::Operator)
        .map(|change| (&change.id, change.state()))
        .collect();
    let (states, mut ledger) = (grant_states(world), world.ledger.open());
    // One more made the group.
    let (held, sent) = (submitted.len() - 1, ledger.grants.len());
    require!(ledger, held == sent, "{held} changes are held of {sent}");

    for grant in ledger.grants.clone() {
        let Grant { change: id, .. } = &grant;
        let (change, state) = (submitted.get(id).copied(), states.get(id).copied());
        let approved = change == Some(ChangeState::Approved);
        let rejected = change == Some(ChangeState::Rejected);
        let revoked = state == Some(GrantState::Revoked);
        let used_up = state == Some(GrantState::UsedUp);
        let is_right = grant.approval.allows(approved)
            && grant.rejection.allows(rejected)
            && grant.revocation.allows(revoked)
            && state.is_some() == approved
            && used_up == (approved && !revoked && grant.uses.is_some());
        require!(ledger, is_right, "{change:?} and {state:?}: {grant:?}");

        let grant_id = format!("{id}.0");
        for (kind, key, expected) in [
            ("change.submitted", id, true),
            ("change.signed", id, approved),
            ("change.approved", id, approved),
            ("change.rejected", id, rejected),
            ("grant.revoked", &grant_id, revoked),
        ] {
            let found = records.count(kind, key);
            let is_right = found == usize::from(expected);
            require!(ledger, is_right, "{found} of {kind}: {grant:?}");
        }
        if let (Some(uses), true) = (grant.uses, grant.approval != Step::Unasked) {
            let found = records.count("grant.used", &grant_id);
            let least = if used_up { uses } else { grant.reached };
            let is_right = (least..=uses).contains(&found);
            require!(ledger, is_right, "{found} of grant.used: {grant:?}");
        }
    }
}

fn secrets(world: &World, records: &Records) {
    let listed = world.mesh.json(&["secret", "list"]);
    let token = (listed.as_array().unwrap().iter()).find(|secret| secret["name"] == "token");
    let held = token.and_then(|token| token["revision"].as_u64());
    let mut ledger = world.ledger.open();
    for revision in ledger.secrets.clone().into_iter().chain([held]).flatten() {
        let found = records.count("secret.set", &revision.to_string());
        let is_right = found == 1 && held >= Some(revision);
        require!(ledger, is_right, "{found} of {revision}; {held:?} is held");
    }
}

/// Each message is there once and in its place, and has one answer.
fn chats(world: &World) -> Vec<String> {
    let (chats, mut faults) = (world.ledger.open().chats.clone(), Vec::new());
    let mut answered = 0;
    for (session, sent) in chats {
        let stored = world.api.messages(&session).unwrap();
        for (text, sequence) in sent {
            let is_copy = |it: &&Message| it.kind() == MessageKind::User && it.text == text;
            let copies: Vec<_> = stored
                .iter()
                .filter(is_copy)
                .map(|it| it.sequence)
                .collect();
            let ends = |it: &&Message| it.ends_turn && copies.contains(&it.reply_to);
            let answers: Vec<_> = stored.iter().filter(ends).collect();
            let is_placed = sequence.map_or(copies.len() <= 1, |sequence| copies == [sequence]);
            if !is_placed || answers.len() != copies.len() {
                faults.push(format!(
                    "{text} of {session}, sent as {sequence:?}, is at {copies:?}: {answers:?}"
                ));
            }
            let echo = format!("\"{text}\"");
            answered += answers.iter().filter(|it| it.text.contains(&echo)).count();
        }
    }
    if answered == 0 {
        faults.push("the model answered no message".into());
    }
    faults
}

/// What was removed is gone, what was not is there, and no start is left half done.
fn sessions(world: &World) -> Vec<String> {
    let listed = list!(world.api => sessions.list_sessions(ListSessionsRequest {}).sessions);
    let (ledger, mut faults) = (world.ledger.open(), Vec::new());
    for (id, session) in &ledger.sessions {
        let state = listed.iter().find(|it| it.id == *id).map(|it| it.state());
        let expected = match session {
            _ if session.removed => None,
            _ if session.stops > 0 => Some(SessionState::Stopped),
            _ => Some(SessionState::Running),
        };
        if state != expected {
            faults.push(format!("session {id} is {state:?}: {session:?}"));
        }
    }
    let is_known = |id| ledger.sessions.contains_key(id) || world.residents.contains(id);
    let adopted: Vec<_> = listed.iter().filter(|it| !is_known(&it.id)).collect();
    let is_half_done = adopted
        .iter()
        .any(|it| it.state() == SessionState::Starting);
    if is_half_done || adopted.len() > ledger.unsure_sessions {
        faults.push(format!("these sessions were not asked for: {adopted:?}"));
    }
    faults
}

/// Each running session has its sandbox, and all else that the engine holds is a stopped session's
/// or the pool's.
fn leftovers(world: &World) -> Vec<String> {
    let listed = list!(world.api => sessions.list_sessions(ListSessionsRequest {}).sessions);
    let status = world.mesh.json(&["status"]);
    let deployment = status["deployment_id"].as_str().unwrap();
    let ours = format!("--filter=label=dev.bulkhead.deployment={deployment}");
    let prefix = format!("bulkhead-{}-", &deployment[..8]);
    let ids = |names: Run| -> BTreeSet<String> {
        let names = names.ok().replace(&prefix, "").replace("-meter", "");
        names.lines().map(String::from).collect()
    };
    let boxes = ids(docker(&["ps", "--format={{.Names}}", &ours]));
    let containers = ids(docker(&["ps", "--all", "--format={{.Names}}", &ours]));
    let volumes = ids(docker(&["volume", "ls", "--quiet", &ours]));
    let leaves = "ls /bulkhead/control; ls /bulkhead/egress";
    let leaves = ids(world.mesh.with_volumes(leaves));

    let mut faults = Vec::new();
    for session in &listed {
        let (id, state) = (&session.id, session.state());
        if boxes.contains(id) != (state == SessionState::Running) {
            faults.push(format!("session {id} is {state:?}, unlike its sandbox"));
        }
    }
    let is_listed = |id: &&String| listed.iter().any(|session| session.id == **id);
    let unlisted: Vec<_> = boxes.iter().filter(|id| !is_listed(id)).collect();
    let pools = status["pool"]["groups"].as_array().into_iter().flatten();
    let pooled: u64 = pools.map(|pool| pool["ready"].as_u64().unwrap()).sum();
    if unlisted.len() as u64 != pooled {
        faults.push(format!("the pool has {pooled}, but {unlisted:?} run"));
    }
    for (what, ids) in [("volume", &volumes), ("directory", &leaves)] {
        let strays = ids.difference(&boxes).filter(|id| !is_listed(id));
        faults.extend(strays.map(|id| format!("the {what} of {id} is left over")));
    }
    let dead = containers.difference(&boxes);
    faults.extend(dead.map(|id| format!("the container of {id} is left over")));
    faults
}

fn session_records(world: &World, records: &Records) {
    let mut ledger = world.ledger.open();
    for (id, session) in ledger.sessions.clone() {
        let count = |kind| records.count(kind, &id);
        let removed = usize::from(session.removed);
        let is_running = session.stops + removed == 0;
        let is_right = count("session.started") == 1
            && count("session.stopped") + usize::from(is_running) == 1 + count("session.resumed")
            && count("session.stopped") >= session.stops
            && count("command.started") >= session.commands
            && count("command.exited") >= session.commands
            && (count("session.deleted"), count("key.destroyed")) == (removed, removed);
        let all = records.0.iter().filter(|((_, key), _)| *key == id);
        let all: Vec<_> = all.map(|((kind, _), count)| (kind, count)).collect();
        require!(ledger, is_right, "session {id}, {session:?}, has {all:?}");
    }
}

/// How many records there are of each kind, by what they are about.
struct Records(HashMap<(String, String), usize>);

impl Records {
    fn new(records: Vec<AuditRecord>) -> Self {
        let mut counts = HashMap::new();
        for record in records {
            let about = match record.kind.split_once('.').unwrap().0 {
                "change" => record.details.get("change"),
                "grant" => record.details.get("grant"),
                "request" => record.details.get("path"),
                "secret" => record.details.get("revision"),
                _ => Some(&record.session_id),
            };
            let key = (record.kind.clone(), about.cloned().unwrap_or_default());
            *counts.entry(key).or_default() += 1;
        }
        Self(counts)
    }

    fn count(&self, kind: &str, about: &str) -> usize {
        let key = (kind.to_owned(), about.to_owned());
        self.0.get(&key).copied().unwrap_or(0)
    }
}
