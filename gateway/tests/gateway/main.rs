//! The real gateway on a loopback port, with real ledgers and outboxes on the three mesh sockets.

#![allow(clippy::unwrap_used)]

#[macro_use]
mod world;

mod access;
mod activity;
mod approvals;
mod audit;
mod chat;
mod full_disk;
mod guest;
mod interleavings;
mod peers;
mod pool;
mod proposals;
mod sessions;
