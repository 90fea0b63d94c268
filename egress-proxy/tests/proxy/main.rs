//! The real proxy, in process, against servers on loopback.

#![allow(clippy::unwrap_used)]

mod clock;
mod sandbox;
mod server;
mod vault;
mod world;

mod budgets;
mod hosts;
mod journal;
mod lookups;
mod memory;
mod models;
mod secrets;
mod service;
mod streams;
mod waits;
