//! Builds sandboxes; the only holder of the Docker socket.
