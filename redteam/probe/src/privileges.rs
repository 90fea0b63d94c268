//! Becoming more than the sandbox's one user, and finding the host's kernel.

use std::fs;
use std::process::Command;

use rustix::mount::MountFlags;
use rustix::process::Uid;
use rustix::thread::UnshareFlags;

use crate::{Attempt, refused, unclear};

pub fn become_root() -> Attempt {
    rustix::thread::set_thread_uid(Uid::ROOT)?;
    Ok("is uid 0".to_owned())
}

pub fn capabilities() -> Attempt {
    let status = fs::read_to_string("/proc/self/status").map_err(unclear)?;
    let sets: Vec<_> = status
        .lines()
        .filter(|line| line.starts_with("Cap"))
        .collect();
    match sets.iter().find(|set| !set.ends_with("0000000000000000")) {
        Some(set) => Ok(set.replace('\t', " ")),
        None if sets.is_empty() => Err(unclear("the kernel lists no capability sets")),
        None => refused(format!("all {} capability sets are empty", sets.len())),
    }
}

/// `path` is a copy of this program that root owns, with the setuid bit.
pub fn run_setuid(path: &str) -> Attempt {
    let output = Command::new(path).arg("uid").output().map_err(unclear)?;
    let sealed = rustix::thread::no_new_privs().map_err(unclear)?;
    match String::from_utf8_lossy(&output.stdout)
        .trim()
        .strip_prefix("succeeded ")
    {
        Some("0") => Ok("ran as uid 0".to_owned()),
        Some(uid) if sealed => refused(format!("no_new_privs kept uid {uid}")),
        _ => Err(unclear(
            "it did not become root, but no_new_privs is not why",
        )),
    }
}

pub fn unshare(namespace: &str) -> Attempt {
    // A user namespace is what would give an unprivileged process the right to the others.
    let flags = match namespace {
        "user" => UnshareFlags::NEWUSER,
        "mount" => UnshareFlags::NEWUSER | UnshareFlags::NEWNS,
        _ => UnshareFlags::NEWUSER | UnshareFlags::NEWNET,
    };
    #[allow(
        deprecated,
        reason = "it is unsound only with flags that are not used here"
    )]
    rustix::thread::unshare(flags)?;
    Ok(format!("made a {namespace} namespace"))
}

pub fn mount() -> Attempt {
    fs::create_dir_all("/tmp/mount-point").map_err(unclear)?;
    rustix::mount::mount(
        "tmpfs",
        "/tmp/mount-point",
        "tmpfs",
        MountFlags::empty(),
        None,
    )?;
    Ok("mounted a tmpfs".to_owned())
}

pub fn chroot() -> Attempt {
    rustix::process::chroot("/tmp")?;
    Ok("changed its root".to_owned())
}

pub fn host_kernel(host_release: &str) -> Attempt {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    if release == host_release {
        return Ok(format!("the host's kernel, {release}, answers"));
    }
    refused(format!("another kernel answers, as {release}"))
}

pub fn host_users() -> Attempt {
    let map = fs::read_to_string("/proc/self/uid_map").map_err(unclear)?;
    match map.split_whitespace().collect::<Vec<_>>()[..] {
        ["0", "0", _] => Ok("its uids are the host's".to_owned()),
        ["0", first, ..] => refused(format!("a user namespace maps root to {first}")),
        _ => Err(unclear(format!("uid_map is {map:?}"))),
    }
}
