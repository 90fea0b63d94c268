#![allow(clippy::unwrap_used)]

mod approvals;
mod endings;
mod interleavings;
mod outbox;
mod support;
