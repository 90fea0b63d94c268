//! One proxy, with its keyvault, a server and a session.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use bulkhead_grants::{Api, Change, EgressRule, Grant, ModelRule, Posture, Rule, SessionId};
use bulkhead_mesh::{Channel, Database, Service};
use bulkhead_proto::egress::v1::egress_service_client::EgressServiceClient;
use bulkhead_proto::egress::v1::{GetUsageRequest, OpenSessionRequest};
use bulkhead_proto::gateway::v1::Usage;
use bulkhead_proto::sandbox::EGRESS_SOCKET;
use bulkhead_testkit::{Fixture, eventually};
use ipnet::IpNet;
use tokio::runtime::{Handle, Runtime};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::clock::Clock;
use crate::sandbox::Sandbox;
use crate::server::Server;
use crate::vault::Vault;

pub const SECRET: &str = "sk-canary-7f3a9c41";
pub const GROUP: &str = "dev";
pub const PROXY: Service = Service::EgressProxy;
const JOURNAL: [&str; 2] = ["journal-v1-a", "journal-v1-b"];

/// Every name that a test uses is here, so that none is ever looked up for real.
const HOSTS: &str = r#"
[hosts]
"site.test" = "127.0.0.1"
"other.test" = "127.0.0.1"
"model.test" = "127.0.0.1"
"uncertified.test" = "127.0.0.1"
"refused.test" = "127.0.0.1"
"evilsite.test" = "127.0.0.1"
"a.site.test" = "127.0.0.1"
"first.wild.test" = "127.0.0.1"
"second.wild.test" = "127.0.0.1"
"unrecorded.wild.test" = "127.0.0.1"
"demo-model.test" = "127.0.0.1"
"#;

/// What every proxy in this process has logged, down to debug level.
pub static LOG: Mutex<String> = Mutex::new(String::new());

pub struct World {
    pub fixture: Fixture,
    pub server: Arc<Server>,
    pub vault: Arc<Vault>,
    pub sandbox: Sandbox,
    /// The proxy's own, so that it can be killed.
    runtime: Process,
}

struct Process {
    runtime: Option<Runtime>,
    shutdown: CancellationToken,
    serving: JoinHandle<()>,
}

impl World {
    pub async fn new() -> Self {
        Self::with(Posture::Hardened, |_| String::new()).await
    }

    pub async fn with(posture: Posture, settings: impl FnOnce(&Server) -> String) -> Self {
        Self::build(posture, settings, None).await
    }

    /// The proxy's time stands still, except as the test moves it.
    pub async fn with_clock() -> (Self, Clock) {
        let clock = Clock::start();
        let world = Self::build(Posture::Hardened, |_| String::new(), Some(&clock)).await;
        clock.pause().await;
        (world, clock)
    }

    async fn build(
        posture: Posture,
        settings: impl FnOnce(&Server) -> String,
        clock: Option<&Clock>,
    ) -> Self {
        capture_logs();
        tokio::spawn(fail_if_hung());
        let (fixture, server) = (Fixture::new(posture), Server::start().await);
        let config = fixture.layout.config(PROXY);
        fs::write(config.join("proxy.toml"), settings(&server) + HOSTS).unwrap();
        fs::create_dir(config.join("ca")).unwrap();
        fs::write(config.join("ca/test.pem"), &server.ca_pem).unwrap();
        let vault = Vault::start(fixture.mesh(Service::Keyvault), SECRET);
        fixture.until_healthy(Service::Keyvault).await;
        let runtime = match clock {
            Some(clock) => Process::start_on(&clock.runtime, &fixture, "").await,
            None => Process::start(&fixture, "").await,
        };
        fixture.apply(PROXY, &[], &[]).await;
        vault.until_acknowledged(1).await;
        let sandbox = open(&fixture, GROUP).await;
        Self {
            fixture,
            server,
            vault,
            sandbox,
            runtime,
        }
    }

    /// Ends the proxy with no chance to finish anything, and starts another.
    pub async fn kill_and_restart(&mut self, own_ports: &str) {
        self.kill().await;
        self.restart(own_ports).await;
    }

    pub async fn kill(&mut self) {
        // Dropping a runtime runs destructors, and a kill would not let them write.
        let journal = self.read_journal();
        let runtime = self.runtime.runtime.take();
        tokio::task::spawn_blocking(|| drop(runtime)).await.unwrap();
        self.write_journal(&journal);
    }

    pub async fn restart(&mut self, own_ports: &str) {
        self.runtime = Process::start(&self.fixture, own_ports).await;
        self.fixture.apply(PROXY, &[], &[]).await;
    }

    /// Asks the proxy to stop, and waits until it has.
    pub async fn shut_down(&mut self) {
        self.runtime.shutdown.cancel();
        (&mut self.runtime.serving).await.unwrap();
    }

    pub fn read_journal(&self) -> [Vec<u8>; 2] {
        let state = self.fixture.layout.state(PROXY);
        JOURNAL.map(|name| fs::read(state.join(name)).unwrap())
    }

    pub fn write_journal(&self, contents: &[Vec<u8>; 2]) {
        let state = self.fixture.layout.state(PROXY);
        for (name, contents) in JOURNAL.iter().zip(contents) {
            fs::write(state.join(name), contents).unwrap();
        }
    }

    /// Has the database take no more of the journal, and has the proxy find that out by a refusal.
    pub async fn jam_journal(&self) {
        self.hold_journal().await;
        assert_eq!(self.sandbox.get("/").await.rule(), "bad_request");
        let usage = self.api().get_usage(GetUsageRequest::default()).await;
        assert!(usage.unwrap_err().message().contains("free disk space"));
    }

    pub async fn hold_journal(&self) {
        let full =
            "CREATE TRIGGER held BEFORE INSERT ON outbox BEGIN SELECT raise(FAIL, 'full'); END";
        self.edit_database(full).await;
    }

    pub async fn release_journal(&self) {
        self.edit_database("DROP TRIGGER held").await;
    }

    pub async fn edit_database(&self, sql: &'static str) {
        let state = self.fixture.layout.state(PROXY);
        let database = Database::open(&state).await.unwrap();
        sqlx::raw_sql(sql)
            .execute(database.durable())
            .await
            .unwrap();
    }

    pub async fn open(&self, group: &str) -> Sandbox {
        open(&self.fixture, group).await
    }

    pub fn api(&self) -> EgressServiceClient<Channel> {
        api(&self.fixture)
    }

    pub async fn grant(&self, grant: impl Into<Grant>) -> Change {
        let change = self.fixture.change(self.fixture.proposal(GROUP, [grant]));
        self.fixture.apply(PROXY, &[&change], &[]).await;
        change
    }

    pub async fn revoke(&self, change: &Change) {
        self.fixture
            .apply(PROXY, &[], &[change.id().to_string()])
            .await;
    }

    /// A host on the server's TLS port.
    pub fn authority(&self, host: &str) -> String {
        format!("{host}:{}", self.server.tls)
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://{}{path}", self.authority("site.test"))
    }

    /// Reads of site.test, as changed by `edit`.
    pub fn site(&self, edit: impl FnOnce(&mut EgressRule)) -> Rule {
        let mut rule = EgressRule::new(self.authority("site.test").parse().unwrap());
        rule.addresses = loopback();
        edit(&mut rule);
        Rule::Egress(rule)
    }

    pub fn site_with_secret(&self, auth: &str) -> Rule {
        self.site(|rule| (rule.secret, rule.auth) = ("token".parse().ok(), auth.parse().unwrap()))
    }

    /// Any model at model.test, with the secret, as changed by `edit`.
    pub fn model(&self, api: Api, edit: impl FnOnce(&mut ModelRule)) -> Rule {
        let url = format!("https://{}", self.authority("model.test"));
        let mut rule = ModelRule::new(api, url.parse().unwrap());
        (rule.secret, rule.addresses) = ("key".parse().ok(), loopback());
        edit(&mut rule);
        Rule::Model(rule)
    }

    /// The details of each event of a kind.
    pub async fn events(&self, kind: &str) -> Vec<HashMap<String, String>> {
        let events = self.fixture.events(PROXY).await.into_iter();
        let events = events.filter(|event| event.kind == kind);
        events
            .map(|event| event.details.into_iter().collect())
            .collect()
    }

    pub async fn last_proposal(&self) -> Rule {
        let blocked = self.events("request.blocked").await.pop().unwrap();
        serde_json::from_str(&blocked["proposal"]).unwrap()
    }

    /// All usage, once this many calls have been charged.
    pub async fn usage(&self, calls: usize) -> Vec<Usage> {
        let charged = async || (self.events("model.usage").await.len() >= calls).then_some(());
        eventually("the calls are charged", charged).await;
        let usage = self.api().get_usage(GetUsageRequest::default()).await;
        usage.unwrap().into_inner().usage
    }
}

pub fn loopback() -> Vec<IpNet> {
    vec!["127.0.0.1/32".parse().unwrap()]
}

fn api(fixture: &Fixture) -> EgressServiceClient<Channel> {
    EgressServiceClient::new(fixture.mesh(Service::Gateway).connect(PROXY))
}

async fn open(fixture: &Fixture, group: &str) -> Sandbox {
    let id = SessionId::generate();
    let directory = fixture.layout.egress().join(id.as_str());
    fs::create_dir(&directory).unwrap();
    let request = OpenSessionRequest {
        session_id: id.to_string(),
        group: group.to_owned(),
    };
    let opened = api(fixture).open_session(request).await.unwrap();
    Sandbox {
        id,
        socket: directory.join(EGRESS_SOCKET),
        ca_pem: opened.into_inner().ca_certificate_pem,
    }
}

impl Process {
    async fn start(fixture: &Fixture, own_ports: &str) -> Self {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).enable_all().build().unwrap();
        let mut process = Self::start_on(runtime.handle(), fixture, own_ports).await;
        process.runtime = Some(runtime);
        process
    }

    async fn start_on(runtime: &Handle, fixture: &Fixture, own_ports: &str) -> Self {
        let mesh = fixture.mesh(PROXY);
        let shutdown = mesh.shutdown.clone();
        let serving = bulkhead_egress_proxy::serve(mesh, own_ports.parse().unwrap());
        let process = Self {
            serving: runtime.spawn(async { serving.await.unwrap() }),
            runtime: None,
            shutdown,
        };
        fixture.until_healthy(PROXY).await;
        process
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}

/// Many tests wait for a connection to be cut, and would wait for ever if it were not.
async fn fail_if_hung() {
    tokio::time::sleep(Duration::from_secs(100)).await;
    let test = std::thread::current();
    // Not `eprintln!`, whose captured output the exit would lose.
    let _ = writeln!(std::io::stderr(), "{:?} hung", test.name());
    std::process::exit(1);
}

fn capture_logs() {
    struct Capture;

    impl Write for Capture {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            LOG.lock()
                .unwrap()
                .push_str(&String::from_utf8_lossy(bytes));
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    static CAPTURING: Once = Once::new();
    CAPTURING.call_once(|| {
        let logs = tracing_subscriber::fmt().with_env_filter("debug,h2=info,sqlx=info");
        logs.with_ansi(false).with_writer(|| Capture).init();
    });
}
