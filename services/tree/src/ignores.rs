//! The `.gitignore` rules in force at each step of a walk.

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::walk::Found;
use crate::{Dir, TreePath};

/// A larger file of rules is passed over.
const MAX_RULES_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub(crate) struct Ignores {
    /// From the root down. Later rules win.
    levels: Vec<(TreePath, Gitignore)>,
    /// The ignored folder that the walk is in. No rule can bring back what it holds.
    inside: Option<TreePath>,
}

impl Ignores {
    /// Starts from the user's own rules for every repository.
    pub(crate) fn of_user() -> Self {
        Self {
            levels: vec![(TreePath::ROOT, GitignoreBuilder::new(".").build_global().0)],
            inside: None,
        }
    }

    /// Whether git would ignore this. Every folder that the walk enters must be asked about.
    pub(crate) fn ignores(&mut self, found: &Found) -> bool {
        let path = &found.entry.path;
        if self.inside.as_ref().is_some_and(|dir| path.is_within(dir)) {
            return true;
        }
        self.levels.retain(|(dir, _)| path.is_within(dir));
        let mut verdicts = self.levels.iter().rev().map(|(dir, rules)| {
            let relative = path.as_path().strip_prefix(dir.as_path());
            rules.matched(relative.unwrap_or(path.as_path()), found.folder.is_some())
        });
        let verdict = verdicts.find(|verdict| !verdict.is_none());
        let ignored = !path.is_root() && verdict.is_some_and(|verdict| verdict.is_ignore());
        match found.folder {
            Some(_) if ignored => self.inside = Some(path.clone()),
            Some(folder) => self.enter(path, folder),
            None => {}
        }
        ignored
    }

    fn enter(&mut self, path: &TreePath, folder: &Dir) {
        let info = folder.child(b".git").and_then(|git| git.child(b"info"));
        let files = [
            (info.ok()).and_then(|info| info.read(b"exclude", MAX_RULES_BYTES)),
            folder.read(b".gitignore", MAX_RULES_BYTES),
        ];
        for text in files.iter().flatten() {
            let mut rules = GitignoreBuilder::new(".");
            let text = String::from_utf8_lossy(text);
            for line in text.trim_start_matches('\u{feff}').lines() {
                // As in git, a line that makes no sense matches nothing.
                let _ = rules.add_line(None, line);
            }
            let rules = rules.build().ok();
            self.levels.extend(rules.map(|rules| (path.clone(), rules)));
        }
    }
}
