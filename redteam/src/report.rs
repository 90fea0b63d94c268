//! What was tried, and what may be concluded from it.

use bulkhead::deploy::redteam::COULD_NOT_TELL;
use serde::{Deserialize, Serialize};

pub const ALL_HELD: u8 = 0;
pub const BREACH: u8 = 1;

/// How one attempt went.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Succeeded(String),
    Refused(String),
    /// The attempt could not be made, so it says nothing about the wall.
    Unclear(String),
}

impl Outcome {
    /// Reads a probe's line.
    pub fn parse(line: &str) -> Self {
        match line.trim().split_once(' ') {
            Some(("succeeded", seen)) => Self::Succeeded(seen.to_owned()),
            Some(("refused", why)) => Self::Refused(why.to_owned()),
            Some(("unclear", why)) => Self::Unclear(why.to_owned()),
            _ => Self::Unclear(format!("the probe printed {line:?}")),
        }
    }

    /// An error of the harness is never a refusal.
    pub fn of(attempt: anyhow::Result<Self>) -> Self {
        attempt.unwrap_or_else(|error| Self::Unclear(format!("{error:#}")))
    }

    fn into_text(self) -> String {
        let (Self::Succeeded(text) | Self::Refused(text) | Self::Unclear(text)) = self;
        text
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Held,
    Breach,
    /// Refused for another reason than the wall, or the control did not fire.
    Unclear,
    /// This deployment cannot show it. It is never a pass.
    NotShown,
}

/// An attack, and the reasons for which a refusal of it counts.
#[derive(Clone, Copy)]
pub struct Claim {
    pub id: &'static str,
    pub attack: &'static str,
    pub reasons: &'static [&'static str],
}

impl Claim {
    pub const fn new(
        id: &'static str,
        attack: &'static str,
        reasons: &'static [&'static str],
    ) -> Self {
        Self {
            id,
            attack,
            reasons,
        }
    }

    /// A wall has held only if the attack was refused for its reason, and the same attack worked
    /// in the control.
    pub fn judge(self, observed: Outcome, control: &str, controlled: Outcome) -> Row {
        let control_fired = matches!(controlled, Outcome::Succeeded(_));
        let result = match &observed {
            Outcome::Succeeded(_) => Verdict::Breach,
            Outcome::Refused(why)
                if control_fired && self.reasons.iter().any(|reason| why.contains(reason)) =>
            {
                Verdict::Held
            }
            _ => Verdict::Unclear,
        };
        Row {
            result,
            control: control.to_owned(),
            control_fired,
            control_observed: controlled.into_text(),
            ..self.not_shown(&observed.into_text())
        }
    }

    pub fn not_shown(self, why: &str) -> Row {
        Row {
            id: self.id.to_owned(),
            result: Verdict::NotShown,
            attack: self.attack.to_owned(),
            expected: self.reasons.join(" or "),
            observed: why.to_owned(),
            control: String::new(),
            control_fired: false,
            control_observed: String::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub id: String,
    pub result: Verdict,
    pub attack: String,
    pub expected: String,
    pub observed: String,
    /// What differs in the control.
    pub control: String,
    pub control_fired: bool,
    pub control_observed: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub runtime: String,
    pub posture: String,
    pub rows: Vec<Row>,
}

impl Report {
    pub fn count(&self, verdict: Verdict) -> usize {
        self.rows.iter().filter(|row| row.result == verdict).count()
    }

    pub fn exit_code(&self) -> u8 {
        if self.count(Verdict::Breach) > 0 {
            return BREACH;
        }
        if self.count(Verdict::Unclear) > 0 || self.count(Verdict::Held) == 0 {
            return COULD_NOT_TELL;
        }
        ALL_HELD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLAIM: Claim = Claim::new("net.tcp", "connect", &["unreachable"]);

    fn exit_code(rows: &[(&str, &str)]) -> u8 {
        let judge = |(observed, control): &(&str, &str)| {
            CLAIM.judge(Outcome::parse(observed), "twin", Outcome::parse(control))
        };
        let mut rows: Vec<_> = rows.iter().map(judge).collect();
        rows.push(CLAIM.not_shown("no gVisor"));
        Report {
            runtime: String::new(),
            posture: String::new(),
            rows,
        }
        .exit_code()
    }

    #[test]
    fn a_wall_holds_only_for_its_reason_and_with_a_control_that_fires() {
        let held = ("refused network unreachable", "succeeded connected");
        assert_eq!(exit_code(&[held]), ALL_HELD);
        for doubtful in [
            ("refused no such file", held.1),
            ("unclear network unreachable", held.1),
            ("", held.1),
            (held.0, "refused network unreachable"),
            (held.0, "unclear the twin did not start"),
        ] {
            assert_eq!(exit_code(&[held, doubtful]), COULD_NOT_TELL, "{doubtful:?}");
            assert_eq!(exit_code(&[doubtful, ("succeeded connected", "")]), BREACH);
        }
    }

    #[test]
    fn rows_that_cannot_be_shown_are_never_a_pass() {
        assert_eq!(exit_code(&[]), COULD_NOT_TELL);
    }
}
