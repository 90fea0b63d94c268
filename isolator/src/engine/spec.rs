//! Every container that the isolator asks for. All have the walls of [`sealed`].

use std::collections::HashMap;
use std::path::Path;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
    MountVolumeOptions, ResourcesUlimits, RestartPolicy, RestartPolicyNameEnum,
};
use bulkhead_grants::{Limits, SessionId, Workspace};
use bulkhead_proto::sandbox::{CONTROL_DIR, DATA_DIR, EGRESS_DIR, GUEST, GUEST_DIR, RUN_DIR, UID};

use super::{Engine, Role};
use crate::images::Vetted;
use crate::meter;
use crate::publish::HOSTNAME;
use crate::runtimes::Runtime;

const MAX_OPEN_FILES: i64 = 16_384;
const SHM_BYTES: u64 = 64 << 20;
const RUN_DIR_BYTES: u64 = 4 << 20;

/// Under gVisor the cgroup counts the host's threads, and to reach its limit kills the sandbox.
/// The guest sets the real limit inside, and the cgroup's stays well clear of it.
const GVISOR_BASE_THREADS: i64 = 1024;
const GVISOR_THREADS_PER_PROCESS: i64 = 8;

const HELPER_LIMITS: Limits = Limits {
    memory_bytes: 128 << 20,
    millicpus: 1000,
    processes: 32,
    ..Limits::DEFAULT
};

/// The copier holds a list of every file in the workspace.
const COPIER_LIMITS: Limits = Limits {
    memory_bytes: 1 << 30,
    ..HELPER_LIMITS
};

pub(crate) struct Spec {
    pub(super) name: String,
    pub(super) body: ContainerCreateBody,
}

/// What one sandbox is made of. The paths are the host's.
pub(crate) struct Parts<'a> {
    pub(crate) session: &'a SessionId,
    pub(crate) runtime: Runtime,
    pub(crate) image: &'a Vetted,
    pub(crate) workspace: Workspace,
    pub(crate) limits: Limits,
    pub(crate) guest: &'a Path,
    pub(crate) control: &'a Path,
    pub(crate) egress: &'a Path,
}

impl Spec {
    pub(crate) fn sandbox(engine: &Engine, parts: &Parts) -> Self {
        let Parts { image, limits, .. } = parts;
        let mut command = strings([GUEST, "init", "--workspace", &parts.workspace.to_string()]);
        if parts.runtime == Runtime::Runsc {
            command.extend(strings(["--max-processes", &limits.processes.to_string()]));
        }

        let mut mounts = vec![
            read_only_bind(parts.guest, GUEST_DIR),
            read_only_bind(parts.control, CONTROL_DIR),
            read_only_bind(parts.egress, EGRESS_DIR),
        ];
        let etc = |name| read_only_bind(&parts.guest.join(name), &format!("/etc/{name}"));
        mounts.extend(image.etc_files.iter().map(etc));

        let tmp_bytes = limits.disk_bytes.min(limits.memory_bytes / 2);
        let mut tmpfs = masks(&image.volumes);
        tmpfs.extend([
            writable("/dev/shm", SHM_BYTES, "mode=1777,noexec"),
            writable(RUN_DIR, RUN_DIR_BYTES, "mode=0700,noexec"),
        ]);
        match parts.workspace {
            Workspace::Scratch => tmpfs.extend([
                writable("/tmp", tmp_bytes, "mode=1777,noexec"),
                writable(DATA_DIR, limits.disk_bytes, "mode=0755,noexec"),
            ]),
            Workspace::Disk => {
                tmpfs.extend([writable("/tmp", tmp_bytes, "mode=1777,exec")]);
                mounts.push(workspace_volume(engine, parts.session, Role::Sandbox));
            }
        }

        let host = HostConfig {
            mounts: Some(mounts),
            tmpfs: Some(tmpfs),
            ..walls(parts.runtime, limits)
        };
        let owner = (parts.session, Role::Sandbox);
        sealed(engine, owner, &image.id, command, host)
    }

    /// See [`crate::meter`]. It runs under runc, as gVisor's file calls are slow, and as root with
    /// one capability, as the sandbox could otherwise hide files behind their modes.
    pub(crate) fn meter(
        engine: &Engine,
        session: &SessionId,
        empty_image: &Vetted,
        program_dir: &Path,
        [limit_bytes, floor_bytes]: [u64; 2],
    ) -> Self {
        let program = format!("{GUEST_DIR}/meter");
        let (limit, floor) = (limit_bytes.to_string(), floor_bytes.to_string());
        let command = strings([&program, meter::SUBCOMMAND, &limit, &floor]);
        let host = HostConfig {
            mounts: Some(vec![
                read_only_bind(program_dir, GUEST_DIR),
                workspace_volume(engine, session, Role::Meter),
            ]),
            cap_add: Some(strings(["CAP_DAC_OVERRIDE"])),
            ..walls(Runtime::Runc, &HELPER_LIMITS)
        };
        let owner = (session, Role::Meter);
        let mut spec = sealed(engine, owner, &empty_image.id, command, host);
        spec.body.user = Some("0:0".into());
        spec
    }

    /// Runs under runc, as gVisor's file calls are slow. So it has nothing of the session's image,
    /// and its one program is our own, which runs nothing that it finds on the volume.
    pub(crate) fn copier(
        engine: &Engine,
        session: &SessionId,
        empty_image: &Vetted,
        [guest, control]: [&Path; 2],
        writable: bool,
    ) -> Self {
        let volume = Mount {
            read_only: Some(!writable),
            ..workspace_volume(engine, session, Role::Sandbox)
        };
        let host = HostConfig {
            mounts: Some(vec![
                read_only_bind(guest, GUEST_DIR),
                read_only_bind(control, CONTROL_DIR),
                volume,
            ]),
            ..walls(Runtime::Runc, &COPIER_LIMITS)
        };
        let (owner, command) = ((session, Role::Copier), strings([GUEST, "files", "--dial"]));
        sealed(engine, owner, &empty_image.id, command, host)
    }

    /// An image with nothing mounted in it, to be looked at and never started.
    pub(crate) fn probe(
        engine: &Engine,
        session: &SessionId,
        image_id: &str,
        volumes: &[String],
    ) -> Self {
        let host = HostConfig {
            tmpfs: Some(masks(volumes)),
            ..walls(Runtime::Runc, &HELPER_LIMITS)
        };
        let owner = (session, Role::Probe);
        sealed(engine, owner, image_id, strings([GUEST]), host)
    }
}

/// Overrides all that an image could say about how it runs, but for its environment.
fn sealed(
    engine: &Engine,
    (session, role): (&SessionId, Role),
    image_id: &str,
    command: Vec<String>,
    host: HostConfig,
) -> Spec {
    let body = ContainerCreateBody {
        image: Some(image_id.into()),
        // With an entrypoint given, the engine ignores the image's command too.
        entrypoint: Some(command),
        user: Some(format!("{UID}:{UID}")),
        working_dir: Some("/".into()),
        hostname: Some(HOSTNAME.into()),
        labels: Some(engine.names.labels(session, role)),
        healthcheck: Some(HealthConfig {
            test: Some(strings(["NONE"])),
            ..Default::default()
        }),
        // On top of the `none` network: the engine then skips its network set-up, which is a third
        // of a start, and copies none of the host's DNS settings.
        network_disabled: Some(true),
        host_config: Some(host),
        ..Default::default()
    };
    let name = engine.names.container(session, role);
    Spec { name, body }
}

fn walls(runtime: Runtime, limits: &Limits) -> HostConfig {
    let memory = i64::try_from(limits.memory_bytes).unwrap_or(i64::MAX);
    let processes = i64::from(limits.processes);
    HostConfig {
        runtime: Some(runtime.name().into()),
        network_mode: Some("none".into()),
        ipc_mode: Some("private".into()),
        readonly_rootfs: Some(true),
        cap_drop: Some(strings(["ALL"])),
        security_opt: Some(strings(["no-new-privileges"])),
        // The engine can be set to put an init of its own before the guest.
        init: Some(false),
        memory: Some(memory),
        // Memory and swap together.
        memory_swap: Some(memory),
        nano_cpus: Some(i64::from(limits.millicpus) * 1_000_000),
        pids_limit: Some(match runtime {
            Runtime::Runc => processes,
            Runtime::Runsc => GVISOR_BASE_THREADS + GVISOR_THREADS_PER_PROCESS * processes,
        }),
        ulimits: Some(vec![ulimit("nofile", MAX_OPEN_FILES), ulimit("core", 0)]),
        log_config: Some(HostConfigLogConfig {
            typ: Some("none".into()),
            config: None,
        }),
        restart_policy: Some(RestartPolicy {
            name: Some(RestartPolicyNameEnum::NO),
            maximum_retry_count: None,
        }),
        ..Default::default()
    }
}

fn read_only_bind(source: &Path, target: &str) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(source.to_string_lossy().into_owned()),
        target: Some(target.into()),
        read_only: Some(true),
        ..Default::default()
    }
}

/// The meter's mount comes first. It makes the volume, which takes its owner from the empty
/// image's directory. Nothing is ever copied from a sandbox's image.
fn workspace_volume(engine: &Engine, session: &SessionId, role: Role) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(engine.names.volume(session)),
        target: Some(DATA_DIR.into()),
        read_only: Some(role != Role::Sandbox),
        volume_options: Some(MountVolumeOptions {
            no_copy: Some(role == Role::Sandbox),
            labels: Some(engine.names.labels(session, Role::Sandbox)),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn writable(path: &str, bytes: u64, options: &str) -> (String, String) {
    let options = format!("rw,nosuid,nodev,{options},size={bytes},uid={UID},gid={UID}");
    (path.into(), options)
}

/// The engine makes no anonymous volume at a path that has a mount.
fn masks(volumes: &[String]) -> HashMap<String, String> {
    let mask = |path: &String| (path.clone(), "ro,nosuid,nodev,noexec,size=4096".into());
    volumes.iter().map(mask).collect()
}

fn ulimit(name: &str, limit: i64) -> ResourcesUlimits {
    ResourcesUlimits {
        name: Some(name.into()),
        soft: Some(limit),
        hard: Some(limit),
    }
}

fn strings<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}
