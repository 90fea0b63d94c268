//! The one-shot job that prepares a deployment before its services start.
