//! Turns what people write into changes, and changes into what people read.
//!
//! A [`Policy`] comes from a file, from flags or from a preset, and [`Policy::plan`] compares it
//! with the grants in force. [`describe`] is what an approver reads before signing.

/// Builds an [`Invalid`] as `format!` builds a string.
macro_rules! invalid {
    ($($arguments:tt)*) => { bulkhead_grants::Invalid::new(format!($($arguments)*)) };
}

pub mod describe;
mod fields;
mod flags;
mod hosts;
mod plan;
mod source;
mod tables;
pub mod units;
mod wanted;
mod warnings;

use bulkhead_grants::text::excerpt;
use bulkhead_grants::{Grant, GrantId, GroupName, Invalid, Kind, Rule, SessionId};

use crate::wanted::{Draft, Wanted};

/// What someone wants a group to have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    group: GroupName,
    mode: Mode,
    wanted: Vec<Wanted>,
    notes: Vec<String>,
}

/// How a policy stands to the grants in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// Adds what is missing and removes the rest.
    File,
    /// Adds what is missing.
    Preset,
    /// Adds.
    Flags,
}

/// One of a group's active grants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InForce {
    pub id: GrantId,
    /// The one session that it is confined to.
    pub session: Option<SessionId>,
    pub grant: Grant,
}

macro_rules! presets {
    ($($name:literal),*) => {
        /// The names that [`Self::preset`] takes.
        pub const PRESETS: &[&str] = &[$($name),*];
        const PRESET_FILES: &[&str] =
            &[$(include_str!(concat!("../../../compose/presets/", $name, ".toml"))),*];
    };
}

impl Policy {
    /// The most that a file, or the value of a flag, may hold.
    pub const MAX_BYTES: usize = 128 * 1024;

    presets!("pypi", "npm", "crates-io", "debian", "go", "github-read");

    /// Reads a policy file, which states all that its group should have.
    pub fn parse(file: &[u8]) -> Result<Self, Invalid> {
        let (group, wanted) = tables::read_file(&source::decode(file)?)?;
        Ok(Self {
            group,
            mode: Mode::File,
            wanted,
            notes: Vec::new(),
        })
    }

    /// Reads one grant as it is written on the command line.
    pub fn from_flags(group: GroupName, kind: Kind, value: Option<&str>) -> Result<Self, Invalid> {
        let mut notes = Vec::new();
        let wanted = match value.filter(|value| !value.trim().is_empty()) {
            Some(value) => flags::read(kind, value)?,
            None if kind == Kind::Persona => {
                notes.push("no value given: using the default persona".to_owned());
                Rule::Persona(Rule::DEFAULT_PERSONA.to_owned()).into()
            }
            None => {
                let example = flags::example(kind);
                return Err(invalid!("`{kind}` needs a value, as in {example}"));
            }
        };
        Ok(Self {
            group,
            mode: Mode::Flags,
            wanted: vec![wanted],
            notes,
        })
    }

    /// The grants of a built-in policy file, to be added to `group`.
    pub fn preset(name: &str, group: GroupName) -> Result<Self, Invalid> {
        let mut presets = Self::PRESETS.iter().zip(Self::PRESET_FILES);
        let Some((_, file)) = presets.find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            let advice = fields::advise(name, Self::PRESETS);
            return Err(invalid!(
                "`{}` is not a preset; {advice}",
                excerpt(name, 40)
            ));
        };
        Ok(Self {
            group,
            ..Self::parse(file.as_bytes())?.only_adding()
        })
    }

    /// The same grants as a preset, which removes nothing.
    pub fn only_adding(self) -> Self {
        Self {
            mode: Mode::Preset,
            ..self
        }
    }

    pub fn group(&self) -> &GroupName {
        &self.group
    }

    /// The image whose id [`Self::plan`] needs.
    pub fn image_name(&self) -> Option<&str> {
        self.wanted.iter().find_map(|wanted| match &wanted.draft {
            Draft::Image(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// What was assumed, for the person who submits it.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}
