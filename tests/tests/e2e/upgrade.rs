//! State that other builds wrote.
