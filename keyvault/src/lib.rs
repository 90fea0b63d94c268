//! Seals secrets and session keys; the only holder of the master key.
