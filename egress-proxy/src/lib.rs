//! The only way out of a sandbox: model calls and approved hosts.
