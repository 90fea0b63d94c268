//! Attacks a deployment from inside a sandbox.
