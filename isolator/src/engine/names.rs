//! The names and labels by which a deployment knows its own containers and volumes.

use std::collections::HashMap;

use bulkhead_grants::{DeploymentId, SessionId};

pub(super) const DEPLOYMENT_LABEL: &str = "dev.bulkhead.deployment";
const SESSION_LABEL: &str = "dev.bulkhead.session";

/// What a container is to its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Sandbox,
    /// Measures a disk workspace.
    Meter,
    /// Moves files to and from a disk workspace.
    Copier,
    /// Lets an image's files be looked at. It never starts.
    Probe,
}

impl Role {
    const ALL: [Self; 4] = [Self::Sandbox, Self::Meter, Self::Copier, Self::Probe];

    fn suffix(self) -> &'static str {
        match self {
            Self::Sandbox => "",
            Self::Meter => "-meter",
            Self::Copier => "-copier",
            Self::Probe => "-probe",
        }
    }
}

pub(super) struct Names {
    deployment: DeploymentId,
    prefix: String,
}

impl Names {
    pub(super) fn new(deployment: DeploymentId) -> Self {
        let prefix = format!("bulkhead-{}-", &deployment.as_str()[..8]);
        Self { deployment, prefix }
    }

    pub(super) fn container(&self, session: &SessionId, role: Role) -> String {
        format!("{}{session}{}", self.prefix, role.suffix())
    }

    pub(super) fn volume(&self, session: &SessionId) -> String {
        self.container(session, Role::Sandbox)
    }

    pub(super) fn image(&self) -> String {
        format!("{}empty", self.prefix)
    }

    /// Reads the name of a container or a volume.
    pub(super) fn parse(&self, name: &str) -> Option<(SessionId, Role)> {
        let rest = name.trim_start_matches('/').strip_prefix(&self.prefix)?;
        let read = |role: Role| Some((rest.strip_suffix(role.suffix())?.parse().ok()?, role));
        Role::ALL.into_iter().find_map(read)
    }

    /// Only a sandbox and its volume carry the session's label, so a filter on it finds one of each.
    pub(super) fn labels(&self, session: &SessionId, role: Role) -> HashMap<String, String> {
        let mut labels = HashMap::from([(DEPLOYMENT_LABEL.into(), self.deployment.to_string())]);
        if role == Role::Sandbox {
            labels.insert(SESSION_LABEL.into(), session.to_string());
        }
        labels
    }

    /// The deployment's label, as `KEY=VALUE`.
    pub(super) fn label(&self) -> String {
        format!("{DEPLOYMENT_LABEL}={}", self.deployment)
    }

    /// A query filter that matches only what has the deployment's label.
    pub(super) fn filter(&self) -> HashMap<String, Vec<String>> {
        HashMap::from([("label".into(), vec![self.label()])])
    }

    pub(super) fn owns(&self, labels: Option<&HashMap<String, String>>) -> bool {
        let label = labels.and_then(|labels| labels.get(DEPLOYMENT_LABEL));
        label.is_some_and(|id| id == self.deployment.as_str())
    }
}
