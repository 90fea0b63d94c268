//! `bulkhead diff`

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::{Context, Result};
use bulkhead_tree::patch::{self, Patch, Stat};
use bulkhead_tree::{Change, hazards};
use serde_json::{Value, json};

use super::{Work, files};
use crate::commands::App;
use crate::lookup::Prefix;
use crate::output::{self, BOLD, ClosedPipe, DIM, GREEN, PLAIN, RED, Text, YELLOW};

/// Show what a session has changed in the folder that `run -C` copied in
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead diff
  bulkhead diff 3fa9 --stat
  bulkhead diff 3fa9 > fix.patch

Off a terminal it prints a patch that `git apply` takes. That has none of the checks of
`bulkhead apply`.")]
pub struct Diff {
    /// A session's id, or its start [default: the only one that came from this folder]
    id: Option<Prefix>,
    /// Only count each file's changed lines
    #[arg(long)]
    stat: bool,
}

impl Diff {
    pub async fn run(self, app: &App) -> Result<()> {
        let work = Work::fetch(app, self.id.as_ref()).await?;
        work.record.mark_reviewed(&work.changes)?;
        if app.json {
            return output::json(&describe(&work)?);
        }
        if work.changes.list.is_empty() {
            output::note(format!("Session {} has no changes.", work.id));
            return Ok(());
        }
        if self.stat {
            return summarize(&work)?.print();
        }
        if io::stdout().is_terminal() {
            show(&work, work.changes.list.iter(), Text::print)?;
            return Ok(work.record.mark_shown(&work.changes)?);
        }
        // Git refuses a whole patch for one path in `.git`, so those go to stderr.
        let changes = work.changes.list.iter();
        let (own, rest): (Vec<_>, Vec<_>) = changes.partition(|c| hazards::is_gits_own(&c.path));
        if !own.is_empty() {
            output::warning(
                "the session also changed git's own files, which the patch leaves out:",
            );
            show(&work, own.into_iter(), to_stderr)?;
        }
        match write_patch(&work, &rest) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
            written => written.context("cannot write the patch"),
        }
    }
}

fn write_patch(work: &Work, changes: &[&Change]) -> io::Result<()> {
    let patch = Patch::new(&work.record, &work.changes);
    let mut stdout = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    for change in changes {
        patch.write(change, &mut stdout)?;
    }
    stdout.flush()
}

/// The patch for a person: coloured, with hidden characters escaped and binary files only named.
pub(super) fn show<'a>(
    work: &Work,
    changes: impl Iterator<Item = &'a Change>,
    print: fn(&Text) -> Result<()>,
) -> Result<()> {
    let mut patch = Patch::new(&work.record, &work.changes);
    patch.binary = false;
    for change in changes {
        let (mut bytes, mut text) = (Vec::new(), Text::default());
        patch.write(change, &mut bytes)?;
        let mut in_hunks = false;
        for line in bytes
            .strip_suffix(b"\n")
            .unwrap_or_default()
            .split(|&byte| byte == b'\n')
        {
            in_hunks = line.starts_with(b"@@") || (in_hunks && !line.starts_with(b"diff"));
            let style = match line.first() {
                _ if !in_hunks => BOLD,
                Some(b'+') => GREEN,
                Some(b'-') => RED,
                Some(b'@') => DIM,
                _ => PLAIN,
            };
            for chunk in line.utf8_chunks() {
                let (valid, invalid) = (chunk.valid().replace('\t', "    "), chunk.invalid());
                text.span(style, format!("{valid}{}", invalid.escape_ascii()));
            }
            text.line(PLAIN, "");
        }
        print(&text)?;
    }
    Ok(())
}

pub(super) fn to_stderr(text: &Text) -> Result<()> {
    text.note();
    Ok(())
}

pub(super) fn summarize(work: &Work) -> Result<Text> {
    let (mut text, mut added, mut removed) = (Text::default(), 0, 0);
    for (change, stat) in stats(work)? {
        text.span(DIM, format!("{:<9}", status(change)));
        if stat.binary {
            text.span(PLAIN, format!("{:>13}", "binary"));
        } else {
            text.span(GREEN, format!("{:>6}", format!("+{}", stat.added)));
            text.span(RED, format!("{:>7}", format!("-{}", stat.removed)));
        }
        let hazard = hazards::runs_later(&change.path).map(|why| format!("  ({why})"));
        text.span(PLAIN, format!("  {}", change.path));
        text.line(YELLOW, hazard.unwrap_or_default());
        (added, removed) = (added + stat.added, removed + stat.removed);
    }
    let count = files(work.changes.list.len());
    text.line(BOLD, format!("{count} changed, +{added} -{removed}"));
    Ok(text)
}

fn describe(work: &Work) -> Result<Value> {
    let changes = stats(work)?.into_iter().map(|(change, stat)| {
        json!({
            "path": change.path.to_string(),
            "status": status(change),
            "old_mode": change.old.map(patch::mode),
            "new_mode": change.new.map(patch::mode),
            "added": stat.added,
            "removed": stat.removed,
            "binary": stat.binary,
            "runs_later": hazards::runs_later(&change.path),
        })
    });
    let skipped = work.changes.skipped().iter();
    let skipped = skipped.map(|(path, why)| json!({ "path": path.to_string(), "reason": why }));
    Ok(json!({
        "id": work.id,
        "folder": work.folder.to_string_lossy(),
        "files": changes.collect::<Value>(),
        "skipped": skipped.collect::<Value>(),
    }))
}

fn stats(work: &Work) -> io::Result<Vec<(&Change, Stat)>> {
    let mut patch = Patch::new(&work.record, &work.changes);
    patch.binary = false;
    let changes = work.changes.list.iter();
    changes
        .map(|change| Ok((change, patch.write(change, &mut io::sink())?)))
        .collect()
}

fn status(change: &Change) -> &'static str {
    match (change.old, change.new) {
        (None, _) => "added",
        (_, None) => "deleted",
        _ => "modified",
    }
}
