//! The operators. Each goes on until the kills are over, and panics at a verdict that it should
//! never get, such as that its session has stopped.

use bulkhead_proto::gateway::v1::submit_change_request::{Draft, Source};
use bulkhead_proto::gateway::v1::{Runtime, SessionState};
use serde_json::Value;
use tonic::{Code, Status};

use super::World;
use super::api::{Reply, call, is_outage, persist};
use super::dice::Dice;
use super::ledger::{Grant, Step};

pub const WORKERS: [fn(&World, &mut Dice); 4] = [decide, rotate, chat, churn];

/// How the gateway says that a decision holds, though some enforcer has yet to confirm it.
const RECORDED: &str = "the decision is recorded";
const MESSAGES_A_SESSION: usize = 20;

/// Submits changes. It leaves some, rejects some and approves the rest, and revokes older ones.
fn decide(world: &World, dice: &mut Dice) {
    let (api, mut revocable) = (&world.api, Vec::new());
    while !world.is_calm() {
        let (n, id) = submit(world, dice.one_in(3).then(|| 1 + dice.below(3)));
        dice.pause(100);
        if dice.one_in(5) {
            let reject =
                || call!(api => changes.reject_change(RejectChangeRequest { id: id.clone(), }));
            world.decide(dice, "rejections", n, |it| &mut it.rejection, reject);
        } else if !dice.one_in(10) {
            let approve =
                || call!(api => changes.approve_change(ApproveChangeRequest { id: id.clone(), }));
            if world.decide(dice, "approvals", n, |it| &mut it.approval, approve) {
                revocable.push((n, format!("{id}.0")));
            }
        }
        dice.pause(300);
        if !revocable.is_empty() && dice.one_in(2) {
            let (n, id) = revocable.swap_remove(dice.below(revocable.len()));
            let revoke =
                || call!(api => changes.revoke_grant(RevokeGrantRequest { id: id.clone(), }));
            if world.decide(dice, "revocations", n, |it| &mut it.revocation, revoke) {
                world.ledger.open().last_revoked = n;
            }
        }
    }
}

fn submit(world: &World, uses: Option<usize>) -> (usize, String) {
    let n = world.ledger.open().grants.len();
    let counted = uses.map_or(String::new(), |uses| format!(", uses = {uses}"));
    let draft = Source::Draft(Draft {
        group: world.group.clone(),
        kind: "egress".into(),
        value: format!(
            "host = '{}', paths = ['/grant/{n}/**']{counted}",
            world.host
        ),
        ..Default::default()
    });
    let submitted = persist(|| {
        let source = Some(draft.clone());
        world.noting(call!(world.api => changes.submit_change(SubmitChangeRequest { source, })))
    });
    let change = submitted.unwrap().change.unwrap().id;
    world.ledger.open().grants.push(Grant {
        change: change.clone(),
        uses,
        ..Default::default()
    });
    (n, change)
}

/// Gives the secret one new value after another.
fn rotate(world: &World, dice: &mut Dice) {
    let origin = format!("http://{}", world.host);
    for value in (0..).take_while(|_| !world.is_calm()) {
        world.ledger.open().secrets.push(None);
        let set = ["--json", "secret", "set", "token", "--host", &origin];
        let ran = (world.mesh.bulkhead(&set).stdin(format!("value-{value}"))).run();
        if ran.code == 0 {
            let secret: Value = serde_json::from_slice(&ran.stdout).unwrap();
            let mut ledger = world.ledger.open();
            ledger.secrets[value] = Some(secret["revision"].as_u64().unwrap());
            ledger.count("secrets set");
        }
        dice.pause(800);
    }
}

/// Sends each message once. Now and then it stops its session in mid turn, and starts another.
fn chat(world: &World, dice: &mut Dice) {
    loop {
        let id = world.create("dev-agent", Runtime::Unspecified);
        for n in 0..MESSAGES_A_SESSION {
            dice.pause(400);
            let text = format!("message {n}");
            let sent = call!(world.api => sessions.send_message(SendMessageRequest {
                session_id: id.clone(),
                text: text.clone(),
            }));
            let sequence = match world.noting(sent) {
                Err(status) if is_outage(&status) => None,
                sent => Some(sent.unwrap().message.unwrap().sequence),
            };
            let mut ledger = world.ledger.open();
            if sequence.is_some() {
                ledger.count("messages");
            }
            (ledger.chats.entry(id.clone()).or_default()).push((text, sequence));
            if world.is_calm() {
                return;
            }
        }
        world.stop(&id);
    }
}

/// Takes sessions through their lives, and leaves a few stopped.
fn churn(world: &World, dice: &mut Dice) {
    while !world.is_calm() {
        let runtime = [Runtime::Runc, Runtime::Runsc][dice.below(2)];
        let on_disk = dice.one_in(3);
        let id = world.create(&world.transient[usize::from(on_disk)], runtime);
        assert_eq!(world.exec(&id, "echo $BULKHEAD_SESSION | tee work"), id);
        if on_disk {
            world.stop(&id);
            world.resume(&id);
            assert_eq!(world.exec(&id, "cat work"), id);
        }
        if dice.one_in(2) {
            world.stop(&id);
            if dice.one_in(4) {
                continue;
            }
        }
        world.remove(&id);
    }
}

impl World {
    /// Returns whether it was acknowledged. Half of those that fail are left unsure, so that no
    /// retry makes good what a recovery should.
    fn decide<T>(
        &self,
        dice: &mut Dice,
        what: &str,
        n: usize,
        step: fn(&mut Grant) -> &mut Step,
        mut call: impl FnMut() -> Reply<T>,
    ) -> bool {
        *step(&mut self.ledger.open().grants[n]) = Step::Unsure;
        let gives_up = dice.one_in(2);
        let acknowledged = persist(|| match self.noting(call()) {
            Err(status) if status.message().contains(RECORDED) => Ok(true),
            Err(status) if is_outage(&status) && gives_up => Ok(false),
            reply => reply.map(|_| true),
        });
        if !acknowledged.unwrap() {
            return false;
        }
        let mut ledger = self.ledger.open();
        *step(&mut ledger.grants[n]) = Step::Acknowledged;
        ledger.count(what);
        true
    }

    fn create(&self, group: &str, runtime: Runtime) -> String {
        let created = persist(|| {
            let (group, runtime) = (group.into(), runtime.into());
            let created = call!(self.api => sessions.create_session(CreateSessionRequest { group, runtime, }));
            self.ledger.open().unsure_sessions += usize::from(created.is_err());
            self.noting(created)
        });
        let id = created.unwrap().session.unwrap().id;
        let mut ledger = self.ledger.open();
        ledger.sessions.insert(id.clone(), Default::default());
        ledger.count("sessions created");
        id
    }

    fn exec(&self, id: &str, script: &str) -> String {
        let printed = persist(|| self.noting(self.api.exec(id, script))).unwrap();
        self.ledger.open().sessions.get_mut(id).unwrap().commands += 1;
        printed
    }

    fn stop(&self, id: &str) {
        let stop =
            || call!(self.api => sessions.stop_session(StopSessionRequest { id: id.into(), }));
        persist(|| self.noting(stop())).unwrap();
        self.ledger.open().sessions.get_mut(id).unwrap().stops += 1;
    }

    fn resume(&self, id: &str) {
        let resumed = persist(|| {
            match self.api.session(id)?.state() {
                SessionState::Running => return Ok(()),
                SessionState::Starting => return Err(Status::unavailable("it is half resumed")),
                _ => {}
            }
            let resumed =
                call!(self.api => sessions.resume_session(ResumeSessionRequest { id: id.into(), }));
            self.noting(resumed).map(drop)
        });
        resumed.unwrap();
    }

    fn remove(&self, id: &str) {
        let mut is_retry = false;
        let removed = persist(|| {
            let removed =
                call!(self.api => sessions.delete_session(DeleteSessionRequest { id: id.into(), }));
            match (self.noting(removed), std::mem::replace(&mut is_retry, true)) {
                (Err(status), true) if status.code() == Code::NotFound => Ok(()),
                (removed, _) => removed.map(drop),
            }
        });
        removed.unwrap();
        let mut ledger = self.ledger.open();
        ledger.sessions.get_mut(id).unwrap().removed = true;
        ledger.count("sessions removed");
    }

    fn noting<T>(&self, reply: Reply<T>) -> Reply<T> {
        if reply.as_ref().is_err_and(is_outage) {
            self.ledger.open().count("calls that met an outage");
        }
        reply
    }
}
