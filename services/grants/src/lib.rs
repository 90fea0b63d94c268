//! The only source of authority: signed documents, and who may sign them.
//!
//! A [`Change`] holds [`Grant`]s, each of which allows one [`Rule`]. [`Trust`] reads the host's
//! list of approvers and is the only maker of a [`VerifiedChange`]. Every name, host and path is
//! parsed once, into a type that holds its one canonical spelling.

#[macro_use]
mod invalid;

mod approvers;
mod change;
mod host;
mod names;
pub mod operators;
mod path;
mod rule;
pub mod secret;
mod signature;
pub mod text;
mod trust;

pub use approvers::Approvers;
pub use change::{Change, Grant, Narrowing, Proposal, Requester};
pub use host::{BaseUrl, Host, HostPattern, Origin, Scheme};
pub use invalid::Invalid;
pub use names::{ChangeId, DeploymentId, GrantId, GroupName, OperatorName, SecretName, SessionId};
pub use path::{PathPattern, RequestPath, wildcard_matches};
pub use rule::{
    Api, Auth, EgressRule, Extra, Image, Kind, Limits, Method, ModelRule, Rule, Tool, TunnelRule,
    Workspace,
};
pub use signature::{Namespace, Signers, SigningKey};
pub use trust::{Deployment, Posture, Trust, VerifiedChange, VerifyError};

/// Fresh random bytes from the operating system.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system supplies randomness");
    bytes
}
