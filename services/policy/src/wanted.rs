//! A grant as it was written, before the clock, the engine and the group fill in the rest.

use std::time::Duration;

use bulkhead_grants::{Grant, Image, Invalid, Limits, Rule};
use jiff::Timestamp;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Wanted {
    pub(crate) draft: Draft,
    pub(crate) expires: Option<Expiry>,
    pub(crate) uses: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Draft {
    Rule(Rule),
    /// An image's name, still to be pinned.
    Image(String),
    Limits(SomeLimits),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    At(Timestamp),
    /// Counted from when the change is submitted.
    After(Duration),
}

/// The limits that were named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SomeLimits {
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) disk_bytes: Option<u64>,
    pub(crate) millicpus: Option<u32>,
    pub(crate) processes: Option<u32>,
    pub(crate) lifetime_seconds: Option<u64>,
    pub(crate) idle_seconds: Option<u64>,
}

impl Wanted {
    /// The grant with every default written out. Limits that were not named come from `limits`.
    pub(crate) fn resolve(
        &self,
        image_id: Option<&str>,
        limits: Limits,
        now: Timestamp,
    ) -> Result<Grant, Invalid> {
        let rule = match &self.draft {
            Draft::Rule(rule) => rule.clone(),
            Draft::Limits(named) => Rule::Limits(named.over(limits)),
            Draft::Image(name) => {
                let id = image_id.ok_or_else(|| {
                    invalid!("the engine has no image {name}; build or pull it, then submit again")
                })?;
                let (name, id) = (name.clone(), id.to_owned());
                Rule::Image(Image { name, id })
            }
        };
        rule.validate()?;
        Ok(Grant {
            rule,
            expires_at: self.expires.map(|end| end.resolve(now)).transpose()?,
            uses: self.uses,
        })
    }
}

impl From<Draft> for Wanted {
    fn from(draft: Draft) -> Self {
        Self {
            draft,
            expires: None,
            uses: None,
        }
    }
}

impl From<Rule> for Wanted {
    fn from(rule: Rule) -> Self {
        Draft::Rule(rule).into()
    }
}

impl Expiry {
    pub(crate) fn resolve(self, now: Timestamp) -> Result<Timestamp, Invalid> {
        match self {
            Self::At(end) if end > now => Ok(end),
            Self::At(end) => Err(invalid!(
                "{end} has passed; give a later time, or remove the grant"
            )),
            Self::After(duration) => now
                .checked_add(duration)
                .map_err(|_| invalid!("that is too long; leave `expires` out for no expiry")),
        }
    }
}

impl SomeLimits {
    pub(crate) fn over(self, base: Limits) -> Limits {
        Limits {
            memory_bytes: self.memory_bytes.unwrap_or(base.memory_bytes),
            disk_bytes: self.disk_bytes.unwrap_or(base.disk_bytes),
            millicpus: self.millicpus.unwrap_or(base.millicpus),
            processes: self.processes.unwrap_or(base.processes),
            lifetime_seconds: self.lifetime_seconds.unwrap_or(base.lifetime_seconds),
            idle_seconds: self.idle_seconds.unwrap_or(base.idle_seconds),
        }
    }
}
