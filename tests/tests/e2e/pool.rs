//! Warm starts.
