//! All or nothing.
//!
//! New files are first written to a stage inside the folder, so a full disk stops the work before
//! anything has changed. Then each old file is renamed into the stage, and its successor out of it.
//! A journal lasts as long as the stage. While it says that renames are under way, [`recover`]
//! undoes them, whether in this process or the next.

use std::collections::BTreeSet;
use std::fs;
use std::io;

use bulkhead_proto::gateway::v1::FileEntry;
use prost::Message;
use rustix::fs::{fchmod, fsync, mkdirat, symlinkat};

use super::{Plan, Step, holds_others, open_folder};
use crate::dir::mode;
use crate::error::At;
use crate::record::unless_absent;
use crate::write::spare_name;
use crate::{Blob, Dir, Error, Kind, Node, Record, Result, TreePath, store};

/// It is kept in the record, where nothing that an agent writes can forge it.
#[derive(Message)]
struct Journal {
    #[prost(string, tag = "1")]
    stage: String,
    /// Each step's path and, unless it deletes, the version that it writes.
    #[prost(message, repeated, tag = "2")]
    steps: Vec<FileEntry>,
    /// The folders that the steps make, parents first.
    #[prost(bytes = "vec", repeated, tag = "3")]
    folders: Vec<Vec<u8>>,
    /// Set before the first rename. Clearing it after the last one commits.
    #[prost(bool, tag = "4")]
    renaming: bool,
}

pub(super) fn run(record: &Record, plan: &Plan) -> Result<()> {
    let mut journal = Journal::of(plan);
    let file = record.path.join("journal");
    let mut attempt = || {
        store::replace(&file, &journal.encode_to_vec())?;
        let stage = fill_stage(plan, &journal.stage)?;
        journal.renaming = true;
        store::replace(&file, &journal.encode_to_vec())?;
        for (number, step) in plan.steps.iter().enumerate() {
            swap(&plan.folder, &stage, number, step)?;
        }
        let parents: BTreeSet<_> = plan.steps.iter().map(|s| s.change.path.parent()).collect();
        for dir in parents.iter().flat_map(|path| plan.folder.descend(path)) {
            fsync(&dir).at(&TreePath::ROOT)?;
        }
        journal.renaming = false;
        store::replace(&file, &journal.encode_to_vec())
    };
    if let Err(error) = attempt() {
        return recover(record).and(Err(error));
    }
    // As git does, leave no folder that a deletion has emptied.
    for step in plan.steps.iter().filter(|step| step.change.new.is_none()) {
        let _ = (step.change.path.ancestors()).all(|dir| plan.folder.remove_if_empty(&dir));
    }
    recover(record).map(drop)
}

/// Clears away the last apply, and undoes it if it did not finish. Says whether it had to.
pub fn recover(record: &Record) -> Result<bool> {
    let file = record.path.join("journal");
    let journal = match fs::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        bytes => bytes.and_then(|bytes| Ok(Journal::decode(&bytes[..])?)),
    };
    let mut journal = journal.map_err(Error::Record)?;
    let suffix = journal.stage.strip_prefix(".bulkhead-apply-");
    if !suffix.is_some_and(|suffix| suffix.bytes().all(|byte| byte.is_ascii_hexdigit())) {
        let message = format!("no apply wrote {}; delete it and try again", file.display());
        return Err(Error::Record(io::Error::other(message)));
    }
    let unfinished = journal.renaming;
    let folder = Record::folder_of(&record.path).unwrap_or_default();
    let stage = folder.join(&journal.stage);
    if unfinished && stage.exists() {
        let folder = open_folder(record)?;
        journal.undo(
            &folder,
            &folder.descend(&TreePath::parse(&*journal.stage)?)?,
        )?;
        journal.renaming = false;
        // On a full disk this fails, and the next recovery finds nothing left to undo.
        let _ = store::replace(&file, &journal.encode_to_vec());
    }
    unless_absent(fs::remove_dir_all(stage))?;
    fs::remove_file(file).map_err(Error::Record)?;
    Ok(unfinished)
}

fn fill_stage(plan: &Plan, name: &str) -> Result<Dir> {
    let stage_path = TreePath::parse(name)?;
    mkdirat(&plan.folder, name, mode(0o700)).at(&stage_path)?;
    let stage = plan.folder.descend(&stage_path)?;
    for (number, Step { change, found, .. }) in plan.steps.iter().enumerate() {
        let (Some(blob), name) = (change.new, slot("new", number)) else {
            continue;
        };
        if blob.kind == Kind::Link {
            symlinkat(plan.changes.store.read(&blob)?, &stage, &name).at(&change.path)?;
            continue;
        }
        let runs = blob.kind == Kind::Executable;
        let write = || {
            let mut file = stage.create(&name, if runs { 0o777 } else { 0o666 })?;
            io::copy(&mut plan.changes.store.content(&blob), &mut file)?;
            // A file keeps the permissions that the user gave it.
            match *found {
                Node::File { mode: kept, .. } if runs == (kept & 0o100 != 0) => {
                    fchmod(&file, mode(kept))?;
                }
                Node::File { mode: kept, .. } if runs => {
                    fchmod(&file, mode(kept | 0o100 | (kept & 0o044) >> 2))?;
                }
                Node::File { mode: kept, .. } => fchmod(&file, mode(kept & 0o666))?,
                _ => {}
            }
            file.sync_all()
        };
        write().at(&change.path)?;
    }
    fsync(&stage).at(&stage_path)?;
    Ok(stage)
}

fn swap(folder: &Dir, stage: &Dir, number: usize, step: &Step) -> Result<()> {
    let path = &step.change.path;
    let parent = folder.make_all(&path.parent())?;
    if step.found != Node::Absent {
        let old = slot("old", number);
        parent.move_to(path.name(), stage, &old).at(path)?;
        // Checked again now that it is out of an editor's reach, as a prompt may have taken long.
        let moved = stage.look(&old).at(path)?;
        let is_as_planned = match (&step.found, step.expected) {
            (_, Some(blob)) => blob.is_at(stage, &old, &moved),
            (Node::Directory { .. }, None) => {
                !holds_others(stage, &TreePath::parse(old)?, &BTreeSet::new())?
            }
            (found, None) => *found == moved,
        };
        if !is_as_planned {
            return Err(Error::Unsteady(path.clone()));
        }
    }
    if step.change.new.is_some() {
        (stage.move_to(&slot("new", number), &parent, path.name())).at(path)?;
    }
    Ok(())
}

impl Journal {
    fn of(plan: &Plan) -> Self {
        let steps = plan
            .steps
            .iter()
            .map(|Step { change, .. }| match change.new {
                Some(blob) => blob.header(&change.path),
                None => FileEntry {
                    path: change.path.as_bytes().to_vec(),
                    ..Default::default()
                },
            });
        let above = plan
            .steps
            .iter()
            .flat_map(|step| step.change.path.ancestors());
        let above: BTreeSet<_> = above.collect();
        let missing = above.iter().filter(|dir| plan.folder.descend(dir).is_err());
        Self {
            stage: spare_name("apply"),
            steps: steps.collect(),
            folders: missing.map(|dir| dir.as_bytes().to_vec()).collect(),
            renaming: false,
        }
    }

    /// Every move is the reverse of one in [`swap`], so this can itself be cut short and run again.
    fn undo(&self, folder: &Dir, stage: &Dir) -> Result<()> {
        let has = |name: &[u8]| stage.look(name).is_ok_and(|node| node != Node::Absent);
        for (number, step) in self.steps.iter().enumerate() {
            let new = slot("new", number);
            if let Ok((path, blob)) = Blob::from_header(step.clone())
                && !has(&new)
                && let Ok(parent) = folder.descend(&path.parent())
                && blob.is_at(&parent, path.name(), &parent.look(path.name()).at(&path)?)
            {
                parent.move_to(path.name(), stage, &new).at(&path)?;
            }
        }
        for made in self.folders.iter().rev() {
            folder.remove_if_empty(&TreePath::parse(made.clone())?);
        }
        let mut stranded = None;
        for (number, step) in self.steps.iter().enumerate().rev() {
            let (old, path) = (slot("old", number), TreePath::parse(step.path.clone())?);
            let put_back = |parent: Dir| stage.move_to(&old, &parent, path.name()).at(&path);
            if has(&old) && folder.make_all(&path.parent()).and_then(put_back).is_err() {
                stranded = Some((path, number));
            }
        }
        stranded.map_or(Ok(()), |(path, number)| {
            let stage = format!("{}, where it is old-{number}", self.stage);
            Err(Error::Stranded { path, stage })
        })
    }
}

fn slot(side: &str, number: usize) -> Vec<u8> {
    format!("{side}-{number}").into_bytes()
}
