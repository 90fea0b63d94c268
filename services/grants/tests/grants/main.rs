#![allow(clippy::unwrap_used)]

mod documents;
mod host_files;
mod hosts;
mod paths;
mod secrets;
mod signatures;
mod support;
