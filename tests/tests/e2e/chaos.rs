//! Services killed at random under load.
