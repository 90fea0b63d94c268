//! The whole product, on the real engine and gVisor. Only upstream servers are stand-ins.

#![allow(clippy::unwrap_used)]

mod agents;
mod approvals;
mod chaos;
mod chat;
mod clients;
mod compose;
mod dashboard;
mod docs;
mod doctor;
mod engine;
mod faults;
mod files;
mod grpcurl;
mod install;
mod keys;
mod lifecycle;
mod mesh;
mod mistakes;
mod pool;
mod python;
mod quick_start;
mod scripting;
mod sdks;
mod sessions;
mod telemetry;
mod upgrade;
