//! Faults other than a kill. Each fails closed, and costs as little as it can.

mod sockets;
mod storage;

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout};
use std::sync::{Arc, Mutex};

use bulkhead_tests::{BUSYBOX, Deployment, demo, eventually, serve};

/// Answers `ok`, but never a path under `/stall`.
struct Upstream {
    host: String,
    seen: Arc<Mutex<Vec<String>>>,
}

/// A shell in a sandbox. Once it runs, it needs nothing written down.
struct Shell {
    client: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

#[test]
fn a_stalled_upstream_costs_only_its_requests() {
    const STALLED: usize = 8;
    let (mesh, upstream) = (demo(), Upstream::start());
    let group = mesh.group(&format!("image = '{BUSYBOX}'"));
    let grants = ["stall", "open"].map(|path| upstream.grant(mesh, &group, path, ""));
    let session = mesh.session(&group, "runsc");
    let mut shell = Shell::open(mesh, &session);
    let stall = |shell: &mut Shell, path: &str| {
        let url = format!("http://{}/stall/{path}", upstream.host);
        shell.run(&format!(
            "for n in $(seq {STALLED}); do wget -qO- {url} 2>/dev/null & done"
        ));
        eventually("the server has them all", || {
            (upstream.count(&format!("/stall/{path}")) == STALLED).then_some(())
        });
    };

    stall(&mut shell, "first");
    assert_eq!(shell.get(&upstream, "open/meanwhile"), "ok");
    assert_eq!(shell.run("pidof wget | wc -w"), STALLED.to_string());
    mesh.bulkhead(&["grant", "revoke", &grants[0]]).ok();
    assert_eq!(shell.run("wait; echo all were cut"), "all were cut");

    upstream.grant(mesh, &group, "stall", "");
    stall(&mut shell, "second");
    mesh.bulkhead(&["session", "rm", &session]).ok();
}

impl Upstream {
    fn start() -> Self {
        let seen = Arc::<Mutex<Vec<String>>>::default();
        let noted = seen.clone();
        let answer = async move |uri: http::Uri| {
            noted.lock().unwrap().push(uri.path().into());
            if uri.path().starts_with("/stall") {
                std::future::pending::<()>().await;
            }
            "ok"
        };
        let host = serve(axum::Router::new().fallback(answer)).to_string();
        Self { host, seen }
    }

    fn count(&self, path: &str) -> usize {
        let seen = self.seen.lock().unwrap();
        seen.iter().filter(|seen| *seen == path).count()
    }

    /// Submits a change that allows everything under a path, and returns its id.
    fn propose(&self, mesh: &Deployment, group: &str, path: &str, more_keys: &str) -> String {
        let table = format!("host = '{}', paths = ['/{path}/**']{more_keys}", self.host);
        let submit = ["change", "submit", "--kind", "egress", "--group", group];
        mesh.id_from(&[&submit[..], &["--value", &table]].concat())
    }

    /// Approves it too, and returns the grant's id.
    fn grant(&self, mesh: &Deployment, group: &str, path: &str, more_keys: &str) -> String {
        let change = self.propose(mesh, group, path, more_keys);
        mesh.bulkhead(&["change", "approve", &change]).ok();
        format!("{change}.0")
    }
}

impl Shell {
    fn open(mesh: &Deployment, session: &str) -> Self {
        let mut client = mesh.bulkhead(&["exec", session, "--", "sh"]).spawn();
        let lines = BufReader::new(client.stdout.take().unwrap()).lines();
        let mut shell = Self { client, lines };
        assert_eq!(shell.run("echo ready"), "ready");
        shell
    }

    /// Returns what the script printed.
    fn run(&mut self, script: &str) -> String {
        let stdin = self.client.stdin.as_mut().unwrap();
        writeln!(stdin, "{script}\necho; echo END").unwrap();
        let lines = self.lines.by_ref().map(Result::unwrap);
        let printed: Vec<_> = lines.take_while(|line| line != "END").collect();
        printed.join("\n").trim().into()
    }

    /// The body, or wget's complaint with the status.
    fn get(&mut self, upstream: &Upstream, path: &str) -> String {
        self.run(&format!("wget -qO- http://{}/{path} 2>&1", upstream.host))
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.client.wait();
    }
}
