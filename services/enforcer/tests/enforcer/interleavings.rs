//! The ledger against a plain model of what it was told.

use bulkhead_enforcer::GrantState;
use bulkhead_grants::{Grant, Rule, Workspace};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::{Rig, egress, first};

/// Changes 0 and 1 are good for two uses. Changes 2 and 3 are revisions of one setting.
const CHANGES: usize = 4;
const USES: u64 = 2;

#[derive(Clone, Copy, Debug)]
enum Step {
    Approve(usize),
    Revoke(usize),
    Spend(usize),
    ToggleKey,
    Restart,
}

#[derive(Default)]
struct Model {
    arrived: [bool; CHANGES],
    revoked: [bool; CHANGES],
    used: [u64; CHANGES],
    key_removed: bool,
}

impl Model {
    fn is_active(&self, n: usize) -> bool {
        let superseded = n == 2 && self.arrived[3];
        let ended = self.revoked[n] || superseded || self.used[n] >= USES;
        self.arrived[n] && !ended && !self.key_removed
    }
}

async fn check(steps: Vec<Step>) {
    let mut rig = Rig::start().await;
    rig.approve(&[]).await;
    let counted = Grant {
        uses: Some(USES),
        ..egress()
    };
    let setting = Grant::from(Rule::Workspace(Workspace::Disk));
    let changes = [&counted, &counted, &setting, &setting].map(|it| rig.change(it.clone()));
    let (mut model, mut other_approvers) = (Model::default(), String::new());

    for step in steps {
        match step {
            Step::Approve(n) => {
                let signed = rig.fixture.signed(&changes[n]);
                rig.send(vec![signed], vec![]).await.unwrap();
                model.arrived[n] |= !model.key_removed;
            }
            Step::Revoke(n) => {
                rig.revoke(first(&changes[n])).await;
                model.revoked[n] = true;
            }
            Step::Spend(n) => {
                let spent = rig.spend(&first(&changes[n])).await.unwrap();
                assert_eq!(spent.is_some(), model.is_active(n));
                model.used[n] += u64::from(spent.is_some());
            }
            Step::ToggleKey => {
                other_approvers = rig.set_approvers(&other_approvers).await;
                model.key_removed ^= true;
            }
            Step::Restart => {
                rig = rig.restart().await;
                rig.approve(&[]).await;
            }
        }
        for (n, change) in changes.iter().enumerate() {
            let is_active = rig.state(change).await == Some(GrantState::Active);
            assert_eq!(is_active, model.is_active(n), "change {n} after {step:?}");
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 24,
        max_shrink_iters: 24,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_order_of_decisions_and_restarts_leaves_exactly_the_expected_grants(
        steps in prop::collection::vec(prop_oneof![
            5 => (0..CHANGES).prop_map(Step::Approve),
            1 => (0..CHANGES).prop_map(Step::Revoke),
            4 => (0..2_usize).prop_map(Step::Spend),
            1 => Just(Step::ToggleKey),
            2 => Just(Step::Restart),
        ], 1..24),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.unwrap().block_on(check(steps));
    }
}
