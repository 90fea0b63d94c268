//! The Bulkhead command line.
//!
//! It believes the host's files and the person at the keyboard. The gateway is only a courier:
//! what is signed is read from its own bytes, and what is printed is escaped.

mod cli;
pub mod client;
mod commands;
pub mod deploy;
mod exit;
pub mod home;
pub mod identity;
mod json;
mod lookup;
pub mod output;
mod process;
mod rehash;
mod review;
mod signals;
mod terminal;

pub use cli::main;
