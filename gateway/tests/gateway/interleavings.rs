//! Whatever happens in whatever order, each enforcer ends with the grants that the record shows.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_grants::{Change, Grant, Posture, Rule};
use bulkhead_mesh::Service;
use bulkhead_proto::gateway::v1::ChangeState;
use bulkhead_testkit::eventually;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use tonic::{Code, Status};

use crate::world::{ENFORCERS, World, egress, first_grant};

const BRIEF: SignedDuration = SignedDuration::from_millis(300);

#[derive(Clone, Debug)]
enum Step {
    Submit {
        setting: bool,
        brief: bool,
    },
    Approve(Index),
    Reject(Index),
    Revoke(Index),
    /// All three at once.
    Race(Index),
    /// Lets each brief grant end, approved or not.
    Expire,
    Stop(Service),
    Start(Service),
    Restart(Service),
}

fn step() -> impl Strategy<Value = Step> {
    let submit = (prop::bool::weighted(0.3), prop::bool::weighted(0.2));
    prop_oneof![
        7 => submit.prop_map(|(setting, brief)| Step::Submit { setting, brief }),
        7 => any::<Index>().prop_map(Step::Approve),
        1 => any::<Index>().prop_map(Step::Reject),
        2 => any::<Index>().prop_map(Step::Revoke),
        1 => any::<Index>().prop_map(Step::Race),
        1 => Just(Step::Expire),
        2 => select(&ENFORCERS[..]).prop_map(Step::Stop),
        1 => select(&ENFORCERS[..]).prop_map(Step::Start),
        1 => select(&ENFORCERS[..]).prop_map(Step::Restart),
        1 => Just(Step::Restart(Service::Gateway)),
    ]
}

/// What the operator has been told.
#[derive(Default)]
struct Told {
    changes: Vec<Change>,
    decided: BTreeMap<String, ChangeState>,
    revoked: BTreeSet<String>,
}

proptest! {
    #![proptest_config(Config {
        cases: 10,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        max_shrink_time: 20_000,
        ..Config::default()
    })]

    #[test]
    fn every_enforcer_ends_with_exactly_the_recorded_grants(steps in prop::collection::vec(step(), 20..50)) {
        tokio::runtime::Runtime::new().unwrap().block_on(play(steps));
    }
}

async fn play(steps: Vec<Step>) {
    let (mut world, mut told) = (World::start(Posture::Hardened).await, Told::default());
    told.changes.push(world.hold(egress("first")).await);
    for (number, step) in steps.into_iter().enumerate() {
        let alice = world.alice();
        match step {
            Step::Submit { setting, brief } => {
                let name = format!("h{number}");
                let rule = if setting {
                    Rule::Persona(name)
                } else {
                    egress(name)
                };
                let expires_at = brief.then(|| Timestamp::now() + BRIEF);
                let change = world.change(Grant {
                    expires_at,
                    ..rule.into()
                });
                match alice.submit(&change).await {
                    Ok(_) => told.changes.push(change),
                    Err(status) => {
                        assert!(brief && status.message().contains("expired"), "{status:?}")
                    }
                }
            }
            Step::Approve(index) => told.decide(&world, index, [true, false, false]).await,
            Step::Reject(index) => told.decide(&world, index, [false, true, false]).await,
            Step::Revoke(index) => told.decide(&world, index, [false, false, true]).await,
            Step::Race(index) => told.decide(&world, index, [true; 3]).await,
            Step::Expire => told.outlast_brief_grants().await,
            Step::Stop(service) => world.down(service).await,
            Step::Start(service) => world.up(service).await,
            Step::Restart(service) => {
                world.down(service).await;
                world.up(service).await;
            }
        }
    }
    told.outlast_brief_grants().await;
    world.start_all().await;

    let alice = world.alice();
    let mut approved = Vec::new();
    for change in &told.changes {
        let state = alice.state(change).await;
        let decision =
            Some(state).filter(|it| [ChangeState::Approved, ChangeState::Rejected].contains(it));
        assert_eq!(decision.as_ref(), told.decided.get(change.id().as_str()));
        approved.extend((state == ChangeState::Approved).then_some(change));
    }
    let is_setting = |change: &Change| change.proposal().grants[0].rule.kind().is_setting();
    let newest_setting = approved
        .iter()
        .rfind(|it| is_setting(it))
        .map(|it| it.id().clone());
    approved.retain(|change| {
        change.proposal().grants[0].expires_at.is_none()
            && !told.revoked.contains(&first_grant(change))
            && (!is_setting(change) || Some(change.id()) == newest_setting.as_ref())
    });
    let expected: Vec<_> = approved.into_iter().map(first_grant).collect();
    let shown: Vec<_> = alice
        .grants(false)
        .await
        .into_iter()
        .map(|grant| grant.id)
        .collect();
    assert_eq!(shown, expected);
    world.assert_enforced(expected).await;
    assert!(alice.verify().await.intact);
}

impl Told {
    async fn decide(&mut self, world: &World, index: Index, [approve, reject, revoke]: [bool; 3]) {
        let (alice, change) = (world.alice(), index.get(&self.changes));
        let (approved, rejected, revoked) = tokio::join!(
            async { approve && is_recorded(world.approve(change).await) },
            async { reject && is_recorded(alice.reject(change.id()).await) },
            async { revoke && is_recorded(alice.revoke(&first_grant(change)).await) },
        );
        for (happened, state) in [
            (approved, ChangeState::Approved),
            (rejected, ChangeState::Rejected),
        ] {
            if happened {
                assert_eq!(
                    *self.decided.entry(change.id().to_string()).or_insert(state),
                    state
                );
            }
        }
        self.revoked.extend(revoked.then(|| first_grant(change)));
    }

    async fn outlast_brief_grants(&self) {
        let ends = self
            .changes
            .iter()
            .map(|change| change.proposal().grants[0].expires_at);
        let last = ends.max().flatten();
        eventually("they have ended", async || {
            (Some(Timestamp::now()) > last).then_some(())
        })
        .await;
    }
}

fn is_recorded<T>(reply: Result<T, Status>) -> bool {
    let Err(status) = reply else { return true };
    let recorded = status.message().contains("the decision is recorded");
    assert!(
        recorded || [Code::FailedPrecondition, Code::NotFound].contains(&status.code()),
        "{status:?}"
    );
    recorded
}
