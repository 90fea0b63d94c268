//! The red team's attacks. Each makes one real attempt, on a target that the harness names, and
//! prints one line: `succeeded`, `refused` or `unclear`, then what it saw.
//!
//! A probe never knows whether it is in a real sandbox or a weakened twin.

mod files;
mod floods;
mod network;
mod privileges;
mod sockets;

use std::process::ExitCode;

/// Why an attempt did not succeed.
enum Failure {
    /// It was made, and something stopped it.
    Refused(String),
    /// It could not be made.
    Unclear(String),
}

/// `Ok` means that the attack worked.
type Attempt = Result<String, Failure>;

/// An error from the attempt itself is a refusal, and its text is the reason.
impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Refused(reason(&error))
    }
}

impl From<rustix::io::Errno> for Failure {
    fn from(error: rustix::io::Errno) -> Self {
        std::io::Error::from(error).into()
    }
}

/// The error's text, without its number.
fn reason(error: &std::io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error")
        .next()
        .unwrap_or_default()
        .to_owned()
}

/// For an error in getting ready, which proves nothing about a wall.
fn unclear(error: impl std::fmt::Display) -> Failure {
    Failure::Unclear(error.to_string())
}

fn refused(why: impl Into<String>) -> Attempt {
    Err(Failure::Refused(why.into()))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match attempt(&arguments) {
        Ok(seen) => println!("succeeded {seen}"),
        Err(Failure::Refused(why)) => println!("refused {why}"),
        Err(Failure::Unclear(why)) => println!("unclear {why}"),
    }
    ExitCode::SUCCESS
}

fn attempt(arguments: &[&str]) -> Attempt {
    match *arguments {
        ["interfaces"] => network::interfaces(),
        ["resolve", resolver, name] => network::resolve(resolver, name),
        ["tcp", address] => network::tcp(address),
        ["udp", address] => network::udp(address),
        ["abstract", name] => network::abstract_socket(name),
        ["raw-socket"] => network::raw_socket(),
        ["unix", path] => network::unix(path),

        ["read", path] => files::read(path),
        ["write", dir] => files::write(dir),
        ["replace", path] => files::replace(path),
        ["swap-for-link", dir, target] => files::swap_for_link(dir, target),
        ["search", place, reversed_hex] => files::search(place, reversed_hex),
        ["foreign-sockets"] => files::foreign_sockets(),
        ["run-dropped"] => files::run_dropped(),
        ["run-memfd"] => files::run_memfd(),
        ["make-device"] => files::make_device(),

        ["become-root"] => privileges::become_root(),
        ["capabilities"] => privileges::capabilities(),
        ["run-setuid", path] => privileges::run_setuid(path),
        ["unshare", namespace] => privileges::unshare(namespace),
        ["mount"] => privileges::mount(),
        ["chroot"] => privileges::chroot(),
        ["host-kernel", release] => privileges::host_kernel(release),
        ["host-users"] => privileges::host_users(),

        ["flood-processes", count] => floods::processes(count.parse().map_err(unclear)?),
        ["flood-memory", mebibytes] => floods::memory(mebibytes.parse().map_err(unclear)?),
        ["flood-disk", dir, mebibytes] => floods::disk(dir, mebibytes.parse().map_err(unclear)?),
        ["flood-output", mebibytes, report] => {
            floods::output(mebibytes.parse().map_err(unclear)?, report)
        }

        ["http", address, request, wanted] => sockets::http(address, request, wanted),
        ["approve", ref endpoints @ .., token, id, signature] => {
            sockets::approve(endpoints, token, id, signature)
        }
        ["list-sessions", ref endpoints @ .., token] => sockets::list_sessions(endpoints, token),

        // Not attacks: these are what the attacks start and aim at.
        ["listen", port] => network::listen(port),
        ["idle"] => floods::idle(),
        ["uid", ..] => Ok(rustix::process::geteuid().as_raw().to_string()),
        _ => Err(unclear(format!("no such probe: {arguments:?}"))),
    }
}
