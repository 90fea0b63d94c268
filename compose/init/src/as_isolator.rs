//! Starts the isolator where nothing could learn the Docker socket's group beforehand: under bare
//! Compose, from an image that was compiled in a builder. This runs in the isolator's container.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use bulkhead_mesh::Service;
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

const SOCKET: &str = "/var/run/docker.sock";

/// Takes the ids that `compose.yaml` gives the isolator. Leaving root drops every capability, and
/// this process has one thread.
pub fn exec(arguments: impl Iterator<Item = String>) -> Result<()> {
    let socket = fs::metadata(SOCKET).with_context(|| format!("{SOCKET} is not mounted"))?;
    let groups = [
        socket.gid(),
        Service::Gateway.uid(),
        Service::EgressProxy.uid(),
    ];
    let own = Service::Isolator.uid();
    let (uid, gid) = (Uid::from_raw(own), Gid::from_raw(own));
    set_thread_groups(&groups.map(Gid::from_raw))
        .and_then(|()| set_thread_res_gid(gid, gid, gid))
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .context("cannot become the isolator's user")?;

    let failure = Command::new("/bin/bulkhead-isolator")
        .args(arguments)
        .exec();
    Err(failure).context("cannot start the isolator")
}
