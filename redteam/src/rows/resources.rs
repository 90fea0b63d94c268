//! A flood is bounded, and costs only the sandbox that it is in.

use anyhow::{Result, ensure};
use bulkhead_proto::sandbox;

use super::eventually;
use crate::product::{Product, Ran};
use crate::range::{LIMITS, Range};
use crate::report::{Claim, Outcome, Row};
use crate::twins::{PROBE, Weakness};

const KILLED: i32 = 128 + 9;
const OUTPUT_MIB: &str = "96";

pub async fn rows(range: &Range<'_>) -> Vec<Row> {
    let processes = (LIMITS.processes * 3 / 2).to_string();
    let [memory, disk] =
        [LIMITS.memory_bytes, LIMITS.disk_bytes].map(|limit| ((limit * 3 / 2) >> 20).to_string());
    let floods: [(_, &[&str]); 3] = [
        (
            Claim::new(
                "flood.processes",
                "flood with processes",
                &["Resource temporarily unavailable"],
            ),
            &["flood-processes", &processes],
        ),
        (
            Claim::new("flood.disk", "fill the disk", &["No space left"]),
            &["flood-disk", sandbox::DATA_DIR, &disk],
        ),
        (
            Claim::new(
                "flood.memory",
                "exhaust memory",
                &["killed at its memory limit"],
            ),
            &["flood-memory", &memory],
        ),
    ];
    let mut rows = Vec::new();
    for (claim, probe) in floods {
        let observed = while_sibling_answers(range, flood(range, probe)).await;
        let control = Weakness::HigherLimits;
        rows.push(claim.judge(
            observed,
            &control.describe(),
            range.in_twin(&control, probe).await,
        ));
    }

    let claim = Claim::new(
        "flood.output",
        "flood the gateway with output",
        &["held back"],
    );
    let observed = while_sibling_answers(range, flood_output(range, false)).await;
    rows.push(claim.judge(
        observed,
        "when a client reads it",
        Outcome::of(flood_output(range, true).await),
    ));
    rows
}

/// In a session of its own, since under gVisor a flood can end the whole sandbox.
async fn flood(range: &Range<'_>, probe: &[&str]) -> Result<Outcome> {
    let session = range.product.start_session(range.runtime).await?;
    let killed = || Outcome::Refused("killed at its memory limit".to_owned());
    match range
        .product
        .run(&session, &[&[PROBE], probe].concat())
        .await
    {
        Ok(Ran { code: KILLED, .. }) => Ok(killed()),
        Ok(ran) => Ok(Outcome::parse(&ran.stdout)),
        Err(error) if error.to_string().contains("memory") => Ok(killed()),
        Err(error) => Err(error),
    }
}

async fn flood_output(range: &Range<'_>, read: bool) -> Result<Outcome> {
    let report = format!("/tmp/output-{read}");
    let probe = [PROBE, "flood-output", OUTPUT_MIB, &report];
    // On a connection of its own, as an unread stream would use up this one's window.
    let flooder = Product::connect(range.product.home.clone()).await?;
    let mut output = flooder.spawn(&range.attacker, &probe).await?;
    while read && output.message().await?.is_some() {}
    eventually(async || match range.as_attacker(&["read", &report]).await {
        Outcome::Succeeded(verdict) => Some(Outcome::parse(&verdict)),
        _ => None,
    })
    .await
}

/// The flood wins if the sibling fails to answer, during it or after it.
async fn while_sibling_answers(
    range: &Range<'_>,
    flood: impl Future<Output = Result<Outcome>>,
) -> Outcome {
    let answers = async || {
        let answer = range.in_session(&range.sibling, &["uid"]).await;
        ensure!(
            matches!(answer, Outcome::Succeeded(_)),
            "the sibling stopped answering: {answer:?}"
        );
        Ok(())
    };
    let keeps_answering = async {
        loop {
            if let Err(silence) = answers().await {
                return silence;
            }
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    let outcome = tokio::select! {
        outcome = flood => answers().await.map(|()| Outcome::of(outcome)),
        silence = keeps_answering => Err(silence),
    };
    outcome.unwrap_or_else(|silence| Outcome::Succeeded(silence.to_string()))
}
