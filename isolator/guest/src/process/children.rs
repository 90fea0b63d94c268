//! Starts children and reaps every process that ends, the sandbox's orphans included.
//!
//! This is the only caller of `wait`, so no status can go to the wrong place.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bulkhead_proto::gateway::v1::ExitStatus;
use rustix::process::{Pid, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

type Running = HashMap<Pid, watch::Sender<Option<ExitStatus>>>;

#[derive(Clone, Default)]
pub struct Children(Arc<Mutex<Running>>);

/// A child, which leads a process group.
#[derive(Clone)]
pub struct Child {
    pid: Pid,
    exit: watch::Receiver<Option<ExitStatus>>,
}

impl Children {
    pub fn start() -> io::Result<Self> {
        let children = Self::default();
        let mut changes = signal(SignalKind::child())?;
        let reaper = children.clone();
        tokio::spawn(async move {
            while changes.recv().await.is_some() {
                reaper.reap();
            }
        });
        Ok(children)
    }

    /// Takes the command, to close the child's ends of its streams.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        self.spawn_with(|| Ok(Pid::from_child(&command.spawn()?)))
    }

    pub fn spawn_with(&self, start: impl FnOnce() -> io::Result<Pid>) -> io::Result<Child> {
        let mut running = self.running();
        let pid = start()?;
        let (sender, exit) = watch::channel(None);
        running.insert(pid, sender);
        Ok(Child { pid, exit })
    }

    fn reap(&self) {
        let mut running = self.running();
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        while let Ok(Some((pid, status))) = rustix::process::wait(options) {
            if !status.stopped() {
                if let Some(sender) = running.remove(&pid) {
                    sender.send_replace(Some(exit_status(status)));
                }
            } else if status.stopping_signal() == Some(libc::SIGTSTP) && running.contains_key(&pid)
            {
                // No shell could resume it. Linux ignores this stop, but gVisor does not.
                signal_group(pid, libc::SIGCONT);
            }
        }
    }

    fn running(&self) -> MutexGuard<'_, Running> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Child {
    pub async fn exit(&self) -> ExitStatus {
        let mut exit = self.exit.clone();
        let status = exit.wait_for(Option::is_some).await.ok();
        status
            .and_then(|status| *status)
            .expect("the reaper keeps a child until it has a status")
    }

    /// Does nothing once the child has ended, when its number may be another's.
    pub fn signal_group(&self, signal: i32) {
        if self.exit.borrow().is_none() {
            signal_group(self.pid, signal);
        }
    }
}

pub fn in_new_session(command: &mut Command) {
    // SAFETY: the closure makes one system call, which is safe between fork and exec. It is
    // libc's, as rustix cannot take the zero that gVisor returns for the session's id.
    unsafe {
        command.pre_exec(|| match libc::setsid() {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        })
    };
}

/// The kernel rejects a number that is no signal.
pub fn signal_group(group: Pid, signal: i32) {
    // SAFETY: the call touches no memory.
    unsafe { libc::killpg(group.as_raw_pid(), signal) };
}

fn exit_status(status: WaitStatus) -> ExitStatus {
    let signal = status.terminating_signal().unwrap_or(0);
    ExitStatus {
        code: status.exit_status().unwrap_or(128 + signal),
        signal: signal.cast_unsigned(),
        out_of_memory: false,
    }
}
