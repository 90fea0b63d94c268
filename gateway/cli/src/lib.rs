//! The Bulkhead command line.
