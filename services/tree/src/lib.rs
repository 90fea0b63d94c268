//! Trees of files, on their way into and out of a sandbox.
//!
//! Every tree and every stream is taken to be hostile. All access goes through [`Dir`], one name at
//! a time, which never follows a link.
//!
//! In a sandbox, [`send_tree`], [`write_tree`] and [`compare`] do the gateway's three jobs. On the
//! host, [`Import`] chooses what goes in, a [`Record`] keeps that as the baseline, [`patch`] shows
//! how the workspace differs from it, and [`apply`] writes that to the user's folder.

pub mod apply;
mod compare;
mod dir;
mod error;
mod git;
pub mod hazards;
mod ignores;
mod import;
pub mod patch;
mod path;
mod record;
mod secrets;
mod store;
mod stream;
mod walk;
mod wiring;
mod write;

pub use compare::compare;
pub use dir::Dir;
pub use error::{Error, Result};
pub use import::{Import, Omission};
pub use path::TreePath;
pub use record::{Change, Changes, Record};
pub use store::{Blob, Kind};
pub use stream::{Entry, HEARTBEAT, Node, Parts, Receiver, Sender};
pub use walk::send_tree;
pub use write::{Target, Written, write_to_host, write_tree};

/// How many entries one tree or stream may have.
pub const MAX_ENTRIES: usize = 1_000_000;
/// How long all of their paths and link targets may be, together.
pub const MAX_NAME_BYTES: usize = 128 << 20;
pub const MAX_PATH_BYTES: usize = 4096;
pub const MAX_DEPTH: usize = 128;
/// A larger file is named in a diff, but not carried by it.
pub const MAX_CHANGED_FILE_BYTES: u64 = 256 << 20;
pub const MAX_CHANGED_BYTES: u64 = 2 << 30;
