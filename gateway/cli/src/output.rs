//! Everything that the command line prints. Each function here escapes what it is given, so no
//! caller can forget to. Results go to stdout; notes, prompts and progress go to stderr.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::pin::pin;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use bulkhead_grants::text::{escape, escape_prose, is_hidden};
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const RED: Style = AnsiColor::Red.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();

/// Work that takes longer than this gets a spinner.
const PATIENCE: Duration = Duration::from_millis(300);

/// Whoever was reading stdout has gone, as `head` does. It is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub struct ClosedPipe;

/// Lines of escaped text. Their styles are dropped under `NO_COLOR`, and off a terminal.
#[derive(Default)]
#[must_use]
pub struct Text(String);

impl Text {
    pub fn span(&mut self, style: Style, text: impl Display) -> &mut Self {
        let _ = write!(self.0, "{style}{}{style:#}", escape(&text.to_string()));
        self
    }

    pub fn line(&mut self, style: Style, text: impl Display) -> &mut Self {
        self.span(style, text).0.push('\n');
        self
    }

    /// A label and its value, unless the value is empty.
    pub fn field(&mut self, label: &str, value: impl Display) -> &mut Self {
        match value.to_string() {
            value if value.is_empty() => self,
            value => self.span(DIM, format!("{label:<12}")).line(PLAIN, value),
        }
    }

    /// Breaks long text ourselves, behind a margin for the first line and one for the rest. Left
    /// to the terminal, padding could put any words at the start of a line.
    pub fn wrapped(&mut self, style: Style, [first, rest]: [&str; 2], text: &str) -> &mut Self {
        let columns =
            crate::terminal::size_if_any().map_or(usize::MAX, |size| size.columns as usize);
        let (mut line, mut used) = (first.to_owned(), first.width());
        for word in escape(text).split_inclusive(' ') {
            let mut word_start = Some(cells(word));
            for c in word.chars() {
                let width = cells(c.encode_utf8(&mut [0; 4]));
                let whole = word_start
                    .take()
                    .filter(|whole| rest.width() + whole < columns);
                if used + whole.unwrap_or(width) >= columns {
                    self.line(style, std::mem::replace(&mut line, rest.to_owned()));
                    used = rest.width();
                }
                line.push(c);
                used += width;
            }
        }
        self.line(style, line)
    }

    pub fn print(&self) -> Result<()> {
        let mut stdout = anstream::stdout().lock();
        match stdout
            .write_all(self.0.as_bytes())
            .and_then(|()| stdout.flush())
        {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
            written => written.context("cannot write to stdout"),
        }
    }

    /// Prints to stderr, where a failure has nowhere to be reported.
    pub fn note(&self) {
        let _ = anstream::stderr().lock().write_all(self.0.as_bytes());
    }
}

/// The most room that any terminal might give this text.
fn cells(text: &str) -> usize {
    text.chars().map(|c| if c.is_ascii() { 1 } else { 2 }).sum()
}

pub fn line(text: impl Display) -> Result<()> {
    Text::default().line(PLAIN, text).print()
}

/// Text that keeps its line feeds and tabs.
pub fn prose(text: &str) -> Result<()> {
    Text(format!("{}\n", escape_prose(text))).print()
}

pub fn note(text: impl Display) {
    Text::default().line(PLAIN, text).note();
}

pub fn warning(text: impl Display) {
    let mut line = Text::default();
    line.span(YELLOW, "warning: ").line(PLAIN, text).note();
}

pub fn error(text: impl Display) {
    let mut line = Text::default();
    line.span(RED.bold(), "error: ").line(PLAIN, text).note();
}

pub fn json(value: &Value) -> Result<()> {
    json_text(&format!("{value:#}\n"))
}

/// Prints JSON with its hidden characters as `\u` escapes, which leaves its meaning as it was.
pub fn json_text(json: &str) -> Result<()> {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        if c == '\n' || !is_hidden(c) {
            text.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            let _ = write!(text, "\\u{unit:04x}");
        }
    }
    Text(text).print()
}

/// Aligned columns under a header, or the note `if_empty` when there are no rows.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    if_empty: &str,
) -> Result<()> {
    let shown = |cell: String| match escape(&cell) {
        cell if cell.is_empty() => "-".to_owned(),
        cell => cell.into_owned(),
    };
    let mut lines = vec![header.map(str::to_owned)];
    lines.extend(rows.into_iter().map(|row| row.map(shown)));
    if lines.len() == 1 {
        note(if_empty);
        return Ok(());
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = lines.iter().map(|cells| cells[column].width());
        widths.max().unwrap_or_default()
    });
    let mut text = Text::default();
    for (index, cells) in lines.iter().enumerate() {
        let mut line = String::new();
        for (cell, width) in cells.iter().zip(widths) {
            line.extend([cell.as_str(), &" ".repeat(width + 2 - cell.width())]);
        }
        text.line(if index == 0 { BOLD } else { PLAIN }, line.trim_end());
    }
    text.print()
}

/// Shows a spinner on a terminal, if the work turns out to be slow.
pub async fn with_progress<T>(doing: &'static str, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    if let Ok(outcome) = tokio::time::timeout(PATIENCE, &mut work).await {
        return outcome;
    }
    let _busy = spinner(doing);
    work.await
}

/// Shows a spinner on a terminal, until it is dropped.
#[must_use]
pub fn spinner(doing: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner()
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}
