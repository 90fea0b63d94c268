//! A deployment in a temporary home.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use bulkhead_testkit::Terminal;
use serde_json::Value;

use crate::{Run, bin_dir, docker, free_port};

/// The demo deployment that tests share. Each keeps to groups of its own, and stops no service.
pub fn demo() -> &'static Deployment {
    static SHARED: LazyLock<Deployment> = LazyLock::new(|| Deployment::up(&["--demo"]));
    &SHARED
}

/// As [`demo`], in the hardened posture.
pub fn hardened() -> &'static Deployment {
    static SHARED: LazyLock<Deployment> = LazyLock::new(|| Deployment::up(&[]));
    &SHARED
}

pub struct Deployment {
    /// A scratch folder for the test. The home is inside it.
    pub dir: PathBuf,
    pub home: PathBuf,
    pub port: u16,
    /// Purges the deployment when its stdin closes: on drop, or however this process ends.
    janitor: Child,
}

impl Deployment {
    /// A home that nothing has been started in.
    pub fn unstarted() -> Self {
        let dir = tempfile::Builder::new()
            .prefix("bulkhead-test-")
            .tempdir()
            .unwrap()
            .keep();
        let home = dir.join("home");
        let janitor = Command::new("flock")
            .arg("--shared")
            .arg(bin_dir().join("cleanup.lock"))
            .args(["sh", "-c", r#"cat; "$0" down --purge; rm -rf "$1""#])
            .args([&bin_dir().join("bulkhead"), &dir])
            .env("BULKHEAD_HOME", &home)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            // Out of reach of a Ctrl-C.
            .process_group(0)
            .spawn()
            .unwrap();
        Self {
            dir,
            home,
            port: free_port(),
            janitor,
        }
    }

    pub fn up(flags: &[&str]) -> Self {
        let deployment = Self::unstarted();
        deployment.bulkhead(&["up"]).args(flags).ok();
        deployment
    }

    /// Any program, with this deployment's environment and `bulkhead` on its PATH.
    pub fn command(&self, program: &str, arguments: &[&str]) -> Run {
        let path = format!("{}:{}", bin_dir().display(), std::env::var("PATH").unwrap());
        let run = Run::new(program, arguments)
            .env("PATH", path)
            .env("BULKHEAD_HOME", &self.home);
        run.env("BULKHEAD_PORT", self.port.to_string())
    }

    pub fn bulkhead(&self, arguments: &[&str]) -> Run {
        self.command("bulkhead", arguments)
    }

    /// Runs `bulkhead` on a real terminal.
    pub fn terminal(&self, arguments: &[&str]) -> Terminal {
        let run = self.command("setsid", &["--ctty", "bulkhead"]);
        let run = run.args(arguments).env("TERM", "xterm-256color");
        Terminal::spawn(run.command, "")
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        self.bulkhead(&["--json"]).args(arguments).json()
    }

    /// The `id` of what a command made.
    #[track_caller]
    pub fn id_from(&self, arguments: &[&str]) -> String {
        self.json(arguments)["id"].as_str().unwrap().to_owned()
    }

    /// Makes a group from the rest of a policy file, approves it, and returns its name.
    #[track_caller]
    pub fn group(&self, policy: &str) -> String {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!("group-{}", MADE.fetch_add(1, Ordering::Relaxed));
        let file = self.dir.join(format!("{name}.toml"));
        fs::write(&file, format!("group = \"{name}\"\n{policy}")).unwrap();
        let change = self.id_from(&["change", "submit", "--file", file.to_str().unwrap()]);
        self.bulkhead(&["change", "approve", &change]).ok();
        name
    }

    /// Runs a shell script in a new session.
    pub fn shell(&self, group: &str, runtime: &str, script: &str) -> Run {
        self.bulkhead(&[
            "run",
            "--group",
            group,
            "--runtime",
            runtime,
            "--",
            "sh",
            "-c",
            script,
        ])
    }

    /// Starts a session that stays, and returns its id.
    #[track_caller]
    pub fn session(&self, group: &str, runtime: &str) -> String {
        self.id_from(&[
            "run",
            "--group",
            group,
            "--runtime",
            runtime,
            "--detach",
            "--",
            "sleep",
            "600",
        ])
    }

    /// The group's pending changes, newest first.
    pub fn pending(&self, group: &str) -> Vec<Value> {
        let all = self.json(&["change", "pending"]);
        all.as_array()
            .unwrap()
            .iter()
            .filter(|change| change["group"] == group)
            .cloned()
            .collect()
    }

    pub fn read(&self, file: impl AsRef<Path>) -> String {
        fs::read_to_string(self.home.join(file))
            .unwrap()
            .trim()
            .to_owned()
    }

    /// The id of a service's container.
    pub fn container(&self, service: &str) -> String {
        let project = format!("label=com.docker.compose.project={}", self.read("project"));
        let service = format!("label=com.docker.compose.service={service}");
        docker(&[
            "ps", "--all", "--quiet", "--filter", &project, "--filter", &service,
        ])
        .ok()
    }

    /// Runs a script as root in a container that mounts every service's volumes under /bulkhead.
    pub fn with_volumes(&self, script: &str) -> Run {
        let run = [
            "run",
            "--rm",
            "--interactive",
            "--network",
            "none",
            "--volumes-from",
            &self.container("init"),
        ];
        docker(&run).args(&[crate::DEBIAN, "sh", "-ec", script])
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        drop(self.janitor.stdin.take());
        let _ = self.janitor.wait();
    }
}
