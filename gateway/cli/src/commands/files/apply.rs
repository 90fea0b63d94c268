//! `bulkhead apply`

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bulkhead_tree::apply::{Choices, Plan};
use bulkhead_tree::{Change, TreePath};
use serde_json::{Value, json};

use super::diff::{show, summarize, to_stderr};
use super::{Work, files, list};
use crate::commands::App;
use crate::lookup::Prefix;
use crate::{output, terminal};

/// Write a session's changes to the folder that they came from
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead apply
  bulkhead apply 3fa9 --allow .github/workflows/ci.yml
  bulkhead apply 3fa9 --skip docs --overwrite src/main.rs

It writes all of the changes or none. Paths are relative to the folder. With no terminal, or
with --yes, it does not ask.")]
pub struct Apply {
    /// A session's id, or its start [default: the only one that came from this folder]
    id: Option<Prefix>,
    /// Write this file, which would be held back
    #[arg(long, value_name = "PATH")]
    allow: Vec<PathBuf>,
    /// Write this file, though you have changed it too
    #[arg(long, value_name = "PATH")]
    overwrite: Vec<PathBuf>,
    /// Leave this file or folder for now
    #[arg(long, value_name = "PATH")]
    skip: Vec<PathBuf>,
    /// Apply without asking
    #[arg(long, short)]
    yes: bool,
}

impl Apply {
    pub async fn run(self, app: &App) -> Result<()> {
        let mut work = Work::fetch(app, self.id.as_ref()).await?;
        let (id, folder) = (&work.id, work.folder.display());
        let choices = Choices {
            allow: named(&work, &self.allow, TreePath::eq)?,
            overwrite: named(&work, &self.overwrite, TreePath::eq)?,
            skip: named(&work, &self.skip, TreePath::is_within)?,
        };
        let plan = Plan::new(&work.record, &work.changes, &choices)?;
        let unreviewed = work.record.unreviewed(&work.changes)?;
        let asks = !self.yes && terminal::can_prompt() && !plan.chosen.is_empty();

        list(
            "Changed in the session since the last `bulkhead diff`:",
            unreviewed.iter(),
        );
        ensure!(
            unreviewed.is_empty() || asks,
            "nothing was written, as the workspace has changed; review it with `bulkhead diff {id}`"
        );
        list("In conflict with your folder:", reasons(&plan.conflicts));
        ensure!(
            plan.conflicts.is_empty(),
            "nothing was written; for each conflict keep yours with `--skip PATH`, or take the \
             session's with `--overwrite PATH`"
        );
        if asks {
            if !work.record.is_shown(&work.changes)? {
                show(&work, work.changes.list.iter(), to_stderr)?;
                work.record.mark_shown(&work.changes)?;
            }
            work.record.mark_reviewed(&work.changes)?;
            summarize(&work)?.note();
        }
        list(
            "Held back until named with `--allow PATH`:",
            reasons(&plan.held),
        );
        let count = files(plan.chosen.len());
        if asks {
            let question = format!("Change {count} in {folder}?");
            ensure!(terminal::confirm(&question).await?, "nothing was written");
        }

        // No `await` from here on, so a signal that is caught waits for the end.
        (plan.carry_out(&mut work.record)).with_context(|| format!("cannot apply to {folder}"))?;
        let sentence = match plan.chosen.len() {
            0 => "There is nothing to apply.".to_owned(),
            _ => format!("Changed {count} in {folder}."),
        };
        let held = plan.held.iter();
        let held =
            held.map(|(change, why)| json!({ "path": change.path.to_string(), "reason": why }));
        let json = json!({
            "id": id,
            "folder": folder.to_string(),
            "applied": plan.chosen.iter().map(|change| change.path.to_string()).collect::<Value>(),
            "held": held.collect::<Value>(),
        });
        app.report(sentence, json)?;
        if asks && plan.chosen.len() == work.changes.list.len() {
            output::note(format!(
                "Session {id} is kept until `bulkhead session rm {id}`."
            ));
        }
        Ok(())
    }
}

/// A mistyped path must not pass for a decision.
fn named(
    work: &Work,
    paths: &[PathBuf],
    matches: fn(&TreePath, &TreePath) -> bool,
) -> Result<Vec<TreePath>> {
    let find = |path: &PathBuf| {
        let path = path.strip_prefix(&work.folder).unwrap_or(path);
        let path = TreePath::tidy(path.as_os_str().as_bytes())?;
        ensure!(
            work.changes
                .list
                .iter()
                .any(|change| matches(&change.path, &path)),
            "{path} is not a changed file; `bulkhead diff {} --stat` lists them",
            work.id
        );
        Ok(path)
    };
    paths.iter().map(find).collect()
}

fn reasons(changes: &[(&Change, &str)]) -> impl Iterator<Item = String> {
    changes
        .iter()
        .map(|(change, why)| format!("{}: {why}", change.path))
}
