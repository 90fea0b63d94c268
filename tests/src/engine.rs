//! A second engine for sandboxes, set up as docs/engine.md says, but in a temporary directory.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::{Run, docker, eventually, repository};

pub struct Engine {
    pub dir: PathBuf,
    pub socket: String,
    config: Value,
    /// `tests/engine.sh`, which removes everything when its stdin closes.
    keeper: Child,
}

impl Engine {
    /// The host's uid and gid for root in a container.
    pub const ROOT: u32 = 1_000_000;

    pub fn start() -> Self {
        let dir = tempfile::Builder::new()
            .prefix("bulkhead-test-engine-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .unwrap()
            .keep();
        let keeper = Command::new("bash")
            .arg(repository().join("tests/engine.sh"))
            .current_dir(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();

        let page = fs::read_to_string(repository().join("docs/engine.md")).unwrap();
        let (_, block) = page.split_once("```json").unwrap();
        let (block, _) = block.split_once("```").unwrap();
        let block = (block.replace("/var/lib/", &format!("{}/data/", dir.display())))
            .replace("/run/bulkhead-engine", &format!("{}/run", dir.display()));
        let mut config: Value = serde_json::from_str(&block).unwrap();
        config["userns-remap"] = json!("daemon");
        config["storage-driver"] = json!("vfs");
        config["cgroup-parent"] = json!(format!("/{}", dir.file_name().unwrap().display()));
        config["exec-opts"] = json!(["native.cgroupdriver=cgroupfs"]);
        config["group"] = json!(fs::metadata(&dir).unwrap().gid().to_string());
        config["shutdown-timeout"] = json!(2);
        fs::create_dir(dir.join("run")).unwrap();

        let socket = config["hosts"][0].as_str().unwrap().replace("unix://", "");
        let mut engine = Self {
            dir,
            socket,
            config,
            keeper,
        };
        engine.write_config();
        engine.start_again();
        engine
    }

    pub fn docker(&self, arguments: &[&str]) -> Run {
        docker(&["--host", &format!("unix://{}", self.socket)]).args(arguments)
    }

    /// Sends a signal, such as `TERM` or `KILL`, and waits for the engine to end.
    pub fn stop(&mut self, signal: &str) {
        self.order(signal);
    }

    pub fn start_again(&mut self) {
        self.order("start");
        eventually("the second engine answers", || self.answers().then_some(()));
    }

    /// Registers gVisor with other flags, or with `None`, not at all.
    pub fn register_gvisor(&mut self, flags: Option<&[&str]>) {
        let runsc = flags.map(|flags| json!({ "path": "runsc", "runtimeArgs": flags }));
        self.config["runtimes"] = runsc.iter().map(|it| ("runsc", it.clone())).collect();
        self.write_config();
        self.order("HUP");
        eventually("the second engine has reloaded", || {
            let runtimes = self.docker(&["info", "--format={{json .Runtimes}}"]).json();
            (runtimes["runsc"]["runtimeArgs"] == json!(flags)).then_some(())
        });
    }

    pub fn answers(&self) -> bool {
        self.docker(&["version"]).run().code == 0
    }

    fn write_config(&self) {
        fs::write(self.dir.join("daemon.json"), self.config.to_string()).unwrap();
    }

    fn order(&mut self, order: &str) {
        writeln!(self.keeper.stdin.as_mut().unwrap(), "{order}").unwrap();
        let mut echoes = BufReader::new(self.keeper.stdout.as_mut().unwrap()).lines();
        assert_eq!(echoes.next().unwrap().unwrap(), order);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.join("log")).unwrap_or_default();
            let last: Vec<_> = log.lines().rev().take(15).collect();
            eprintln!("the second engine's log, newest first: {last:#?}");
        }
        drop(self.keeper.stdin.take());
        let _ = self.keeper.wait();
    }
}
