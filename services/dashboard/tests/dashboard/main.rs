//! The dashboard's guards, against a gateway whose every answer is up to the test.

#![allow(clippy::unwrap_used)]

mod binary;
mod decisions;
mod guards;
mod reads;
mod support;
