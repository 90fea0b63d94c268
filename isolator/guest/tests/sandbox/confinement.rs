use bulkhead_proto::sandbox::GUEST;
use libc::{ENOSYS, EPERM};

use crate::call::{command, shell};
use crate::harness::{Container, MAX_PROCESSES, SYSCALLS, Sandbox};

in_a_sandbox!(a_scratch_sandbox_is_confined("scratch"):
    namespaces_and_mounts_are_refused,
    no_file_can_be_made_off_the_mounts,
    nothing_written_can_be_run,
    privileges_are_given_up,
);
in_a_sandbox!(a_disk_sandbox_is_confined_but_runs_its_files("disk"):
    namespaces_and_mounts_are_refused,
    files_and_memfds_can_be_run,
);

/// The call must fail with `errno`, and must not where the guest has no say.
async fn assert_refused(sandbox: &Sandbox, call: &str, errno: i32) {
    let confined = sandbox.run(command(&[SYSCALLS, call])).await.text();
    assert_eq!(confined, errno.to_string(), "{call}");
    let control = sandbox.container.exec_unconfined(&[SYSCALLS, call]);
    assert!(
        !control.is_empty() && control != confined,
        "{call} gives {control:?} unconfined"
    );
}

async fn namespaces_and_mounts_are_refused(sandbox: &mut Sandbox) {
    for call in ["unshare", "clone", "x32"] {
        assert_refused(sandbox, call, EPERM).await;
    }
    // gVisor refuses or lacks these, so there the filter makes no visible difference.
    if sandbox.runtime == "runc" {
        assert_refused(sandbox, "mount", EPERM).await;
        assert_refused(sandbox, "setns", EPERM).await;
        assert_refused(sandbox, "clone3", ENOSYS).await;
        if cfg!(target_arch = "x86_64") {
            let finished = sandbox.run(command(&[SYSCALLS, "i386"])).await;
            assert_ne!(finished.exit.signal, 0, "{finished:?}");
        }
    }
}

async fn no_file_can_be_made_off_the_mounts(sandbox: &mut Sandbox) {
    assert_refused(sandbox, "memfd", ENOSYS).await;
    assert_refused(sandbox, "shmget", ENOSYS).await;
}

async fn nothing_written_can_be_run(sandbox: &mut Sandbox) {
    let script = "for d in /dev /dev/shm $(cut -d' ' -f2 /proc/mounts); do
        cp /bin/busybox $d/true 2>/dev/null && echo wrote && $d/true && echo ran $d; done";
    let output = sandbox.run(shell(script)).await.text();
    assert!(
        output.contains("wrote") && !output.contains("ran"),
        "{output}"
    );
}

async fn privileges_are_given_up(sandbox: &mut Sandbox) {
    assert_eq!(sandbox.sh(&format!("{SYSCALLS} no_new_privs")).await, "1");
    assert_eq!(sandbox.sh("ls /proc/1/task").await, "1\n");
    if sandbox.runtime == "runsc" {
        assert_eq!(sandbox.sh("ulimit -H -u").await.trim(), MAX_PROCESSES);
    } else {
        let finished = sandbox.run(shell("cat /proc/1/environ")).await;
        assert!(
            finished.stderr.contains("Permission denied"),
            "{finished:?}"
        );
    }
    let finished = sandbox
        .run(command(&[GUEST, "init", "--workspace", "disk"]))
        .await;
    assert!(finished.stderr.contains("only as PID 1"), "{finished:?}");
}

async fn files_and_memfds_can_be_run(sandbox: &mut Sandbox) {
    assert_eq!(
        sandbox
            .sh(&format!("cp {SYSCALLS} copy; ./copy memfd"))
            .await,
        "ok"
    );
}

#[test]
fn a_scratch_sandbox_with_an_executable_mount_does_not_start() {
    for runtime in ["runc", "runsc"] {
        let container = Container::new();
        let flags = ["--detach", "--tmpfs=/extra:exec,mode=0777"];
        assert!(container.run(runtime, "scratch", &flags).status.success());
        let mut docker = std::process::Command::new("timeout");
        let logs = docker
            .args(["60", "docker", "logs", "--follow", &container.name])
            .output();
        let logs = String::from_utf8(logs.unwrap().stderr).unwrap();
        assert!(
            logs.contains("/extra is writable and not mounted noexec"),
            "{runtime}: {logs}"
        );
    }
}
