#![allow(clippy::unwrap_used)]

mod identity;
mod lifecycle;
mod storage;
mod support;
