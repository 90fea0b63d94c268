//! What each enforcer keeps: a [`Ledger`] of the grants that it has verified for itself, and an
//! [`Outbox`] of audit events. [`Enforcer`] offers both to the gateway.

mod api;
mod grants;
mod ledger;
mod outbox;

pub use api::Enforcer;
pub use grants::{GrantState, Grants, HeldGrant};
pub use ledger::{Ledger, LedgerError};
pub use outbox::{Event, Outbox, OutboxError};
