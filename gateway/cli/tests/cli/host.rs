//! A home with the operator `alice`, its gateway, and ways to run the binary there.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_grants::{Change, ChangeId, EgressRule, Posture, Requester, Rule, Trust};
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_testkit::{Fixture, Terminal};
use secrecy::ExposeSecret;
use serde_json::Value;
use tonic::Status;

use crate::gateway::{Gateway, Seen};

pub const BINARY: &str = env!("CARGO_BIN_EXE_bulkhead");
pub const SESSION: &str = "0123456789abcdef";
/// Clears the screen, starts a line, reverses text, and hides two characters.
pub const HOSTILE: &str = "evil\x1b[2J\r\nforged\u{202e}\u{9b}\u{e0041}";

pub struct Host {
    pub fixture: Fixture,
    pub gateway: Gateway,
    pub root: PathBuf,
}

impl Host {
    pub fn new() -> Self {
        Self::with(Gateway::start(None))
    }

    pub fn with(gateway: Gateway) -> Self {
        let fixture = Fixture::new(Posture::Hardened);
        let root = fixture.layout.trust().parent().unwrap().to_owned();
        let alice = root.join("operators/alice");
        fs::create_dir_all(&alice).unwrap();
        fs::write(alice.join("token"), fixture.token.expose_secret()).unwrap();
        fs::write(alice.join("key"), fixture.key.to_openssh()).unwrap();
        fs::write(
            root.join("address"),
            format!("http://127.0.0.1:{}\n", gateway.port),
        )
        .unwrap();
        Self {
            fixture,
            gateway,
            root,
        }
    }

    pub fn trust(&self) -> Trust {
        Trust::load(&self.fixture.layout.trust()).unwrap()
    }

    /// A program that sees this home and none of the user's settings.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("BULKHEAD_HOME", &self.root)
            .current_dir(&self.root);
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(BINARY);
        command.args(line.split_whitespace()).stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        self.pipe(line, b"")
    }

    pub fn pipe(&self, line: &str, input: &[u8]) -> Ran {
        let mut child = self.command(line).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
        std::thread::spawn(move || stdin.write_all(&input));
        Ran::of(child)
    }

    /// Runs it on a real terminal, without colour.
    pub fn terminal(&self, line: &str) -> Terminal {
        self.terminal_after_typing(line, "")
    }

    pub fn terminal_after_typing(&self, line: &str, keys: &str) -> Terminal {
        let mut command = self.program("setsid");
        command
            .args(["--ctty", BINARY])
            .args(line.split_whitespace());
        command.env("TERM", "vt220").env("NO_COLOR", "1");
        Terminal::spawn(command, keys)
    }

    /// The agent in [`SESSION`] asks for a host.
    pub fn request_for(&self, host: &str) -> Change {
        let rule = Rule::Egress(EgressRule::new(host.parse().unwrap()));
        let mut proposal = self.fixture.proposal("dev", [rule]);
        proposal.requester = Requester::Agent(SESSION.parse().unwrap());
        self.fixture.change(proposal)
    }

    /// Serves the change RPCs from these records. Listings ignore their filters.
    pub fn hold(&self, records: impl IntoIterator<Item = pb::Change>) -> Held {
        let records = Arc::new(Mutex::new(Vec::from_iter(records)));
        let find = |state: Option<pb::ChangeState>| {
            let records = records.clone();
            move |id: &str| {
                let mut records = records.lock().unwrap();
                let record = records.iter_mut().find(|record| record.id == id);
                let record = record.ok_or_else(|| Status::not_found("there is no such change"))?;
                record.set_state(state.unwrap_or(record.state()));
                Ok::<_, Status>(Some(record.clone()))
            }
        };
        let (gateway, get) = (&self.gateway, find(None));
        let [approve, reject] =
            [pb::ChangeState::Approved, pb::ChangeState::Rejected].map(|state| find(Some(state)));
        let (listed, stored) = (records.clone(), records.clone());

        gateway.always("ListGrants", pb::ListGrantsResponse::default());
        gateway.on("GetChange", move |request: pb::GetChangeRequest| {
            get(&request.id).map(|change| pb::GetChangeResponse { change })
        });
        gateway.on("ListChanges", move |(): ()| {
            Ok(pb::ListChangesResponse {
                changes: listed.lock().unwrap().clone(),
                next_page_token: String::new(),
            })
        });
        gateway.on("SubmitChange", move |request: pb::SubmitChangeRequest| {
            let Some(pb::submit_change_request::Source::Document(bytes)) = request.source else {
                return Err(Status::invalid_argument(
                    "the client must build its own document",
                ));
            };
            let change = Some(pending(&Change::parse(bytes).unwrap()));
            stored.lock().unwrap().extend(change.clone());
            Ok(pb::SubmitChangeResponse { change })
        });
        Held {
            approvals: gateway.on("ApproveChange", move |request: pb::ApproveChangeRequest| {
                approve(&request.id).map(|change| pb::ApproveChangeResponse { change })
            }),
            rejections: gateway.on("RejectChange", move |request: pb::RejectChangeRequest| {
                reject(&request.id).map(|change| pb::RejectChangeResponse { change })
            }),
            records,
        }
    }

    /// Lists the first grant of each change as active, under a false summary.
    pub fn list_grants_of(&self, changes: &[&Change]) {
        let grant = |change: &&Change| pb::Grant {
            id: format!("{}.0", change.id()),
            state: pb::GrantState::Active.into(),
            summary: "forged summary".into(),
            ..Default::default()
        };
        let reply = pb::ListGrantsResponse {
            grants: changes.iter().map(grant).collect(),
            next_page_token: String::new(),
        };
        self.gateway.always("ListGrants", reply);
    }

    /// Creates [`SESSION`] for any request, and lets it be stopped and deleted.
    pub fn offer_session(&self, workspace: pb::Workspace) -> Seen<pb::CreateSessionRequest> {
        let session = Some(pb::Session {
            id: SESSION.into(),
            runtime: pb::Runtime::Runsc.into(),
            workspace: workspace.into(),
            ..Default::default()
        });
        let stopped = pb::StopSessionResponse {
            session: session.clone(),
        };
        self.gateway.always("StopSession", stopped);
        self.gateway.always("DeleteSession", ());
        self.gateway.on("CreateSession", move |_| {
            let session = session.clone();
            Ok(pb::CreateSessionResponse { session })
        })
    }
}

pub struct Held {
    pub records: Arc<Mutex<Vec<pb::Change>>>,
    pub approvals: Seen<pb::ApproveChangeRequest>,
    pub rejections: Seen<pb::RejectChangeRequest>,
}

impl Held {
    /// The one change that was signed, as an enforcer would verify it.
    pub fn signed(&self, host: &Host) -> Change {
        let approval = self.approvals.only();
        let records = self.records.lock().unwrap();
        let record = records
            .iter()
            .find(|record| record.id == approval.id)
            .unwrap();
        let verified = host
            .trust()
            .verify_change(&record.document, &[approval.signature]);
        verified.unwrap().into_parts().0
    }
}

/// A record whose document is true, and whose description of it is not.
pub fn pending(change: &Change) -> pb::Change {
    pb::Change {
        id: change.id().to_string(),
        document: change.bytes().to_vec(),
        state: pb::ChangeState::Pending.into(),
        group: "forged-group".into(),
        kinds: vec!["forged-kind".into()],
        summary: vec!["+ forged summary".into()],
        warnings: vec!["forged warning".into()],
        requester: "forged-requester".into(),
        reason: "forged reason".into(),
        quorum: 1,
        ..Default::default()
    }
}

pub fn approved_by(change: &Change, names: &[&str]) -> pb::Change {
    pb::Change {
        state: pb::ChangeState::Approved.into(),
        approved_by: names.iter().map(ToString::to_string).collect(),
        ..pending(change)
    }
}

pub fn start_of(id: &ChangeId) -> &str {
    &id.as_str()[..12]
}

/// A finished run of the binary.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Kills a child that hangs, which then has no exit code.
    pub fn of(child: Child) -> Self {
        let (pid, (done, wait)) = (
            rustix::process::Pid::from_child(&child),
            std::sync::mpsc::channel(),
        );
        std::thread::spawn(move || {
            if wait.recv_timeout(PATIENCE).is_err() {
                let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
            }
        });
        let output = child.wait_with_output().unwrap();
        let _ = done.send(());
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            bytes: output.stdout,
        }
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    /// The last line of stderr is the one error, and holds `words`.
    #[track_caller]
    pub fn fails(self, code: i32, words: &str) -> Self {
        let last = self.stderr.lines().last().unwrap_or_default();
        assert!(
            last.starts_with("error: ") && last.contains(words),
            "{}",
            self.stderr
        );
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }
}

const PATIENCE: Duration = Duration::from_secs(30);

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool, context: impl Fn() -> String) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting: {}", context());
        std::thread::sleep(Duration::from_millis(5));
    }
}
