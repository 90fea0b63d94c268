//! A library for `LD_PRELOAD`, whose `statx` drops the one flag that old releases of gVisor refuse.
//! A sandbox has no automounts, so the flag means nothing there.
#![no_std]

use core::ffi::{c_int, c_long, c_uint, c_void};

#[cfg(target_arch = "x86_64")]
const SYS_STATX: c_long = 332;
#[cfg(target_arch = "aarch64")]
const SYS_STATX: c_long = 291;
const AT_NO_AUTOMOUNT: c_int = 0x800;

unsafe extern "C" {
    /// From whichever libc the program has. It sets `errno`.
    fn syscall(number: c_long, ...) -> c_long;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn statx(
    directory: c_int,
    path: *const c_void,
    flags: c_int,
    mask: c_uint,
    buffer: *mut c_void,
) -> c_int {
    let flags = flags & !AT_NO_AUTOMOUNT;
    // SAFETY: the kernel gets the caller's own pointers, as it would from libc.
    unsafe { syscall(SYS_STATX, directory, path, flags, mask, buffer) as c_int }
}

#[panic_handler]
fn never_called(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
