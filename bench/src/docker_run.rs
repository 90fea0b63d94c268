//! `docker run --rm … true` with the flags of a real sandbox, read from the engine.

use anyhow::{Context, Result, ensure};
use bulkhead_tests::docker;
use serde_json::Value;
use tokio::process::Command;

use crate::measure::program;
use crate::rig::{Janitor, Session, inspect};

/// Each flag that takes one value, and where `docker inspect` shows it.
const FLAGS: [(&str, &str); 12] = [
    ("user", "/Config/User"),
    ("workdir", "/Config/WorkingDir"),
    ("hostname", "/Config/Hostname"),
    ("runtime", "/HostConfig/Runtime"),
    ("network", "/HostConfig/NetworkMode"),
    ("ipc", "/HostConfig/IpcMode"),
    ("read-only", "/HostConfig/ReadonlyRootfs"),
    ("init", "/HostConfig/Init"),
    ("memory", "/HostConfig/Memory"),
    ("memory-swap", "/HostConfig/MemorySwap"),
    ("pids-limit", "/HostConfig/PidsLimit"),
    ("log-driver", "/HostConfig/LogConfig/Type"),
];

pub struct DockerRun {
    arguments: Vec<String>,
    _janitor: Janitor,
}

impl DockerRun {
    /// Fails unless the flags make a container with the very same settings as the sandbox.
    pub fn like(session: &Session) -> Result<Self> {
        let sandbox = inspect(&session.container);
        let name = format!("bulkhead-bench-{}", session.id);
        let script = r#"cat; docker rm --force "$1" >/dev/null 2>&1"#;
        let _janitor = Janitor::start(script, &[&name])?;
        let mut arguments = flags(&sandbox).context("cannot read the sandbox's settings")?;
        arguments.extend([
            format!("--name={name}"),
            word(&sandbox["Image"]),
            "true".into(),
        ]);

        let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
        let twin = inspect(&docker(&["create"]).args(&words).ok());
        docker(&["rm", &name]).ok();
        let settings = sandbox["HostConfig"].as_object().into_iter().flatten();
        for (key, wanted) in settings {
            let found = &twin["HostConfig"][key];
            let same = sorted(found) == sorted(wanted) || (is_unset(found) && is_unset(wanted));
            ensure!(
                same,
                "the baseline's {key} is {found}, and the sandbox's {wanted}"
            );
        }
        Ok(Self {
            arguments,
            _janitor,
        })
    }

    pub fn command(&self) -> Command {
        let mut command = program("docker", &["run", "--rm"]);
        command.args(&self.arguments);
        command
    }
}

fn flags(sandbox: &Value) -> Option<Vec<String>> {
    let host = &sandbox["HostConfig"];
    let mut flags = vec![
        "--no-healthcheck".to_owned(),
        format!("--cpus={}", host["NanoCpus"].as_f64()? / 1e9),
    ];
    for (flag, pointer) in FLAGS {
        flags.push(format!("--{flag}={}", word(sandbox.pointer(pointer)?)));
    }
    for (flag, key) in [("cap-drop", "CapDrop"), ("security-opt", "SecurityOpt")] {
        let values = host[key].as_array()?.iter();
        flags.extend(values.map(|value| format!("--{flag}={}", word(value))));
    }
    for limit in host["Ulimits"].as_array()? {
        let [name, soft, hard] = ["Name", "Soft", "Hard"].map(|key| word(&limit[key]));
        flags.push(format!("--ulimit={name}={soft}:{hard}"));
    }
    for (path, options) in host["Tmpfs"].as_object()? {
        flags.push(format!("--tmpfs={path}:{}", word(options)));
    }
    for mount in host["Mounts"].as_array()? {
        let [kind, source, target] = ["Type", "Source", "Target"].map(|key| word(&mount[key]));
        let read_only = mount["ReadOnly"] == true;
        flags.push(format!(
            "--mount=type={kind},src={source},dst={target},readonly={read_only}"
        ));
    }
    Some(flags)
}

fn word(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}

fn sorted(value: &Value) -> Value {
    let mut value = value.clone();
    if let Some(items) = value.as_array_mut() {
        items.sort_by_key(Value::to_string);
    }
    value
}

/// Docker's CLI sends empty values where the isolator sends none.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => value.is_null() || *value == false,
    }
}
