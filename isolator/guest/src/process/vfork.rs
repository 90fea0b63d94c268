//! Starts a program without copying the guest.
//!
//! Under gVisor a copied address space costs more than all the rest of a short command. The
//! standard library makes one for any child that leads a session, and `posix_spawn` is no faster
//! there, as it makes a system call for each signal.
#![allow(unsafe_code)]

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, mem, ptr};

use rustix::process::Pid;

use crate::environment::Environment;

/// Besides room for a copy of the arguments' pointers, which libc makes to run a script.
const STACK_BYTES: usize = 64 << 10;

/// All that the child needs, as it may not allocate.
struct Child {
    /// Where the program may be, in order.
    paths: Vec<CString>,
    argv: Strings,
    environment: Strings,
    directory: CString,
    streams: [OwnedFd; 3],
    /// Set by a child that could not run the program.
    error: Option<c_int>,
}

/// Strings as `exec` takes them.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

/// Runs `argv`, which is not empty, as the leader of a new session.
pub fn spawn(
    argv: &[String],
    environment: &Environment,
    directory: &Path,
    streams: [OwnedFd; 3],
) -> io::Result<Pid> {
    let variables = environment
        .iter()
        .map(|(name, value)| [&**name, value].join(OsStr::new("=")));
    let mut child = Child {
        paths: paths(&argv[0], environment)?,
        argv: Strings::new(argv)?,
        environment: Strings::new(variables)?,
        directory: c_string(directory)?,
        streams,
        error: None,
    };
    // Of `u128`, for the alignment that a stack needs.
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>() + argv.len());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // Until they are unblocked, gVisor overlooks a signal that came while the parent slept, and
    // then no child would be reaped again.
    block_signals(true);
    // SAFETY: with CLONE_VFORK this thread sleeps until the child has run the program or exited,
    // so until then the child alone uses `child` and `stack`.
    let pid = unsafe { libc::clone(enter, top.cast(), flags, (&raw mut child).cast()) };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error);
    block_signals(false);
    let pid = pid?;
    child
        .error
        .map_or(Ok(pid), |error| Err(io::Error::from_raw_os_error(error)))
}

/// All of them, or none.
fn block_signals(all: bool) {
    // SAFETY: a zeroed set is the empty one, and the calls touch nothing but it.
    unsafe {
        let mut set = mem::zeroed();
        if all {
            libc::sigfillset(&raw mut set);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &raw const set, ptr::null_mut());
    }
}

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Child`, and leaves it alone.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.error = Some(child.exec());
    1
}

impl Child {
    /// Returns only on failure, with its `errno`. It shares the guest's memory, so it makes system
    /// calls and does nothing else.
    fn exec(&self) -> c_int {
        let errno = || {
            io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or(libc::EIO)
        };
        // SAFETY: the descriptors and the signal handlers are the child's own copies.
        let is_ready = unsafe {
            (self.streams.iter().zip(0..)).all(|(fd, to)| libc::dup2(fd.as_raw_fd(), to) != -1)
                && libc::chdir(self.directory.as_ptr()) != -1
                && libc::signal(libc::SIGPIPE, libc::SIG_DFL) != libc::SIG_ERR
                && libc::signal(libc::SIGCHLD, libc::SIG_DFL) != libc::SIG_ERR
                && libc::setsid() != -1
        };
        if !is_ready {
            return errno();
        }
        block_signals(false);
        let (argv, environment) = (&self.argv.pointers, &self.environment.pointers);
        let mut error = libc::ENOENT;
        for path in &self.paths {
            // SAFETY: both lists end with a null pointer. Given a path with a slash, this searches
            // nowhere, and adds to `execve` only that it hands a script with no `#!` to the shell.
            unsafe { libc::execvpe(path.as_ptr(), argv.as_ptr(), environment.as_ptr()) };
            match errno() {
                libc::ENOENT | libc::ENOTDIR => {}
                libc::EACCES => error = libc::EACCES,
                other => return other,
            }
        }
        error
    }
}

impl Strings {
    fn new(strings: impl IntoIterator<Item: AsRef<OsStr>>) -> io::Result<Self> {
        let owned: Vec<_> = strings
            .into_iter()
            .map(c_string)
            .collect::<Result<_, _>>()?;
        let pointers = owned.iter().map(|string| string.as_ptr());
        Ok(Self {
            pointers: pointers.chain([ptr::null()]).collect(),
            _owned: owned,
        })
    }
}

fn paths(program: &str, environment: &Environment) -> io::Result<Vec<CString>> {
    if program.contains('/') {
        return Ok(vec![c_string(program)?]);
    }
    let search = environment
        .get(OsStr::new("PATH"))
        .into_iter()
        .flat_map(env::split_paths);
    // An empty entry is the working directory.
    search
        .map(|directory| c_string(Path::new(".").join(directory).join(program)))
        .collect()
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    let string = CString::new(text.as_ref().as_bytes());
    string.map_err(|_| io::Error::new(io::ErrorKind::InvalidInput, "it holds a nul byte"))
}
