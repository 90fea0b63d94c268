use std::num::NonZeroUsize;

use bulkhead_grants::{
    Change, Deployment, EgressRule, Grant, Namespace, Posture, Proposal, Requester, Rule,
    SigningKey, Trust,
};
use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    Config {
        cases: 512,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn egress(host: &str) -> Grant {
    Rule::Egress(EgressRule::new(host.parse().unwrap())).into()
}

pub fn proposal(grants: Vec<Grant>) -> Proposal {
    let alice = Requester::Operator("alice".parse().unwrap());
    Proposal::new(alice, "dev".parse().unwrap(), grants)
}

pub fn trust(quorum: usize, approvers: &str) -> Trust {
    Trust {
        deployment: Deployment {
            quorum: NonZeroUsize::new(quorum).unwrap(),
            ..Deployment::generate(Posture::Hardened)
        },
        approvers: approvers.parse().unwrap(),
    }
}

pub fn change(trust: &Trust) -> Change {
    let proposal = proposal(vec![egress("api.example.test")]);
    Change::new(trust.deployment.id.clone(), proposal).unwrap()
}

pub fn line(name: &str, key: &SigningKey) -> String {
    format!("{name} {}\n", key.public_key())
}

pub fn approval(key: &SigningKey, change: &Change) -> String {
    key.sign(Namespace::Change, change.bytes()).unwrap()
}
