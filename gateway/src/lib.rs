//! The public API: sessions, changes, queues and the audit log.
