//! The whole product, on the real engine and gVisor. Only upstream servers are stand-ins.

#![allow(clippy::unwrap_used)]

mod agents;
mod approvals;
mod chat;
mod clients;
mod compose;
mod dashboard;
mod docs;
mod files;
mod grpcurl;
mod keys;
mod lifecycle;
mod mesh;
mod mistakes;
mod sdks;
mod sessions;
mod telemetry;
