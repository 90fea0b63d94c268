//! Rows, and how they are printed.

use serde_json::{Value, json};

/// The runtime of a row that no sandbox takes part in, or that mixes both.
pub const ANY: &str = "any";

pub struct Row {
    pub name: &'static str,
    pub runtime: &'static str,
    pub unit: &'static str,
    pub ours: f64,
    /// 0 where there is nothing to compare with.
    pub baseline: f64,
    pub target: Target,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Ours is at most this many times the baseline.
    MaxRatio(f64),
    MinRatio(f64),
    /// Ours is at most this much above the baseline.
    MaxExcess(f64),
    /// Ours is at most this.
    Max(f64),
}

impl Row {
    pub fn new(
        (name, runtime): (&'static str, &'static str),
        unit: &'static str,
        [ours, baseline]: [f64; 2],
        target: Target,
    ) -> Self {
        Self {
            name,
            runtime,
            unit,
            ours,
            baseline,
            target,
        }
    }

    /// A row with no baseline.
    pub fn at_most(
        label: (&'static str, &'static str),
        unit: &'static str,
        ours: f64,
        most: f64,
    ) -> Self {
        Self::new(label, unit, [ours, 0.0], Target::Max(most))
    }

    fn met(&self) -> bool {
        match self.target {
            Target::MaxRatio(ratio) => self.ours <= ratio * self.baseline,
            Target::MinRatio(ratio) => self.ours >= ratio * self.baseline,
            Target::MaxExcess(excess) => self.ours - self.baseline <= excess,
            Target::Max(most) => self.ours <= most,
        }
    }

    fn cells(&self) -> [String; 7] {
        let amount = |value| {
            format!("{} {}", rounded(value), self.unit)
                .trim()
                .to_owned()
        };
        let (baseline, excess) = (amount(self.baseline), self.ours - self.baseline);
        let ratio = format!("{:.2}×", self.ours / self.baseline);
        let sign = if excess < 0.0 { "" } else { "+" };
        let excess = format!("{sign}{}", amount(excess));
        let [baseline, result, target] = match self.target {
            Target::MaxRatio(most) => [baseline, ratio, format!("≤ {most}×")],
            Target::MinRatio(least) => [baseline, ratio, format!("≥ {least}×")],
            Target::MaxExcess(most) => [baseline, excess, format!("≤ +{}", amount(most))],
            Target::Max(most) => [String::new(), String::new(), format!("≤ {}", amount(most))],
        };
        let met = if self.met() { "yes" } else { "**no**" };
        let [name, runtime, met] = [self.name, self.runtime, met].map(String::from);
        [
            name,
            runtime,
            amount(self.ours),
            baseline,
            result,
            target,
            met,
        ]
    }
}

/// Markdown, aligned so that it also reads well in a terminal.
pub fn table(rows: &[Row]) -> String {
    let head = [
        "Row", "Runtime", "Ours", "Baseline", "Result", "Target", "Met",
    ];
    let mut lines = vec![head.map(String::from)];
    lines.extend(rows.iter().map(Row::cells));
    let widths: [usize; 7] = std::array::from_fn(|column| {
        let widths = lines.iter().map(|line| line[column].chars().count());
        widths.max().unwrap_or(0)
    });
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    let render = |line: &[String; 7]| {
        let cells = line.iter().zip(widths);
        let cells: String = cells
            .map(|(cell, width)| format!("| {cell:width$} "))
            .collect();
        cells + "|\n"
    };
    lines.iter().map(render).collect()
}

pub fn json(rows: &[Row]) -> Value {
    let object = |row: &Row| {
        let (kind, target) = match row.target {
            Target::MaxRatio(target) => ("max_ratio", target),
            Target::MinRatio(target) => ("min_ratio", target),
            Target::MaxExcess(target) => ("max_excess", target),
            Target::Max(target) => ("max", target),
        };
        json!({
            "name": row.name,
            "runtime": row.runtime,
            "ours": row.ours,
            "baseline": row.baseline,
            "target": target,
            "met": row.met(),
            "unit": row.unit,
            "target_kind": kind,
        })
    };
    rows.iter().map(object).collect()
}

fn rounded(value: f64) -> String {
    let whole = value.fract() == 0.0 || value.abs() >= 100.0;
    format!("{value:.*}", usize::from(!whole))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_target_is_met_at_its_edge_and_missed_past_it() {
        for (target, edge, past) in [
            (Target::MaxRatio(1.5), 15.0, 15.1),
            (Target::MinRatio(0.5), 5.0, 4.9),
            (Target::MaxExcess(0.0), 10.0, 11.0),
            (Target::Max(5.0), 5.0, 5.1),
        ] {
            let rows = [edge, past].map(|ours| Row::new(("row", ANY), "ms", [ours, 10.0], target));
            let json = json(&rows);
            assert_eq!([&json[0]["met"], &json[1]["met"]], [true, false]);
            assert_eq!(table(&rows).matches("**no**").count(), 1);
        }
    }
}
