//! The collector, on a real mesh socket. Only the OTLP endpoints are stand-ins.

#![allow(clippy::unwrap_used)]

mod endpoint;
mod exporter;
mod forwarding;
mod identity;
mod search;
mod support;
mod window;
