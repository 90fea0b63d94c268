//! The isolator's settings, none of which can weaken a sandbox.

use std::env::{self, VarError};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use bulkhead_mesh::{Layout, Service};

use crate::engine::{Engine, Separate};

const DEFAULT_MAX_SESSIONS: usize = 128;
const DEFAULT_MIN_FREE_MIB: u64 = 1024;

#[derive(Clone, Debug)]
pub struct Config {
    pub engine_socket: PathBuf,
    /// The static program that becomes PID 1 of each sandbox.
    pub guest: PathBuf,
    /// The isolator's own static executable, which also serves as the disk meter.
    pub meter: PathBuf,
    pub host_paths: HostPaths,
    /// The group that may write in each session's control directory.
    pub control_gid: u32,
    /// The group that may write in each session's egress directory.
    pub egress_gid: u32,
    /// How many sandboxes may run at once.
    pub max_sessions: usize,
    /// Disk sessions stop when the engine's disk has less free space than this.
    pub min_free_bytes: u64,
    pub pool: PoolConfig,
}

/// The bounds of the warm pool. A group counts once for each runtime that it is used under.
#[derive(Clone, Copy, Debug)]
pub struct PoolConfig {
    /// How many sandboxes wait for each group. Zero turns the pool off.
    pub size: usize,
    /// How many groups have any.
    pub groups: usize,
    /// How long after its last new session a group keeps them.
    pub idle: Duration,
}

impl PoolConfig {
    pub const DEFAULT: Self = Self {
        size: 2,
        groups: 4,
        idle: Duration::from_secs(15 * 60),
    };
}

/// How to learn the engine's names for the directories that the isolator mounts into sandboxes.
#[derive(Clone, Debug)]
pub enum HostPaths {
    /// The isolator runs on the engine's host.
    Same,
    /// The isolator runs in a container of that engine, and its hostname is the container's id.
    OwnMounts,
    /// The isolator runs on another engine, and they are in this directory of the host.
    Under(PathBuf),
}

impl Config {
    /// The settings for the isolator's container.
    pub fn from_env() -> Result<Self> {
        let executable = env::current_exe().context("cannot find the isolator's executable")?;
        let min_free_mib = number("BULKHEAD_MIN_FREE_MIB", DEFAULT_MIN_FREE_MIB)?;
        let (engine_socket, host_paths) = match Separate::from_env()? {
            Some(engine) => (engine.socket, HostPaths::Under(engine.shared)),
            None => ("/var/run/docker.sock".into(), HostPaths::OwnMounts),
        };
        Ok(Self {
            engine_socket,
            guest: executable.with_file_name("bulkhead-guest"),
            meter: executable,
            host_paths,
            control_gid: Service::Gateway.uid(),
            egress_gid: Service::EgressProxy.uid(),
            max_sessions: number("BULKHEAD_MAX_SESSIONS", DEFAULT_MAX_SESSIONS)?,
            min_free_bytes: min_free_mib.saturating_mul(1 << 20),
            pool: PoolConfig {
                size: number("BULKHEAD_POOL_SIZE", PoolConfig::DEFAULT.size)?,
                ..PoolConfig::DEFAULT
            },
        })
    }
}

/// Compose passes an unset variable on as an empty one, so both mean the default.
fn number<T: FromStr>(variable: &str, default: T) -> Result<T> {
    match env::var(variable).as_deref() {
        Ok("") | Err(VarError::NotPresent) => Ok(default),
        text => (text.ok().and_then(|text| text.parse().ok()))
            .with_context(|| format!("{variable} must be a whole number")),
    }
}

/// One directory, by the isolator's name for it and by the engine's.
#[derive(Clone, Debug)]
pub(crate) struct SharedDir {
    pub(crate) own: PathBuf,
    pub(crate) host: PathBuf,
}

impl HostPaths {
    /// The control, egress and guest directories.
    pub(crate) async fn locate(&self, engine: &Engine, layout: &Layout) -> Result<[SharedDir; 3]> {
        let mounts = match self {
            Self::Same => vec![("/".into(), "/".into())],
            Self::Under(dir) => vec![(layout.guest().with_file_name(""), dir.clone())],
            Self::OwnMounts => {
                let system = rustix::system::uname();
                let hostname = system.nodename().to_string_lossy();
                engine.mounts_of(&hostname).await.context(
                    "the isolator cannot find its own container; start it with `bulkhead up`, \
                     and leave its hostname unset",
                )?
            }
        };
        let locate = |own: PathBuf| {
            let host = on_host(&mounts, &own).with_context(|| {
                let own = own.display();
                format!("{own} is not a volume; start the isolator with `bulkhead up`")
            })?;
            anyhow::Ok(SharedDir { own, host })
        };
        Ok([
            locate(layout.control())?,
            locate(layout.egress())?,
            locate(layout.guest())?,
        ])
    }
}

/// Translates a path through the innermost of these (destination, source) pairs that holds it.
fn on_host(mounts: &[(PathBuf, PathBuf)], own: &Path) -> Option<PathBuf> {
    let holders = mounts
        .iter()
        .filter_map(|(destination, source)| Some((source, own.strip_prefix(destination).ok()?)));
    let (source, rest) = holders.min_by_key(|(_, rest)| rest.components().count())?;
    Some(source.iter().chain(rest).collect())
}
