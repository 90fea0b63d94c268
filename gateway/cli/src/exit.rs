//! How a failure becomes one line and an exit status.

use std::error::Error;

use bulkhead_grants::text::excerpt;
use tonic::Status;

use crate::client::Unreachable;
use crate::output::{self, ClosedPipe};
use crate::signals::Interrupted;

pub const FAILED: u8 = 1;
pub const USAGE: u8 = 2;
pub const UNREACHABLE: u8 = 3;
/// Any failure of Bulkhead itself, in a command that otherwise exits as its program did.
pub const NOT_THE_COMMAND: u8 = 125;

const MAX_ERROR_CHARS: usize = 2000;

/// A mistake in the arguments that the parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadUsage(pub &'static str);

/// Prints the error, and returns the exit status. `relays` marks `run`, `exec` and `attach`.
pub fn report(error: &anyhow::Error, relays: bool) -> u8 {
    if error.is::<ClosedPipe>() {
        return 0;
    }
    if let Some(interrupted) = error.downcast_ref::<Interrupted>() {
        return interrupted.exit_status();
    }
    output::error(message(error));
    if relays {
        NOT_THE_COMMAND
    } else if error.is::<BadUsage>() {
        USAGE
    } else if error.is::<Unreachable>() || error.downcast_ref().is_some_and(is_broken_link) {
        UNREACHABLE
    } else {
        FAILED
    }
}

/// The causes, outermost first. The gateway's own messages already name their remedy.
pub fn message(error: &anyhow::Error) -> String {
    let mut causes = Vec::new();
    for cause in error.chain() {
        let Some(status) = cause.downcast_ref::<Status>() else {
            causes.push(cause.to_string());
            continue;
        };
        causes.push(if is_broken_link(status) {
            let cause = error.root_cause();
            format!("lost the gateway: {cause}; check it with `bulkhead status`")
        } else if status.message().is_empty() {
            format!("the gateway said only: {}", status.code())
        } else {
            status.message().to_owned()
        });
        break;
    }
    excerpt(&causes.join(": "), MAX_ERROR_CHARS)
}

/// A status that the gateway sent has no source; one that the connection caused has.
fn is_broken_link(status: &Status) -> bool {
    status.source().is_some()
}
