#![allow(clippy::unwrap_used)]

mod apply;
mod import;
mod patch;
mod rig;
mod streams;
mod wiring;
