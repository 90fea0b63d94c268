//! The whole product, on the real engine and gVisor. Only upstream servers are stand-ins.

#![allow(clippy::unwrap_used)]

mod chat;
mod compose;
mod dashboard;
mod grpcurl;
mod mesh;
mod mistakes;
mod sdks;
mod sessions;
