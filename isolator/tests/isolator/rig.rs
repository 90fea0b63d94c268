//! One deployment's isolator, with the test in the gateway's place.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use bulkhead_grants::{Change, Image, Posture, Rule};
use bulkhead_isolator::{Config, HostPaths, PoolConfig};
use bulkhead_mesh::{Channel, Service};
use bulkhead_proto::enforcer::v1::Event;
use bulkhead_proto::gateway::v1::{Runtime, StopReason};
use bulkhead_proto::isolator::v1::isolator_service_client::IsolatorServiceClient;
use bulkhead_proto::isolator::v1::*;
use bulkhead_testkit::{Fixture, eventually};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use crate::docker::{BUSYBOX, attempt, docker, inspect};
use crate::relay::Relay;

pub const GROUP: &str = "agents";
pub const RUNTIMES: [Runtime; 2] = [Runtime::Runc, Runtime::Runsc];

static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in-guest");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/isolator/stand_in.rs");
    let mut rustc = Command::new("rustc");
    rustc.args(["-Ctarget-feature=+crt-static", "-Cstrip=symbols", "-o"]);
    assert!(rustc.args([&program, &source]).status().unwrap().success());
    program
});

/// Dropping it removes all that has its deployment's label.
pub struct Rig {
    pub fixture: Fixture,
    pub config: Config,
    pub relay: Relay,
    service: Option<(CancellationToken, JoinHandle<anyhow::Result<()>>)>,
}

impl Rig {
    pub async fn demo() -> Self {
        let mut rig = Self::unstarted(Posture::Demo);
        rig.boot().await;
        rig
    }

    pub fn unstarted(posture: Posture) -> Self {
        let fixture = Fixture::new(posture);
        let layout = &fixture.layout;
        for parent in [layout.control(), layout.egress(), layout.guest()] {
            fs::set_permissions(parent, Permissions::from_mode(0o755)).unwrap();
        }
        let relay = Relay::listen(&layout.config(Service::Isolator));
        let own_gid = rustix::process::getegid().as_raw();
        let config = Config {
            engine_socket: relay.socket.clone(),
            guest: STAND_IN.clone(),
            meter: env!("CARGO_BIN_EXE_bulkhead-isolator").into(),
            host_paths: HostPaths::Same,
            control_gid: own_gid,
            egress_gid: own_gid,
            max_sessions: 8,
            min_free_bytes: 1,
            pool: PoolConfig {
                size: 0,
                ..PoolConfig::DEFAULT
            },
        };
        Self {
            fixture,
            config,
            relay,
            service: None,
        }
    }

    pub async fn boot(&mut self) {
        let mesh = self.fixture.mesh(Service::Isolator);
        let shutdown = mesh.shutdown.clone();
        let mut task = tokio::spawn(bulkhead_isolator::serve(mesh, self.config.clone()));
        tokio::select! {
            () = self.fixture.until_healthy(Service::Isolator) => {}
            ended = &mut task => panic!("the isolator ended: {ended:?}"),
        }
        self.service = Some((shutdown, task));
        self.fixture.apply(Service::Isolator, &[], &[]).await;
    }

    pub async fn halt(&mut self) {
        let (shutdown, task) = self.service.take().unwrap();
        shutdown.cancel();
        task.await.unwrap().unwrap();
    }

    pub fn client(&self) -> IsolatorServiceClient<Channel> {
        let gateway = self.fixture.mesh(Service::Gateway);
        IsolatorServiceClient::new(gateway.connect(Service::Isolator))
    }

    pub async fn grant(&self, rules: impl IntoIterator<Item = Rule>) -> Change {
        let change = self.fixture.change(self.fixture.proposal(GROUP, rules));
        self.fixture.apply(Service::Isolator, &[&change], &[]).await;
        change
    }

    pub async fn revoke(&self, change: &Change) {
        let ids = [change.id().to_string()];
        self.fixture.apply(Service::Isolator, &[], &ids).await;
    }

    pub async fn try_create(&self, runtime: Runtime) -> Result<Sandbox, Status> {
        let (group, runtime) = (GROUP.into(), runtime.into());
        let request = CreateSandboxRequest { group, runtime };
        let reply = self.client().create_sandbox(request).await?;
        Ok(reply.into_inner().sandbox.unwrap())
    }

    pub async fn create(&self, runtime: Runtime) -> String {
        self.try_create(runtime).await.unwrap().session_id
    }

    pub async fn start(&self, id: &str) -> Result<Sandbox, Status> {
        let session_id = id.into();
        let request = StartSandboxRequest { session_id };
        let reply = self.client().start_sandbox(request).await?;
        Ok(reply.into_inner().sandbox.unwrap())
    }

    /// A new running sandbox: its session's id and its container's name.
    pub async fn run(&self, runtime: Runtime) -> (String, String) {
        let id = self.create(runtime).await;
        assert!(self.start(&id).await.unwrap().running);
        let name = self.name(&id);
        (id, name)
    }

    pub async fn get(&self, id: &str) -> Result<Sandbox, Status> {
        let session_id = id.into();
        let request = GetSandboxRequest { session_id };
        let reply = self.client().get_sandbox(request).await?;
        Ok(reply.into_inner().sandbox.unwrap())
    }

    pub async fn stop(&self, id: &str) {
        let session_id = id.into();
        let request = StopSandboxRequest { session_id };
        self.client().stop_sandbox(request).await.unwrap();
    }

    pub async fn remove(&self, id: &str) {
        let session_id = id.into();
        let request = RemoveSandboxRequest { session_id };
        self.client().remove_sandbox(request).await.unwrap();
    }

    pub async fn events(&self, kind: &str, id: &str) -> Vec<Event> {
        let mut events = self.fixture.events(Service::Isolator).await;
        events.retain(|event| event.kind == kind && event.session_id == id);
        events
    }

    /// Waits for the isolator to say, unasked, that a sandbox ended.
    pub async fn reported_end(&self, id: &str) -> StopReason {
        let report = async || self.events("sandbox.ended", id).await.pop();
        let event = eventually("the sandbox is reported ended", report).await;
        StopReason::from_str_name(&event.details["reason"]).unwrap()
    }

    pub fn name(&self, id: &str) -> String {
        let deployment = self.fixture.deployment.id.as_str();
        format!("bulkhead-{}-{id}", &deployment[..8])
    }

    pub fn label(&self) -> String {
        format!("dev.bulkhead.deployment={}", self.fixture.deployment.id)
    }

    pub fn containers(&self) -> Vec<String> {
        self.labelled(&["ps", "--all", "--format={{.Names}}"])
    }

    pub fn volumes(&self) -> Vec<String> {
        self.labelled(&["volume", "ls", "--quiet"])
    }

    /// Imports the busybox image's shell with what `add` puts beside it.
    pub fn import(&self, changes: &[&str], add: impl FnOnce(&Path)) -> Image {
        let scratch = tempfile::tempdir().unwrap();
        let (root, archive) = (scratch.path().join("root"), scratch.path().join("root.tar"));
        fs::create_dir(&root).unwrap();
        let label = self.label();
        let source = docker(&["create", "--label", &label, BUSYBOX]);
        docker(&["cp", &format!("{source}:/bin"), root.to_str().unwrap()]);
        docker(&["rm", &source]);
        add(&root);
        let mut tar = tar::Builder::new(fs::File::create(&archive).unwrap());
        tar.follow_symlinks(false);
        tar.append_dir_all(".", root).unwrap();
        tar.finish().unwrap();

        let label = format!("LABEL {label}");
        let mut import = vec!["import", "--change", &label];
        import.extend(changes.iter().flat_map(|change| ["--change", change]));
        import.push(archive.to_str().unwrap());
        let (name, id) = ("imported".into(), docker(&import));
        Image { name, id }
    }

    fn labelled(&self, list: &[&str]) -> Vec<String> {
        let filter = format!("--filter=label={}", self.label());
        let listing = attempt(&[list, &[&filter]].concat()).stdout;
        let listing = String::from_utf8_lossy(&listing);
        listing.lines().map(Into::into).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Some((shutdown, _)) = &self.service {
            shutdown.cancel();
        }
        let remove = |command: &[&str], names: Vec<String>| {
            for name in names {
                attempt(&[command, &[&name]].concat());
            }
        };
        // The engine may still be making a container when the first round lists them.
        for _ in 0..2 {
            remove(&["rm", "--force", "--volumes"], self.containers());
            remove(&["volume", "rm"], self.volumes());
            remove(&["rmi"], self.labelled(&["images", "--quiet"]));
        }
    }
}

pub fn busybox() -> Rule {
    let id = inspect("image", BUSYBOX)["Id"].as_str().unwrap().into();
    let name = BUSYBOX.into();
    Rule::Image(Image { name, id })
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T, Status>, code: Code, words: &str) {
    let status = result.unwrap_err();
    assert_eq!(status.code(), code, "{status}");
    assert!(status.message().contains(words), "{status}");
}
