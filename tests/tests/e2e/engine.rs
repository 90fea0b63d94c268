//! Sandboxes on an engine of their own.
