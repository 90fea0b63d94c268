//! Notices the kernel's out-of-memory kills.
//!
//! Under runc the kernel kills one process and the sandbox lives on, so the host sees only a
//! command that ended. Under gVisor the whole sandbox ends, which the host reports itself.

use std::fs;

/// Where cgroup v2 and v1 count them.
const COUNTERS: [&str; 2] = [
    "/sys/fs/cgroup/memory.events",
    "/sys/fs/cgroup/memory/memory.oom_control",
];

pub const EXHAUSTED: &str =
    "the sandbox ran out of memory, and a process was killed; raise `memory` in the group's limits";

/// How many of the sandbox's processes have been killed so far.
pub fn kills() -> u64 {
    let count = |path| {
        let text = fs::read_to_string(path).ok()?;
        let mut lines = text.lines();
        lines.find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    COUNTERS.into_iter().find_map(count).unwrap_or_default()
}
