//! `bulkhead doctor`.
