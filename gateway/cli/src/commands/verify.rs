//! `bulkhead audit verify`

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulkhead_proto::gateway::v1 as pb;
use serde_json::json;

use super::App;
use crate::client::Client;
use crate::rehash::{Anchor, Fault, Rehash};
use crate::{deploy, output};

/// Records that are pruned during a check seem to be missing, so it is made again.
const ATTEMPTS: u32 = 3;
const FRAME_TIMEOUT: Duration = Duration::from_secs(60);

struct Verdict {
    chain: pb::VerifyChainResponse,
    /// Whether this process rehashed the records. If not, `chain` is the gateway's word.
    independent: bool,
}

pub async fn run(app: &App) -> Result<()> {
    let client = app.connect().await?;
    let Verdict { chain, independent } =
        output::with_progress("Checking the chain", judge(app, &client)).await?;
    let dropped = chain.intact.then(|| chain.first_sequence.saturating_sub(1));
    let printed = if app.json {
        output::json(&json!({
            "intact": chain.intact,
            "checked_by": if independent { "cli" } else { "gateway" },
            "first_sequence": chain.first_sequence,
            "last_sequence": chain.last_sequence,
            "dropped_records": dropped,
            "head_hash": chain.head_hash,
            "first_bad_sequence": chain.first_bad_sequence,
            "problem": chain.problem,
        }))
    } else {
        describe(&chain, independent, dropped)
    };
    // A closed pipe exits with 0, which must not outrank a broken chain.
    ensure!(
        chain.intact,
        "the audit chain is broken at record {}: {}",
        chain.first_bad_sequence,
        chain.problem
    );
    printed
}

fn describe(
    chain: &pb::VerifyChainResponse,
    independent: bool,
    dropped: Option<u64>,
) -> Result<()> {
    if chain.intact {
        output::line(format!(
            "The chain is intact: records {} to {}, head {}.",
            chain.first_sequence, chain.last_sequence, chain.head_hash
        ))?;
    }
    if let Some(dropped @ 1..) = dropped {
        output::line(format!("Retention dropped the {dropped} older records."))?;
    }
    if !independent {
        output::line(
            "This is only the gateway's word, as the keyvault's container was not found on this \
             machine. Run this on the deployment's host to check it.",
        )?;
    } else if chain.intact {
        output::line("They were rehashed here, and lead to the keyvault's head.")?;
    }
    Ok(())
}

async fn judge(app: &App, client: &Client) -> Result<Verdict> {
    let mut attempt = 1;
    loop {
        // This also has the gateway anchor all that it holds.
        let claimed = client.audit().verify_chain(pb::VerifyChainRequest {}).await;
        let mut chain = claimed?.into_inner();
        let anchor = deploy::audit_anchor(&app.home)?;
        if let Some(anchor) = anchor {
            (chain.last_sequence, chain.head_hash) = (anchor.sequence, hex::encode(anchor.hash));
            match rehash(client, anchor).await? {
                // A fault that the gateway admits, such as in a filter's column, still stands.
                Ok(dropped) => chain.first_sequence = anchor.sequence.min(dropped + 1),
                Err(fault) if fault.is_absence && attempt < ATTEMPTS => {
                    attempt += 1;
                    continue;
                }
                Err(fault) => {
                    chain.intact = false;
                    (chain.first_bad_sequence, chain.problem) = (fault.sequence, fault.problem);
                }
            }
        }
        let independent = anchor.is_some();
        return Ok(Verdict { chain, independent });
    }
}

/// Reads the log as `audit list` does, and no further than the anchor.
async fn rehash(client: &Client, anchor: Anchor) -> Result<Result<u64, Fault>> {
    let everything = pb::ReadRecordsRequest::default();
    let mut frames = client.audit().read_records(everything).await?.into_inner();
    let mut rehash = Rehash::new(anchor);
    while !rehash.is_at_anchor() {
        let frame = tokio::time::timeout(FRAME_TIMEOUT, frames.message()).await;
        let frame =
            frame.context("the gateway stopped sending records; run `bulkhead doctor`")??;
        let Some(frame) = frame.filter(|frame| !frame.records.is_empty()) else {
            break;
        };
        for record in frame.records {
            if !rehash.is_at_anchor()
                && let Err(fault) = rehash.take(record)
            {
                return Ok(Err(fault));
            }
        }
    }
    Ok(rehash.finish())
}
