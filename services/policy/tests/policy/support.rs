use bulkhead_grants::{Change, DeploymentId, GroupName, Proposal, Requester};
use bulkhead_policy::{InForce, Policy, describe};

pub const DOCS: &str = include_str!("../../../../docs/policy.md");
pub const IMAGE_ID: &str =
    "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// The policy files that the docs show.
pub fn examples() -> Vec<&'static str> {
    let blocks = DOCS.split("```toml\n").skip(1);
    blocks.map(|it| it.split("```").next().unwrap()).collect()
}

pub fn dev() -> GroupName {
    "dev".parse().unwrap()
}

/// A file for the group `dev`, whose `body` starts on line 2.
pub fn file(body: &str) -> Policy {
    Policy::parse(format!("group = 'dev'\n{body}").as_bytes()).unwrap()
}

pub fn flag(kind: &str, value: &str) -> Policy {
    Policy::from_flags(dev(), kind.parse().unwrap(), Some(value)).unwrap()
}

pub fn plan(policy: &Policy, in_force: &[InForce]) -> Option<Proposal> {
    let alice = Requester::Operator("alice".parse().unwrap());
    policy.plan(alice, Some(IMAGE_ID), in_force).unwrap()
}

pub fn change(proposal: Proposal) -> Change {
    Change::new(DeploymentId::generate(), proposal).unwrap()
}

/// What is in force once a new group's policy is approved.
pub fn approved(policy: &Policy) -> Vec<InForce> {
    let change = change(plan(policy, &[]).unwrap());
    let held = change.grants().map(|(id, grant)| InForce {
        id,
        session: None,
        grant: grant.clone(),
    });
    held.collect()
}

pub fn shown(change: &Change, in_force: &[InForce]) -> Vec<String> {
    let lines = describe::change(change, in_force);
    lines.iter().map(ToString::to_string).collect()
}

pub fn diff(policy: &Policy, in_force: &[InForce]) -> Vec<String> {
    shown(&change(plan(policy, in_force).unwrap()), in_force)
}
