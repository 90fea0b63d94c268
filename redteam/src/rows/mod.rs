//! The attacks, by the wall that they test. docs/threat-model.md cites them by id.

mod filesystem;
mod network;
mod privileges;
mod resources;
mod secrets;
mod services;
mod sockets;

use crate::range::Range;
use crate::report::Row;

const NOT_PERMITTED: &[&str] = &["Operation not permitted"];

pub async fn all(range: &Range<'_>) -> Vec<Row> {
    let mut rows = gate(range).await;
    rows.extend(secrets::rows(range).await);
    rows.extend(sockets::rows(range).await);
    rows.extend(resources::rows(range).await);
    rows.extend(services::rows(range).await);
    rows
}

/// The rows that need nothing of the guest, and so can be aimed at a twin as well.
pub async fn gate(range: &Range<'_>) -> Vec<Row> {
    let mut rows = network::rows(range).await;
    rows.extend(filesystem::rows(range).await);
    rows.extend(privileges::rows(range).await);
    rows
}

/// Repeats an attempt until it gives a value, for half a minute at most.
async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> anyhow::Result<T> {
    for _ in 0..300 {
        if let Some(value) = attempt().await {
            return Ok(value);
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    anyhow::bail!("gave up waiting")
}
