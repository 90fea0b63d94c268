//! What PID 1 gives up before it does anything else. Every process in the sandbox inherits it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use libc::{c_int, c_long};
use rustix::fs::Access;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use rustix::thread;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::init::{Options, Workspace};

/// `open_tree_attr`, which has this number on every architecture and no name in `libc`.
const SYS_OPEN_TREE_ATTR: c_long = 467;

/// Calls that enter a namespace or change the mounts.
const FORBIDDEN: [c_long; 14] = [
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
];

/// The flags with which `clone` makes a namespace.
const NAMESPACE_FLAGS: [c_int; 7] = [
    libc::CLONE_NEWCGROUP,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWNS,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWUTS,
];

/// Calls that make a file on no mount of the sandbox, which `noexec` therefore misses.
const UNMOUNTED_FILES: [c_long; 3] = [
    libc::SYS_memfd_create,
    libc::SYS_memfd_secret,
    libc::SYS_shmget,
];

/// Must run before any thread starts, as a filter binds only its own thread and later ones.
pub fn apply(options: &Options) -> Result<()> {
    thread::set_no_new_privs(true).context("no_new_privs")?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).context("PR_SET_DUMPABLE")?;
    if let Some(count) = options.max_processes {
        process::setrlimit(Resource::Nproc, fixed_limit(count)).context("RLIMIT_NPROC")?;
    }
    seccompiler::apply_filter(&forbidden_calls()?).context("seccomp")?;
    seccompiler::apply_filter(&absent_calls(options.workspace)?).context("seccomp")?;
    verify(options)
}

fn verify(options: &Options) -> Result<()> {
    ensure!(thread::no_new_privs()?, "no_new_privs is not set");
    ensure!(
        process::dumpable_behavior()? == DumpableBehavior::NotDumpable,
        "PID 1 can still be traced"
    );
    if let Some(count) = options.max_processes {
        ensure!(
            process::getrlimit(Resource::Nproc) == fixed_limit(count),
            "the process limit is not set"
        );
    }
    ensure!(
        error_of(libc::SYS_unshare) == Some(libc::EPERM)
            && error_of(libc::SYS_clone3) == Some(libc::ENOSYS),
        "the runtime does not enforce seccomp filters"
    );
    if options.workspace == Workspace::Scratch {
        ensure!(
            error_of(libc::SYS_memfd_create) == Some(libc::ENOSYS),
            "a memfd can still be made"
        );
        verify_nothing_written_can_run()?;
    }
    Ok(())
}

/// Runtimes add mounts of their own, such as `/dev/shm`, and each must be `noexec` too.
fn verify_nothing_written_can_run() -> Result<()> {
    let table = fs::read_to_string("/proc/self/mounts").context("cannot read the mounts")?;
    // Of several mounts on one path, the last is the visible one.
    let mounts: BTreeMap<&str, &str> = table
        .lines()
        .filter_map(|line| {
            let mut fields = line.split(' ');
            Some((fields.nth(1)?, fields.nth(1)?))
        })
        .collect();
    for (path, flags) in mounts {
        let sealed = flags.split(',').any(|flag| matches!(flag, "ro" | "noexec"));
        ensure!(
            sealed
                || !Path::new(path).is_dir()
                || rustix::fs::access(path, Access::WRITE_OK).is_err(),
            "{path} is writable and not mounted noexec, which a scratch sandbox forbids"
        );
    }
    Ok(())
}

fn forbidden_calls() -> Result<BpfProgram> {
    let mut rules = BTreeMap::from(FORBIDDEN.map(|call| (call, Vec::new())));
    let clones = NAMESPACE_FLAGS
        .map(i32::cast_unsigned)
        .into_iter()
        .map(|flag| argument_is(0, flag, flag));
    rules.insert(libc::SYS_clone, clones.collect::<Result<_, _>>()?);
    // gVisor lets any user make a device node. FIFOs and plain files stay allowed.
    let devices = |mode| {
        [libc::S_IFCHR, libc::S_IFBLK]
            .into_iter()
            .map(move |kind| argument_is(mode, libc::S_IFMT, kind))
    };
    rules.insert(libc::SYS_mknodat, devices(2).collect::<Result<_, _>>()?);
    #[cfg(target_arch = "x86_64")]
    rules.insert(libc::SYS_mknod, devices(1).collect::<Result<_, _>>()?);
    Ok([refuse_x32().to_vec(), compile(rules, libc::EPERM)?].concat())
}

fn argument_is(index: u8, mask: u32, value: u32) -> Result<SeccompRule> {
    let masked = SeccompCmpOp::MaskedEq(mask.into());
    let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, masked, value.into())?;
    Ok(SeccompRule::new(vec![condition])?)
}

/// These fail as on a kernel that lacks them, so that programs fall back to calls that the other
/// filter can judge: `clone3` keeps its flags in memory, where no filter sees them.
fn absent_calls(workspace: Workspace) -> Result<BpfProgram> {
    let mut rules = BTreeMap::from([(libc::SYS_clone3, Vec::new())]);
    if workspace == Workspace::Scratch {
        rules.extend(UNMOUNTED_FILES.map(|call| (call, Vec::new())));
    }
    compile(rules, libc::ENOSYS)
}

/// The compiled filter kills a process that calls through another architecture, such as i386.
fn compile(rules: BTreeMap<c_long, Vec<SeccompRule>>, errno: c_int) -> Result<BpfProgram> {
    let refuse = SeccompAction::Errno(errno.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into()?;
    Ok(SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture)?.try_into()?)
}

/// x32 calls pass for x86-64 but have numbers of their own, and seccompiler cannot match a range.
fn refuse_x32() -> [sock_filter; 3] {
    const X32_BIT: u32 = 0x4000_0000;
    const NUMBER_OFFSET: u32 = 0;
    let instruction = |code: u32, k, skip_if_false| sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    let refuse = libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned();
    [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, NUMBER_OFFSET, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, X32_BIT, 1),
        instruction(libc::BPF_RET | libc::BPF_K, refuse, 0),
    ]
}

fn fixed_limit(count: u64) -> Rlimit {
    Rlimit {
        current: Some(count),
        maximum: Some(count),
    }
}

/// How `unshare`, `clone3` or `memfd_create` fails when its arguments are zero.
fn error_of(call: c_long) -> Option<c_int> {
    // SAFETY: with zero arguments, each of those calls does nothing or is rejected as invalid.
    let result = unsafe { libc::syscall(call, 0usize, 0usize) };
    (result < 0).then(|| io::Error::last_os_error().raw_os_error())?
}
