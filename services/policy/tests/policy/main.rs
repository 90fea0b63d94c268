#![allow(clippy::unwrap_used)]

mod describe;
mod errors;
mod files;
mod flags;
mod plans;
mod presets;
mod support;
