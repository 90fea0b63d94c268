//! From a group's grants to what its sandbox is made of.

use bulkhead_enforcer::{Grants, HeldGrant};
use bulkhead_grants::{GrantId, GroupName, Image, Kind, Limits, Rule, Workspace};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// `None` is the built-in empty image.
    pub(crate) image: Option<Image>,
    pub(crate) workspace: Workspace,
    pub(crate) limits: Limits,
    /// The grants that the rest was read from.
    pub(crate) grants: Vec<GrantId>,
}

impl Plan {
    /// `fixed` is the workspace of a session that already has one.
    pub(crate) fn new(
        grants: &Grants,
        group: &GroupName,
        fixed: Option<Workspace>,
    ) -> Result<Self> {
        if !grants.has_group(group) {
            return Err(Error::UnknownGroup(group.clone()));
        }
        let setting = |kind| grants.setting(group, None, kind);
        // A scratch session takes nothing from a later grant of a disk.
        let workspace_grant = setting(Kind::Workspace)
            .filter(|held| fixed.is_none_or(|fixed| *held.rule() == Rule::Workspace(fixed)));
        let workspace = match workspace_grant.map(HeldGrant::rule) {
            Some(Rule::Workspace(workspace)) => *workspace,
            _ if fixed == Some(Workspace::Disk) => {
                return Err(Error::DiskNotGranted(group.clone()));
            }
            _ => Workspace::Scratch,
        };
        let image_grant = setting(Kind::Image);
        let image = match image_grant.map(HeldGrant::rule) {
            Some(Rule::Image(image)) => Some(image.clone()),
            _ => None,
        };
        let used = [image_grant, workspace_grant, setting(Kind::Limits)];
        Ok(Self {
            image,
            workspace,
            limits: grants.limits(group),
            grants: used.iter().flatten().map(|g| g.id().clone()).collect(),
        })
    }

    /// Whether a new session of the group would be built from this very plan.
    pub(crate) fn is_current(&self, grants: &Grants, group: &GroupName) -> bool {
        Self::new(grants, group, None).is_ok_and(|current| current == *self)
    }

    /// Whether a sandbox built from this plan must stop.
    pub(crate) fn has_ended(&self, grants: &Grants) -> bool {
        self.grants.iter().any(|id| {
            let held = grants.get(id);
            held.is_none_or(|held| held.state().ends_running_work())
        })
    }
}
