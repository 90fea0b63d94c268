//! What every service is built on: mutual TLS over Unix sockets, an access table, a database,
//! telemetry, and an orderly start and stop.

mod access;
mod client;
pub mod database;
pub mod layout;
pub mod pki;
mod process;
mod server;
mod service;
pub mod socket;
pub mod telemetry;

pub use access::AccessTable;
pub use client::{Channel, connect_as};
pub use database::Database;
pub use layout::Layout;
pub use process::{Mesh, run};
pub use server::caller;
pub use service::Service;
