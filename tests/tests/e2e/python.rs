//! The Python example.
