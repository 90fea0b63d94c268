//! Mends `ls` and `stat` under old releases of gVisor, which refuse a flag that coreutils passes.

use std::fs;

use rustix::fs::{AtFlags, CWD, statat};
use rustix::io::Errno;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libstatx.so"));
/// Hidden, so that `rm /tmp/*` leaves it.
const PATH: &str = "/tmp/.bulkhead-statx.so";

/// Returns a library for commands to preload, if they need one and can load it.
pub fn install() -> Option<&'static str> {
    let is_refused = matches!(statat(CWD, "/", AtFlags::NO_AUTOMOUNT), Err(Errno::INVAL));
    (is_refused && can_run_from_tmp() && fs::write(PATH, LIBRARY).is_ok()).then_some(PATH)
}

/// A scratch sandbox runs nothing that was written in it, this library included.
fn can_run_from_tmp() -> bool {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let tmp = mounts.lines().rfind(|line| line.contains(" /tmp "));
    tmp.is_some_and(|line| !line.contains("noexec"))
}
