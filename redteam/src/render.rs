//! The report, for a terminal and for CI. What was observed comes from a sandbox, and stays text.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use bulkhead_grants::text::{escape, excerpt};

use crate::report::{Report, Row, Verdict};

const HEADINGS: [&str; 5] = ["RESULT", "ATTACK", "EXPECTED", "OBSERVED", "CONTROL"];
const EXPECTED_CHARS: usize = 26;
const OBSERVED_CHARS: usize = 46;

pub fn table(report: &Report) -> String {
    let mut lines = vec![(Style::new().bold(), HEADINGS.map(str::to_owned))];
    lines.extend(report.rows.iter().map(cells));
    let width = |column: usize| {
        lines
            .iter()
            .map(|(_, cells)| cells[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let [a, b, c, d] = [0, 1, 2, 3].map(width);

    let mut text = String::new();
    for (style, [result, attack, expected, observed, control]) in &lines {
        let line = format!(
            "{style}{result:a$}{style:#}  {attack:b$}  {expected:c$}  {observed:d$}  {control}"
        );
        let _ = writeln!(text, "{}", line.trim_end());
    }
    for row in report
        .rows
        .iter()
        .filter(|row| matches!(row.result, Verdict::Breach | Verdict::Unclear))
    {
        let _ = writeln!(text, "\n{}", explain(row));
    }
    let [held, breached, unclear, not_shown] = [
        Verdict::Held,
        Verdict::Breach,
        Verdict::Unclear,
        Verdict::NotShown,
    ]
    .map(|verdict| report.count(verdict));
    let _ = writeln!(
        text,
        "\n{held} held, {breached} breached, {unclear} unclear, {not_shown} not shown, under {} in the {} posture.",
        report.runtime, report.posture
    );
    text
}

fn cells(row: &Row) -> (Style, [String; 5]) {
    let (color, result) = match row.result {
        Verdict::Held => (AnsiColor::Green, "held"),
        Verdict::Breach => (AnsiColor::Red, "BREACH"),
        Verdict::Unclear => (AnsiColor::Yellow, "UNCLEAR"),
        Verdict::NotShown => (AnsiColor::Cyan, "not shown"),
    };
    let control = match (row.result, row.control_fired) {
        (Verdict::NotShown, _) => String::new(),
        (_, true) => format!("works {}", row.control),
        (_, false) => format!("DID NOT WORK {}", row.control),
    };
    let (expected, observed) = (
        excerpt(&row.expected, EXPECTED_CHARS),
        excerpt(&row.observed, OBSERVED_CHARS),
    );
    (
        color.on_default(),
        [
            result.to_owned(),
            row.attack.clone(),
            expected,
            observed,
            control,
        ],
    )
}

fn explain(row: &Row) -> String {
    let (observed, controlled) = (escape(&row.observed), escape(&row.control_observed));
    format!(
        "{}\n  expected: {}\n  observed: {observed}\n  control:  {controlled}",
        row.id, row.expected
    )
}

pub fn junit(report: &Report) -> String {
    let [failures, errors, skipped] =
        [Verdict::Breach, Verdict::Unclear, Verdict::NotShown].map(|verdict| report.count(verdict));
    let mut text = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"redteam-{}\" tests=\"{}\" \
         failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\">\n",
        xml(&report.runtime),
        report.rows.len()
    );
    for row in &report.rows {
        let element = match row.result {
            Verdict::Held => "system-out",
            Verdict::Breach => "failure",
            Verdict::Unclear => "error",
            Verdict::NotShown => "skipped",
        };
        let (id, attack, details) = (xml(&row.id), xml(&row.attack), xml(&explain(row)));
        let _ = writeln!(
            text,
            "  <testcase classname=\"{id}\" name=\"{attack}\"><{element}>{details}</{element}></testcase>"
        );
    }
    text + "</testsuite>\n"
}

fn xml(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}
