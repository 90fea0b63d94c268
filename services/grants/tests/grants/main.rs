#![allow(clippy::unwrap_used)]

mod documents;
mod hosts;
mod paths;
mod secrets;
mod signatures;
mod support;
