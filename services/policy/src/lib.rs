//! Reads policy files and flags, and describes changes in plain language.
