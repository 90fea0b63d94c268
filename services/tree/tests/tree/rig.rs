//! A user's folder, a workspace and the record between them, joined by streams in memory.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use bulkhead_tree::apply::{Choices, Plan};
use bulkhead_tree::patch::Patch;
use bulkhead_tree::*;

/// Below the top. A script can move the home by making `../home` a link.
pub const RECORD: &str = "home/workspaces/id";

pub struct Rig {
    pub top: tempfile::TempDir,
    pub folder: PathBuf,
    pub workspace: PathBuf,
    pub record: Record,
    pub omissions: Vec<(TreePath, Omission)>,
}

impl Rig {
    /// Runs a script in a new folder, and copies that in. `../canary` is beside both.
    pub fn new(script: &str) -> Self {
        Self::including(script, &[])
    }

    pub fn including(script: &str, include: &[&str]) -> Self {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().canonicalize().unwrap();
        sh(
            &root,
            "mkdir folder workspace canary; echo untouched > canary/file",
        );
        let (folder, workspace) = (root.join("folder"), root.join("workspace"));
        sh(&folder, script);
        let mut record = Record::open(&root.join(RECORD)).unwrap();
        let import = Import {
            folder: folder.clone(),
            include: paths(include),
            never: folder.join("deployment"),
        };
        let (omissions, batches) = gather(|out| import.send(out, &mut record).unwrap());
        let target = Target {
            root: &Dir::open(&workspace).unwrap(),
            path: TreePath::ROOT,
            on_host: false,
        };
        let mut batches = batches.into_iter();
        write_tree(&target, &mut Receiver::in_any_order(|| Ok(batches.next()))).unwrap();
        record.complete(&folder).unwrap();
        Self {
            top,
            folder,
            workspace,
            record,
            omissions,
        }
    }

    /// Runs a script as the agent, and compares.
    pub fn work(&self, script: &str) -> Changes {
        sh(&self.workspace, script);
        let root = Dir::open(&self.workspace).unwrap();
        let ((), batches) = gather(|out| compare(&root, self.record.known().map(Ok), out).unwrap());
        self.record.receive(&mut receiver(batches)).unwrap()
    }

    pub fn plan<'a>(&self, changes: &'a Changes) -> Plan<'a> {
        Plan::new(&self.record, changes, &Choices::default()).unwrap()
    }

    pub fn patch(&self, changes: &Changes) -> Vec<u8> {
        let (patch, mut text) = (Patch::new(&self.record, changes), Vec::new());
        for change in &changes.list {
            patch.write(change, &mut text).unwrap();
        }
        text
    }

    pub fn assert_canary_lives(&self) {
        let canary = self.top.path().join("canary");
        assert_eq!(sh(&canary, "ls -A; cat file"), "file\nuntouched");
    }
}

pub fn gather<T>(send: impl FnOnce(&mut Sender) -> T) -> (T, Vec<Parts>) {
    let mut batches = Vec::new();
    let value = send(&mut Sender::new(|parts| {
        assert!(batches.len() < 100, "far more was sent than any test has");
        batches.push(parts);
        Ok(())
    }));
    (value, batches)
}

pub fn receiver(batches: Vec<Parts>) -> Receiver<'static> {
    let mut batches = VecDeque::from(batches);
    Receiver::new(MAX_CHANGED_BYTES, move || Ok(batches.pop_front()))
}

pub fn paths(names: &[&str]) -> Vec<TreePath> {
    names
        .iter()
        .map(|name| TreePath::parse(*name).unwrap())
        .collect()
}

pub fn names<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Vec<String> {
    changes
        .into_iter()
        .map(|change| change.path.to_string())
        .collect()
}

#[track_caller]
pub fn sh(dir: &Path, script: &str) -> String {
    let output = Command::new("bash")
        .args(["-ec", &format!("umask 022; {script}")])
        .current_dir(dir)
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .envs(["AUTHOR", "COMMITTER"].map(|who| (format!("GIT_{who}_NAME"), "t")))
        .envs(["AUTHOR", "COMMITTER"].map(|who| (format!("GIT_{who}_EMAIL"), "t@t.test")))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script}\n{}",
        output.stderr.escape_ascii()
    );
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Every entry outside `.git`, with its mode and its content or target.
pub fn listing(dir: &Path) -> Vec<String> {
    use std::os::unix::fs::MetadataExt;
    let mut lines = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let (name, about) = (entry.file_name(), entry.metadata().unwrap());
        let what = match () {
            () if name == ".git" => continue,
            () if about.is_symlink() => format!("{:?}", fs::read_link(entry.path())),
            () if about.is_dir() => format!("{:?}", listing(&entry.path())),
            () => fs::read(entry.path()).unwrap().escape_ascii().to_string(),
        };
        lines.push(format!("{name:?} {:o} {what}", about.mode()));
    }
    lines.sort();
    lines
}
