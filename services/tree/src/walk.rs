//! Visits a tree in the order of its paths.

use std::fs::File;
use std::io;

use crate::error::At;
use crate::stream::Tally;
use crate::{Dir, Entry, Node, Result, Sender, TreePath};

/// An entry, and the way to its content.
pub(crate) struct Found<'a> {
    pub(crate) entry: Entry,
    /// The entry itself, if it is a folder.
    pub(crate) folder: Option<&'a Dir>,
    pub(crate) parent: &'a Dir,
    name: &'a [u8],
}

/// Says whether to go into the entry, if it is a folder.
pub(crate) type Visit<'a> = dyn FnMut(&Found) -> Result<bool> + 'a;

/// Sends what is at `path` below `root`, whole. Returns what it had to skip, and why.
pub fn send_tree(root: &Dir, path: &TreePath, out: &mut Sender) -> Result<Vec<(TreePath, String)>> {
    let parent = root.descend(&path.parent())?;
    let name = if path.is_root() { b"." } else { path.name() };
    if parent.look(name).at(path)? == Node::Absent {
        return Err(rustix::io::Errno::NOENT).at(path);
    }
    let mut skipped = Vec::new();
    walk(&parent, name, TreePath::ROOT, &mut |found| {
        skipped.extend(found.send(out)?.map(|why| (found.entry.path.clone(), why)));
        Ok(true)
    })?;
    out.flush().map(|()| skipped)
}

/// Visits `name` in `parent`, under the name `path`, and then what it holds.
pub(crate) fn walk(parent: &Dir, name: &[u8], path: TreePath, visit: &mut Visit) -> Result<()> {
    step(parent, name, path, visit, &mut Tally::default())
}

fn step(
    parent: &Dir,
    name: &[u8],
    path: TreePath,
    visit: &mut Visit,
    tally: &mut Tally,
) -> Result<()> {
    tally.count(path.as_bytes().len())?;
    let (node, folder) = match parent.look(name) {
        Ok(Node::Absent) => return Ok(()),
        Ok(node @ Node::Directory { .. }) => match parent.child(name) {
            // With room for the longest name, nothing in a folder can be past the limits.
            Ok(_) if path.join(&[b'x'; 255]).is_err() => {
                (Node::Skipped("it is too deep".into()), None)
            }
            Ok(folder) => (node, Some(folder)),
            Err(error) => (unreadable(&error.into()), None),
        },
        Ok(node) => (node, None),
        Err(error) => (unreadable(&error), None),
    };
    let found = Found {
        entry: Entry { path, node },
        folder: folder.as_ref(),
        parent,
        name,
    };
    let (true, Some(folder)) = (visit(&found)?, &folder) else {
        return Ok(());
    };
    let path = found.entry.path;
    for name in folder.list().at(&path)? {
        step(folder, &name, path.join(&name)?, visit, tally)?;
    }
    Ok(())
}

impl Found<'_> {
    pub(crate) fn open(&self) -> io::Result<File> {
        self.parent.file(self.name)
    }

    /// Returns why, if it was sent as skipped.
    pub(crate) fn send(&self, out: &mut Sender) -> Result<Option<String>> {
        let mut entry = self.entry.clone();
        if let Node::File { .. } = entry.node {
            match self.open() {
                Ok(file) => return out.file(&entry, file, |_| Ok(())).map(|()| None),
                Err(error) => entry.node = unreadable(&error),
            }
        }
        out.entry(&entry)?;
        Ok(match entry.node {
            Node::Skipped(why) => Some(why),
            _ => None,
        })
    }
}

fn unreadable(error: &io::Error) -> Node {
    Node::Skipped(format!("it cannot be read ({})", error.kind()))
}
