//! The real binary against a stand-in gateway that lies, breaks or is merely hostile.

#![allow(clippy::unwrap_used)]

mod approvals;
mod chat;
mod connection;
mod gateway;
mod host;
mod operators;
mod processes;
mod secrets;
mod shell;
mod views;
mod watch;
