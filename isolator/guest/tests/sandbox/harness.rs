//! A container built as the isolator builds one, and the host's ends of its sockets.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use bulkhead_proto::guest::v1::ConfigureRequest;
use bulkhead_proto::guest::v1::guest_service_client::GuestServiceClient;
use bulkhead_proto::sandbox::*;
use hyper_util::rt::TokioIo;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tonic::transport::{Channel, Endpoint};

pub const SESSION: &str = "s-test";
pub const KEY: [u8; 32] = [7; 32];
pub const CA: &str = "the sandboxes' CA\n";
pub const MAX_PROCESSES: &str = "100";
pub const SYSCALLS: &str = "/syscalls";
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Sandbox {
    pub runtime: &'static str,
    pub client: GuestServiceClient<Channel>,
    pub container: Container,
    control: UnixListener,
    connection: std::os::unix::net::UnixStream,
}

/// Removed on drop, so on failure too.
pub struct Container {
    pub name: String,
    directory: TempDir,
}

impl Sandbox {
    pub async fn start(runtime: &'static str, workspace: &str) -> Self {
        let container = Container::new();
        let output = container.run(runtime, workspace, &["--detach"]);
        assert!(output.status.success(), "{output:?}");
        // Only now, so that the guest's first dials fail.
        let control = container.listen("control", CONTROL_SOCKET);
        let (client, connection) = in_time("the guest's first dial", accept(&control)).await;
        Self {
            runtime,
            client,
            container,
            control,
            connection,
        }
    }

    /// Cuts the connection, as a gateway that is killed would, and takes the guest's next.
    pub async fn reconnect(&mut self) {
        self.connection.shutdown(std::net::Shutdown::Both).unwrap();
        (self.client, self.connection) = accept(&self.control).await;
    }

    pub fn listen_as_proxy(&self) -> UnixListener {
        self.container.listen("egress", EGRESS_SOCKET)
    }
}

async fn accept(
    control: &UnixListener,
) -> (GuestServiceClient<Channel>, std::os::unix::net::UnixStream) {
    let (mut stream, _) = control.accept().await.unwrap();
    let mut greeting = [0; GREETING.len()];
    stream.read_exact(&mut greeting).await.unwrap();
    assert_eq!(greeting, GREETING);

    let stream = stream.into_std().unwrap();
    let connection = stream.try_clone().unwrap();
    let mut stream = Some(TokioIo::new(UnixStream::from_std(stream).unwrap()));
    let once = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("it has ended")));
    let endpoint = Endpoint::from_static("http://guest");
    let mut client = GuestServiceClient::new(endpoint.connect_with_connector(once).await.unwrap());
    client.configure(configuration()).await.unwrap();
    (client, connection)
}

pub fn configuration() -> ConfigureRequest {
    ConfigureRequest {
        session_id: SESSION.into(),
        session_key: KEY.into(),
        ca_certificate_pem: CA.into(),
    }
}

impl Container {
    pub fn new() -> Self {
        let directory = TempDir::with_prefix("bulkhead-guest-test-").unwrap();
        for leaf in ["control", "egress"] {
            let path = directory.path().join(leaf);
            fs::create_dir(&path).unwrap();
            fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
        }
        let name = directory.path().file_name().unwrap().display().to_string();
        Self { name, directory }
    }

    /// Docker's own seccomp profile is off, so that whatever is refused, the guest refused it.
    pub fn run(&self, runtime: &str, workspace: &str, flags: &[&str]) -> Output {
        let guest = Path::new(env!("CARGO_BIN_EXE_bulkhead-guest"));
        let syscalls = guest.with_file_name("examples/syscalls");
        assert!(
            syscalls.exists(),
            "run `cargo test -p bulkhead-guest`, which builds the examples"
        );

        let mut docker = Command::new("docker");
        docker.args([
            "run",
            "--name",
            &self.name,
            "--runtime",
            runtime,
            "--network=none",
        ]);
        docker.args([
            "--read-only",
            "--cap-drop=ALL",
            "--security-opt=seccomp=unconfined",
        ]);
        docker.args([
            "--env=FROM_IMAGE=yes",
            "--env=HTTPS_PROXY=http://image.test",
        ]);
        docker.arg(format!("--user={UID}:{UID}")).args(flags);
        let exec = if workspace == "disk" {
            "exec"
        } else {
            "noexec"
        };
        for (path, exec) in [(DATA_DIR, exec), ("/tmp", exec), (RUN_DIR, "noexec")] {
            docker.arg(format!(
                "--tmpfs={path}:{exec},nosuid,nodev,mode=0700,uid={UID},gid={UID}"
            ));
        }
        for (source, target) in [
            (guest, GUEST),
            (&syscalls, SYSCALLS),
            (&self.path("control"), CONTROL_DIR),
            (&self.path("egress"), EGRESS_DIR),
        ] {
            docker.arg(format!("--volume={}:{target}:ro", source.display()));
        }
        docker.args([
            "--entrypoint",
            GUEST,
            "bulkhead-test-busybox",
            "init",
            "--workspace",
            workspace,
        ]);
        if runtime == "runsc" {
            docker.args(["--max-processes", MAX_PROCESSES]);
        }
        docker.output().unwrap()
    }

    /// The stdout of a command that the guest did not start, and so has not confined.
    pub fn exec_unconfined(&self, argv: &[&str]) -> String {
        let output = Command::new("docker")
            .args(["exec", &self.name])
            .args(argv)
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    fn listen(&self, leaf: &str, socket: &str) -> UnixListener {
        let staged = self.path(leaf).join("staged");
        let listener = UnixListener::bind(&staged).unwrap();
        fs::set_permissions(&staged, Permissions::from_mode(0o666)).unwrap();
        fs::rename(&staged, staged.with_file_name(socket)).unwrap();
        listener
    }

    fn path(&self, leaf: &str) -> PathBuf {
        self.directory.path().join(leaf)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = Command::new("docker").args(["logs", &self.name]).output();
            eprintln!("the guest's log: {logs:?}");
        }
        let _ = Command::new("docker")
            .args(["rm", "--force", &self.name])
            .output();
    }
}

/// Turns a hang into a failure that names its case.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    eprintln!("{what}");
    let result = tokio::time::timeout(PATIENCE, future).await;
    result.unwrap_or_else(|_| panic!("{what} did not finish"))
}
