//! What a check found, and how that is shown.

use std::fmt::Display;

use anyhow::Result;
use serde_json::{Value, json};

use crate::exit;
use crate::output::{DIM, GREEN, PLAIN, RED, Text, YELLOW};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Ok,
    Warning,
    Failed,
    /// Something that it needs has failed.
    Skipped,
}

#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub(super) outcome: Outcome,
    pub(super) detail: String,
    fix: Option<String>,
}

pub(super) struct Report {
    findings: Vec<(&'static str, Finding)>,
    /// Whether each finding is printed as it is made.
    live: bool,
}

impl Finding {
    pub(super) fn ok(detail: impl Display) -> Self {
        Self::new(Outcome::Ok, detail, None)
    }

    pub(super) fn warning(detail: impl Display, fix: impl Display) -> Self {
        Self::new(Outcome::Warning, detail, Some(fix.to_string()))
    }

    pub(super) fn failed(detail: impl Display, fix: impl Display) -> Self {
        Self::new(Outcome::Failed, detail, Some(fix.to_string()))
    }

    pub(super) fn skipped(why: impl Display) -> Self {
        Self::new(Outcome::Skipped, why, None)
    }

    /// A failure from one of our messages, which read "cause; remedy". One that has no remedy, or
    /// only sends its reader here, gets `otherwise`.
    pub(super) fn from_message(message: &str, otherwise: impl Display) -> Self {
        match message.split_once("; ") {
            Some((cause, fix)) if !fix.contains("bulkhead doctor") => Self::failed(cause, fix),
            Some((cause, _)) => Self::failed(cause, otherwise),
            None => Self::failed(message, otherwise),
        }
    }

    /// Makes a failure a warning, where the deployment can work without the thing.
    pub(super) fn tolerated_if(mut self, optional: bool) -> Self {
        if optional && self.outcome == Outcome::Failed {
            self.outcome = Outcome::Warning;
        }
        self
    }

    fn new(outcome: Outcome, detail: impl Display, fix: Option<String>) -> Self {
        let detail = detail.to_string();
        Self {
            outcome,
            detail,
            fix,
        }
    }

    fn word(&self) -> &'static str {
        match self.outcome {
            Outcome::Ok => "ok",
            Outcome::Warning => "warning",
            Outcome::Failed => "failed",
            Outcome::Skipped => "skipped",
        }
    }

    fn print(&self, check: &str) -> Result<()> {
        let style = match self.outcome {
            Outcome::Ok => GREEN,
            Outcome::Warning => YELLOW,
            Outcome::Failed => RED.bold(),
            Outcome::Skipped => DIM,
        };
        let mut text = Text::default();
        text.span(style, format!("{:9}", self.word()))
            .line(PLAIN, format!("{check:16}{}", self.detail));
        if let Some(fix) = &self.fix {
            text.span(DIM, format!("{:>25}", "fix: ")).line(PLAIN, fix);
        }
        text.print()
    }
}

impl From<anyhow::Error> for Finding {
    fn from(error: anyhow::Error) -> Self {
        Self::from_message(&exit::message(&error), "mend that, then run `bulkhead up`")
    }
}

impl Report {
    pub(super) fn new(live: bool) -> Self {
        let findings = Vec::new();
        Self { findings, live }
    }

    pub(super) fn add(&mut self, check: &'static str, finding: Finding) -> Result<()> {
        if self.live {
            finding.print(check)?;
        }
        self.findings.push((check, finding));
        Ok(())
    }

    pub(super) fn failures(&self) -> usize {
        let outcomes = self.findings.iter().map(|(_, found)| found.outcome);
        outcomes.filter(|&it| it == Outcome::Failed).count()
    }

    pub(super) fn to_json(&self) -> Value {
        let row = |(check, found): &(&str, Finding)| json!({ "check": check, "result": found.word(), "detail": found.detail, "fix": found.fix });
        self.findings.iter().map(row).collect()
    }
}
