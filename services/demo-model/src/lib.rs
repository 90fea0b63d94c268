//! A scripted, offline model server.
