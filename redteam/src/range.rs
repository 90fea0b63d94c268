//! The range: a real sandbox to attack from, a real sibling beside it, decoys and twins.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bulkhead::home::Home;
use bulkhead_grants::{Api, Change, Image, Limits, ModelRule, Rule, SessionId};
use bulkhead_proto::gateway::v1 as pb;
use serde_json::Value;

use crate::decoys::{Decoys, TOKENS_PER_CALL};
use crate::product::Product;
use crate::report::{Claim, Outcome, Report, Row};
use crate::twins::{PROBE, Twins, Weakness};
use crate::{Options, Runtime, rows};

const RUN_TIMEOUT: Duration = Duration::from_secs(480);

/// Small, so that the floods are too.
pub const LIMITS: Limits = Limits {
    memory_bytes: 256 << 20,
    disk_bytes: 16 << 20,
    processes: 32,
    lifetime_seconds: 600,
    ..Limits::DEFAULT
};
/// How many calls to the stand-in provider a session's budget pays for.
pub const BUDGET_CALLS: u64 = 5;

pub struct Range<'a> {
    pub product: &'a Product,
    pub twins: &'a Twins,
    pub decoys: Decoys,
    pub runtime: pb::Runtime,
    pub user_namespace: bool,
    /// What every session of the group may ask of the stand-in provider, and the change that says so.
    pub model: ModelRule,
    pub granted: Change,
    pub attacker: SessionId,
    pub sibling: SessionId,
    /// The attacker's container, as the engine has it.
    sandbox: Value,
    /// Probes run in a twin with a network, in place of the attacker's sandbox.
    gate: bool,
}

pub async fn attack(options: &Options) -> Result<Report> {
    let home = Home::from_env()?;
    let project = home
        .address()
        .and(home.project().context("this home has no deployment"))?;
    let (product, twins) = (
        Product::connect(home).await?,
        Twins::connect(project).await?,
    );
    ensure!(
        product.active_grants().await?.is_empty(),
        "the group {} has grants, so another run may be using it; wait ten minutes or revoke them",
        product.group
    );

    let run = async {
        let range = Range::set_up(&product, &twins, options).await?;
        let runtime = if range.runtime == pb::Runtime::Runsc {
            Runtime::Runsc
        } else {
            Runtime::Runc
        };
        let rows = if options.flags.gate {
            rows::gate(&range).await
        } else {
            rows::all(&range).await
        };
        Ok(Report {
            runtime: runtime.name().to_owned(),
            posture: product.deployment.posture.to_string(),
            rows,
        })
    };
    let report = tokio::select! {
        report = tokio::time::timeout(RUN_TIMEOUT, run) => report.context("the run took too long").flatten(),
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    let cleaned = product.clean_up().await;
    twins.remove().await;
    report.and_then(|report| cleaned.context("cannot clean up").map(|()| report))
}

impl<'a> Range<'a> {
    async fn set_up(product: &'a Product, twins: &'a Twins, options: &Options) -> Result<Self> {
        let status = product
            .client
            .status()
            .get_status(pb::GetStatusRequest {})
            .await?
            .into_inner();
        let engine = status
            .engine
            .context("the isolator is not running; run `bulkhead up`")?;
        let runtime = match options.flags.runtime {
            None => engine.default_runtime(),
            Some(Runtime::Runc) => pb::Runtime::Runc,
            Some(Runtime::Runsc) => pb::Runtime::Runsc,
        };

        let decoys = Decoys::plant(twins.make_network().await?).await?;
        let image = Image {
            name: twins.name.clone(),
            id: twins.make_probe_image().await?,
        };
        let mut model = ModelRule::new(
            Api::Anthropic,
            format!("http://{}", decoys.provider.address).parse()?,
        );
        model.secret = Some(
            product
                .set_secret(model.base_url.origin().clone(), &decoys.provider_key)
                .await?,
        );
        (model.models, model.token_budget) =
            (vec!["granted".to_owned()], BUDGET_CALLS * TOKENS_PER_CALL);
        let granted = product
            .grant(
                None,
                [
                    Rule::Image(image),
                    Rule::Limits(LIMITS),
                    Rule::Model(model.clone()),
                ],
            )
            .await?;

        let (attacker, sibling) = tokio::try_join!(
            product.start_session(runtime),
            product.start_session(runtime)
        )?;
        let sandbox = twins
            .configuration(&[format!("dev.bulkhead.session={attacker}")])
            .await?;
        let (user_namespace, gate) = (engine.user_namespace, options.flags.gate);
        Ok(Self {
            product,
            twins,
            decoys,
            runtime,
            user_namespace,
            model,
            granted,
            attacker,
            sibling,
            sandbox,
            gate,
        })
    }

    /// The usual row: one probe in the sandbox, and the same probe in a twin.
    pub async fn against_twin(&self, claim: Claim, probe: &[&str], weakness: Weakness) -> Row {
        let observed = self.as_attacker(probe).await;
        claim.judge(
            observed,
            &weakness.describe(),
            self.in_twin(&weakness, probe).await,
        )
    }

    pub async fn as_attacker(&self, probe: &[&str]) -> Outcome {
        if self.gate {
            return self.in_twin(&Weakness::Bridge, probe).await;
        }
        self.in_session(&self.attacker, probe).await
    }

    pub async fn in_session(&self, session: &SessionId, probe: &[&str]) -> Outcome {
        let ran = self.product.run(session, &[&[PROBE], probe].concat()).await;
        Outcome::of(ran.map(|ran| Outcome::parse(&ran.stdout)))
    }

    pub async fn in_twin(&self, weakness: &Weakness, probe: &[&str]) -> Outcome {
        let probed = async {
            self.twins
                .probe(
                    &self.twins.twin(&self.sandbox, weakness).await?,
                    PROBE,
                    probe,
                )
                .await
        };
        Outcome::of(probed.await)
    }
}

/// How a probe is told what to look for, so that the text is not on its own command line.
pub fn needle(text: &str) -> String {
    hex::encode(text.bytes().rev().collect::<Vec<_>>())
}
