//! Makes one system call that the guest's filter should refuse, and prints `ok` or its errno.
//! The tests run it in a container, with the filter and without.
#![allow(unsafe_code)]

use std::io;

use libc::{SIGCHLD, c_long};

fn main() {
    let name = std::env::args().nth(1).expect("the name of a call");
    let (number, arguments): (c_long, [usize; 3]) = match name.as_str() {
        "unshare" => (libc::SYS_unshare, [libc::CLONE_NEWUSER as usize, 0, 0]),
        "clone" => (
            libc::SYS_clone,
            [(libc::CLONE_NEWUSER | SIGCHLD) as usize, 0, 0],
        ),
        "clone3" => (libc::SYS_clone3, [0; 3]),
        "setns" => (libc::SYS_setns, [usize::MAX, 0, 0]),
        "mount" => (libc::SYS_mount, [0; 3]),
        "x32" => (0x4000_0000 | libc::SYS_getpid, [0; 3]),
        "memfd" => (libc::SYS_memfd_create, [c"name".as_ptr() as usize, 0, 0]),
        "shmget" => (libc::SYS_shmget, [0, 4096, 0o600]),
        "no_new_privs" => (libc::SYS_prctl, [libc::PR_GET_NO_NEW_PRIVS as usize, 0, 0]),
        #[cfg(target_arch = "x86_64")]
        "i386" => return i386_unshare(),
        _ => panic!("unknown call"),
    };
    let [first, second, third] = arguments;
    // SAFETY: the only pointer is to a terminated string, and `clone` here is a plain fork.
    match unsafe { libc::syscall(number, first, second, third, 0usize, 0usize) } {
        -1 => print!(
            "{}",
            io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or_default()
        ),
        0 if name == "clone" => {}
        result if name == "no_new_privs" => print!("{result}"),
        _ => print!("ok"),
    }
}

#[cfg(target_arch = "x86_64")]
fn i386_unshare() {
    const UNSHARE: i32 = 310;
    let result: i32;
    // SAFETY: the call touches no memory, and `rbx`, which the compiler reserves, is put back.
    unsafe {
        std::arch::asm!(
            "xchg rbx, r12",
            "int 0x80",
            "xchg rbx, r12",
            inout("eax") UNSHARE => result,
            inout("r12") i64::from(libc::CLONE_NEWUSER) => _,
            clobber_abi("C"),
        );
    }
    match result {
        0 => print!("ok"),
        _ => print!("{}", -result),
    }
}
