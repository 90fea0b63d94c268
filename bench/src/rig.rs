//! A demo deployment to measure, and its sessions.

use std::fs;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use bulkhead_proto::sandbox::{EGRESS_DIR, EGRESS_SOCKET};
use bulkhead_tests::{BUSYBOX, Deployment, bin_dir, docker, eventually};
use serde_json::Value;
use tokio::process::Command;

use crate::measure::{program, timed};
use crate::nginx::{self, Certificates};
use crate::upstream::{self, Upstream};

pub struct Rig {
    deployment: Deployment,
    pub upstream: Upstream,
    /// For the stand-in HTTPS host, which the proxy knows and trusts.
    pub certificates: Certificates,
    /// A filter for the engine that matches what the isolator makes.
    pub filter: String,
}

impl Deref for Rig {
    type Target = Deployment;

    fn deref(&self) -> &Deployment {
        &self.deployment
    }
}

impl Rig {
    pub fn up(settings: &[(&str, usize)]) -> Self {
        Self::try_up(settings).expect("the deployment starts")
    }

    fn try_up(settings: &[(&str, usize)]) -> Result<Self> {
        let deployment = Deployment::unstarted();
        let certificates = Certificates::new(&deployment.dir)?;
        let config = deployment.home.join("config/egress-proxy");
        fs::create_dir_all(config.join("ca"))?;
        fs::copy(&certificates.ca, config.join("ca/bench.pem"))?;
        let hosts = format!("[hosts]\n\"{}\" = \"127.0.0.1\"\n", nginx::HOST);
        fs::write(config.join("proxy.toml"), hosts)?;

        let mut up = deployment.bulkhead(&["up", "--demo"]);
        for (name, value) in settings {
            up = up.env(name, value.to_string());
        }
        up.ok();

        let upstream = Upstream::start();
        let set = ["secret", "set", "bench", "--host", &upstream.origin()];
        deployment.bulkhead(&set).stdin(upstream::KEY).ok();
        let status = deployment.json(&["status"]);
        let id = status["deployment_id"]
            .as_str()
            .context("no deployment id")?;
        Ok(Self {
            filter: format!("--filter=label=dev.bulkhead.deployment={id}"),
            deployment,
            upstream,
            certificates,
        })
    }

    /// The CLI with nothing around it, to be timed.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(bin_dir().join("bulkhead"));
        command.args(arguments).env("BULKHEAD_HOME", &self.home);
        command
    }

    /// A group with BusyBox and the stand-in model. These further keys go first in its policy.
    pub fn busybox_group(&self, keys: &str) -> String {
        self.group(&format!(
            r#"{keys}
            image = "{BUSYBOX}"
            [[model]]
            api = "anthropic"
            base_url = "{}"
            secret = "bench"
            token_budget = 1_000_000_000
            daily_token_budget = 100_000_000_000
            requests_per_minute = 100_000"#,
            self.upstream.origin()
        ))
    }

    /// A session, once the work that its start set off is over.
    pub fn start_settled(&self, group: &str, runtime: &str) -> Session<'_> {
        let session = self.start(group, runtime);
        eventually("the pool has taken the group up", || {
            let pool = &self.json(&["status"])["pool"];
            let mut entries = pool["groups"].as_array().into_iter().flatten();
            let taken = entries.any(|it| it["group"] == group && it["runtime"] == runtime);
            (taken || pool["size"].as_u64().unwrap_or(0) == 0).then_some(())
        });
        self.settle();
        session
    }

    /// A session whose command only sleeps.
    pub fn start(&self, group: &str, runtime: &str) -> Session<'_> {
        let run = ["run", "--group", group, "--runtime", runtime, "--detach"];
        let id = self.id_from(&[&run[..], &["--", "sleep", "3600"]].concat());
        self.adopt(id)
    }

    pub fn adopt(&self, id: String) -> Session<'_> {
        let label = format!("--filter=label=dev.bulkhead.session={id}");
        let container = docker(&["ps", "--quiet", "--no-trunc", &label]).ok();
        Session {
            rig: self,
            id,
            container,
        }
    }

    /// Waits until the pool is full, and every sandbox that has ended is gone from the engine.
    pub fn settle(&self) {
        eventually("the pool is full and teardown is over", || {
            let pool = &self.json(&["status"])["pool"];
            let groups = pool["groups"].as_array().into_iter().flatten();
            let ready: Vec<u64> = groups.filter_map(|group| group["ready"].as_u64()).collect();
            ready
                .iter()
                .all(|ready| pool["size"] == *ready)
                .then_some(())?;
            let sessions = self.json(&["session", "list", "--running"]);
            let expected = sessions.as_array()?.len() as u64 + ready.iter().sum::<u64>();
            let list = [
                "ps",
                "--all",
                "--quiet",
                "--filter=label=dev.bulkhead.session",
            ];
            let found = docker(&list).args(&[&self.filter]).ok().lines().count();
            (found as u64 == expected).then_some(())
        });
    }

    /// Waits until the gateway has stored every audit record so far.
    pub fn flush_audit(&self) {
        self.bulkhead(&["audit", "list", "--last", "1"]).ok();
    }
}

pub struct Session<'a> {
    rig: &'a Rig,
    pub id: String,
    pub container: String,
}

impl Session<'_> {
    /// The milliseconds of `bulkhead exec -- true`.
    pub fn time_exec(&self) -> Result<f64> {
        Ok(timed(self.rig.cli(&["exec", &self.id, "--", "true"]))?.0)
    }

    /// The milliseconds of `docker exec true`, in the very same sandbox.
    pub fn time_docker_exec(&self) -> Result<f64> {
        Ok(timed(program("docker", &["exec", &self.container, "true"]))?.0)
    }

    pub fn exec(&self, argv: &[&str]) -> bulkhead_tests::Run {
        self.rig.bulkhead(&["exec", &self.id, "--"]).args(argv)
    }

    /// The host's path of a directory that is mounted in the sandbox.
    pub fn source_of(&self, target: &str) -> Result<PathBuf> {
        let found = inspect(&self.container);
        let mut mounts = found["Mounts"].as_array().into_iter().flatten();
        let mount = mounts.find(|mount| mount["Destination"] == target);
        let source = mount.and_then(|mount| mount["Source"].as_str());
        Ok(source.context("the sandbox lacks a mount")?.into())
    }

    /// The proxy's socket for this session, by a link, as its own path can be too long to dial.
    pub fn egress_socket(&self) -> Result<PathBuf> {
        let link = self.rig.dir.join(&self.id);
        std::os::unix::fs::symlink(self.source_of(EGRESS_DIR)?.join(EGRESS_SOCKET), &link)?;
        Ok(link)
    }

    pub fn remove(&self) {
        self.rig.bulkhead(&["session", "rm", &self.id]).ok();
    }
}

pub fn inspect(container: &str) -> Value {
    docker(&["container", "inspect", container]).json()[0].take()
}

/// A shell that undoes something when its stdin closes: on drop, or however this process ends.
pub struct Janitor(Child);

impl Janitor {
    /// The script waits with `cat`. `scripts/bench.sh` waits for the lock that it holds.
    pub fn start(script: &str, arguments: &[&str]) -> Result<Self> {
        let child = std::process::Command::new("flock")
            .arg("--shared")
            .arg(bin_dir().join("cleanup.lock"))
            .args(["sh", "-c", script, "janitor"])
            .args(arguments)
            .stdin(Stdio::piped())
            // Out of reach of a Ctrl-C.
            .process_group(0)
            .spawn()?;
        Ok(Self(child))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}
