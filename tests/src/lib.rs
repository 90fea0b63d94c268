//! What the end-to-end tests share: real deployments on the real engine, driven through the CLI.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod command;
mod deployment;
mod engine;
mod online;
mod site;
mod upstream;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use command::{Ran, Run, docker};
pub use deployment::{Deployment, demo, hardened};
pub use engine::Engine;
pub use online::{Online, online, online_alone};
pub use site::{Seen, Site};
pub use upstream::{free_port, serve};

pub const RUNTIMES: [&str; 2] = ["runc", "runsc"];
/// Made by `scripts/test-images.sh`.
pub const BUSYBOX: &str = "bulkhead-test-busybox";
pub const DEBIAN: &str = "bulkhead-test-debian";

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The binaries under test.
pub fn bin_dir() -> PathBuf {
    std::env::var_os("BULKHEAD_BIN")
        .expect("BULKHEAD_BIN is not set; run `make test-rust`")
        .into()
}

/// Waits for a condition to give a value, and fails the test if it has not in a minute.
pub fn eventually<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
