//! Writes changes to the user's folder: first a plan, which touches nothing, then one transaction.

mod transaction;

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::error::At;
use crate::walk::walk;
use crate::wiring::{IN_HOME, Wiring};
use crate::{
    Blob, Change, Changes, Dir, Error, Kind, Node, Record, Result, Target, TreePath, hazards,
};
pub use transaction::recover;

const CASE_TWIN: &str = "its name differs from another only by case";

/// The paths that the user has named.
#[derive(Default)]
pub struct Choices {
    /// To write, though they would be held back.
    pub allow: Vec<TreePath>,
    /// To write, though the user has changed them too.
    pub overwrite: Vec<TreePath>,
    /// To leave for now. A folder covers all it holds.
    pub skip: Vec<TreePath>,
}

pub struct Plan<'a> {
    changes: &'a Changes,
    folder: Dir,
    steps: Vec<Step<'a>>,
    /// The changes that the folder will have, whether they need writing or not.
    pub chosen: Vec<&'a Change>,
    pub held: Vec<(&'a Change, &'static str)>,
    /// While there are any, the plan cannot be carried out.
    pub conflicts: Vec<(&'a Change, &'static str)>,
}

struct Step<'a> {
    change: &'a Change,
    /// What the plan found at the path.
    found: Node,
    /// The version that it must still be when it is replaced.
    expected: Option<Blob>,
}

impl<'a> Plan<'a> {
    /// Call [`recover`] first.
    pub fn new(record: &Record, changes: &'a Changes, choices: &Choices) -> Result<Self> {
        let mut plan = Self {
            changes,
            folder: open_folder(record)?,
            steps: Vec::new(),
            chosen: Vec::new(),
            held: Vec::new(),
            conflicts: Vec::new(),
        };
        let twins = case_twins(record, changes);
        let folder = Record::folder_of(&record.path).unwrap_or_default();
        let versions = Some((&record.baseline, &changes.store));
        let mut wiring = Wiring::read(&folder, &record.home(), versions)?;
        let links = changes
            .list
            .iter()
            .filter(|change| new_link(change).is_some());
        let links = links.map(|change| change.path.folded()).collect();
        for change in &changes.list {
            if choices.skip.iter().any(|skip| change.path.is_within(skip)) {
                continue;
            }
            if wiring.is_in_home(&change.path) {
                plan.held.push((change, IN_HOME));
                continue;
            }
            let twin = twins.contains(&change.path).then_some(CASE_TWIN);
            let runs_later = wiring.runs_later(&plan.folder, &change.path);
            match plan.leaves(change, &links)?.or(runs_later).or(twin) {
                Some(why) if !choices.allow.contains(&change.path) => plan.held.push((change, why)),
                _ => plan.chosen.push(change),
            }
        }
        let deletions = plan.chosen.iter().filter(|change| change.new.is_none());
        let deleted = deletions.map(|change| &change.path).collect();
        for change in plan.chosen.clone() {
            plan.add_step(change, &deleted, choices.overwrite.contains(&change.path))?;
        }
        // Deletions go first, as they may clear the way.
        plan.steps.sort_by_key(|step| step.change.new.is_some());
        Ok(plan)
    }

    /// Writes every chosen change or none, and moves the baseline on.
    pub fn carry_out(&self, record: &mut Record) -> Result<()> {
        if let Some((change, _)) = self.conflicts.first() {
            return Err(Error::Unsteady(change.path.clone()));
        }
        if !self.steps.is_empty() {
            transaction::run(record, self)?;
        }
        record.advance(self.changes, &self.chosen)
    }

    fn leaves(&self, change: &Change, new_links: &HashSet<String>) -> Result<Option<&'static str>> {
        let Some(link) = new_link(change) else {
            return Ok(None);
        };
        let target = Target {
            root: &self.folder,
            path: TreePath::ROOT,
            on_host: true,
        };
        let to = self.changes.store.read(&link)?;
        Ok(hazards::leaves(&target, &change.path, &to, new_links))
    }

    fn add_step(
        &mut self,
        change: &'a Change,
        deleted: &BTreeSet<&TreePath>,
        overwrite: bool,
    ) -> Result<()> {
        let Change { path, old, new } = change;
        let parent = match self.folder.descend(&path.parent()) {
            Ok(parent) => Some(parent),
            Err(error) if error.is_not_found() => None,
            Err(Error::NotAFolder(above)) if deleted.contains(&above) => None,
            Err(Error::NotAFolder(_)) => {
                self.conflicts
                    .push((change, "a link or a file stands where its folder should be"));
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let found = parent.as_ref().map(|dir| dir.look(path.name()));
        let found = found.transpose().at(path)?.unwrap_or(Node::Absent);
        let is = |version: &Option<Blob>| match (version, &parent) {
            (Some(blob), Some(dir)) => blob.is_at(dir, path.name(), &found),
            (Some(_), None) => false,
            (None, _) => found == Node::Absent,
        };
        let conflict = match (&found, &parent) {
            _ if is(new) => return Ok(()),
            (Node::Directory { .. }, _) if new.is_none() => return Ok(()),
            (Node::Directory { .. }, Some(dir)) => holds_others(dir, path, deleted)?
                .then_some("a folder with other files stands in its place"),
            _ if overwrite || is(old) => None,
            (Node::Absent, _) => Some("you deleted it meanwhile"),
            _ if old.is_none() => Some("you have a file of that name"),
            _ => Some("you changed it meanwhile"),
        };
        match conflict {
            Some(why) => self.conflicts.push((change, why)),
            None => {
                let is_folder = matches!(found, Node::Directory { .. });
                let expected = old.filter(|_| !overwrite && !is_folder);
                self.steps.push(Step {
                    change,
                    found,
                    expected,
                });
            }
        }
        Ok(())
    }
}

fn new_link(change: &Change) -> Option<Blob> {
    change.new.filter(|blob| blob.kind == Kind::Link)
}

fn open_folder(record: &Record) -> Result<Dir> {
    let folder = Record::folder_of(&record.path).unwrap_or_default();
    Dir::open(&folder).map_err(|cause| {
        let message = format!("{}: {cause}", folder.display());
        Error::Record(std::io::Error::new(cause.kind(), message))
    })
}

/// Whether a folder holds anything but folders and files that are to be deleted.
fn holds_others(parent: &Dir, path: &TreePath, deleted: &BTreeSet<&TreePath>) -> Result<bool> {
    let mut holds = false;
    walk(parent, path.name(), path.clone(), &mut |found| {
        holds |= found.folder.is_none() && !deleted.contains(&found.entry.path);
        Ok(!holds)
    })?;
    Ok(holds)
}

/// The new paths that a disk which ignores case would take for another file.
fn case_twins(record: &Record, changes: &Changes) -> BTreeSet<TreePath> {
    let added = changes.list.iter().filter(|change| change.old.is_none());
    let added: Vec<_> = added.map(|change| &change.path).collect();
    let mut spellings: HashMap<_, _> = added.iter().map(|path| (path.folded(), 0)).collect();
    if !added.is_empty() {
        let is_kept = |path: &&TreePath| changes.store.index.files.get(path) != Some(&None);
        let kept = record.baseline.index.files.keys().filter(is_kept);
        for path in kept.chain(added.iter().copied()) {
            spellings
                .entry(path.folded())
                .and_modify(|count| *count += 1);
        }
    }
    let twins = added
        .into_iter()
        .filter(|path| spellings[&path.folded()] > 1);
    twins.cloned().collect()
}
