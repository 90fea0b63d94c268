//! The engine as seen from outside, through its own command.

use std::process::{Command, Output};

use serde_json::Value;

pub const BUSYBOX: &str = "bulkhead-test-busybox";

pub fn attempt(arguments: &[&str]) -> Output {
    let mut docker = Command::new("docker");
    docker.args(["--host", "unix:///var/run/docker.sock"]);
    docker.args(arguments).output().unwrap()
}

pub fn docker(arguments: &[&str]) -> String {
    let output = attempt(arguments);
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{arguments:?}: {complaint}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub fn inspect(kind: &str, name: &str) -> Value {
    serde_json::from_str(&docker(&[kind, "inspect", "--format={{json .}}", name])).unwrap()
}

/// Runs a script with the sandbox's own privileges, and returns all that it wrote.
pub fn shell(container: &str, script: &str) -> String {
    let output = attempt(&["exec", container, "sh", "-c", script]);
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    text.trim().to_owned()
}
