//! The README's commands, as written.
