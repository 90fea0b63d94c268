//! Finds how a workspace differs from a list of what went in.

use std::collections::BTreeMap;

use bulkhead_proto::gateway::v1::FileEntry;

use crate::ignores::Ignores;
use crate::stream::Tally;
use crate::walk::{Found, walk};
use crate::{Blob, Dir, Entry, MAX_CHANGED_FILE_BYTES, Node, Result, Sender, TreePath, git};

/// Sends each file and link that is new or changed, and each known path that is gone.
pub fn compare(
    root: &Dir,
    list: impl Iterator<Item = Result<FileEntry>>,
    out: &mut Sender,
) -> Result<()> {
    let (mut known, mut tally) = (BTreeMap::new(), Tally::default());
    for header in list {
        let (path, blob) = Blob::from_header(header?)?;
        tally.count(path.as_bytes().len())?;
        known.insert(path, blob);
    }
    // The walk is in the list's order, so whatever it passes by is gone.
    let mut known = known.into_iter().peekable();
    let mut ignores = Ignores::default();
    walk(root, b".", TreePath::ROOT, &mut |found| {
        let Entry { path, node } = &found.entry;
        out.flush_if_due()?;
        while let Some((gone, _)) = known.next_if(|(known, _)| known < path) {
            out.entry(&absent(gone))?;
        }
        let before = known.next_if(|(known, _)| known == path);
        let holds_known = known.peek().is_some_and(|(next, _)| next.is_within(path));
        let hidden = match git::is_inside_git(path) {
            true => !git::is_compared(path),
            false => ignores.ignores(found),
        };
        if hidden && before.is_none() && !holds_known {
            return Ok(false);
        }
        match (node, before) {
            (Node::Directory { .. }, Some((gone, _))) => out.entry(&absent(gone))?,
            (Node::Directory { .. }, None) => {}
            (_, Some((_, blob))) if blob.is_at(found.parent, path.name(), node) => {}
            _ => {
                // What cannot be seen is not thereby gone.
                if matches!(node, Node::Skipped(_)) {
                    while known.next_if(|(next, _)| next.is_within(path)).is_some() {}
                }
                send_changed(found, out)?;
            }
        }
        Ok(true)
    })?;
    known.try_for_each(|(gone, _)| out.entry(&absent(gone)))?;
    out.flush()
}

fn send_changed(found: &Found, out: &mut Sender) -> Result<()> {
    match found.entry.node {
        Node::File { size, .. } if size > MAX_CHANGED_FILE_BYTES => {
            let mib = MAX_CHANGED_FILE_BYTES >> 20;
            out.entry(&Entry {
                path: found.entry.path.clone(),
                node: Node::Skipped(format!("it is over {mib} MiB; fetch it with `bulkhead cp`")),
            })
        }
        _ => found.send(out).map(drop),
    }
}

fn absent(path: TreePath) -> Entry {
    let node = Node::Absent;
    Entry { path, node }
}
