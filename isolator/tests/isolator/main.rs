//! The isolator against the real engine, under runc and gVisor, called through the mesh.
//!
//! These need `make gvisor` and `scripts/test-images.sh busybox`.

#![allow(clippy::unwrap_used)]

mod copier;
mod disk;
mod docker;
mod grants;
mod images;
mod lifecycle;
mod pool;
mod relay;
mod rig;
mod walls;
