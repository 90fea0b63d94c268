//! `bulkhead run -C`, `diff`, `apply` and `cp`, and the records of copied folders that they share.

mod apply;
mod copy_in;
mod cp;
mod diff;
mod transfer;

use std::fmt::Display;
use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use bulkhead_grants::SessionId;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_tree::{Changes, Record};
use tonic::{Code, Status};

pub use self::apply::Apply;
pub use self::copy_in::{CopyIn, Source};
pub use self::cp::Cp;
pub use self::diff::Diff;
use super::{App, session};
use crate::client::Client;
use crate::home::Home;
use crate::lookup::Prefix;
use crate::output;

/// Written after a folder has gone into a scratch workspace, and lost with it. Without this, a
/// resumed session's empty workspace would read as the deletion of every file.
const MARKER: &str = "/.bulkhead/run/copied-in";
/// How many names a note lists before it counts the rest.
const MAX_LISTED: usize = 50;

/// A session's changes, and the folder that they are for.
struct Work {
    id: SessionId,
    folder: PathBuf,
    record: Record,
    changes: Changes,
}

impl Work {
    /// Compares the workspace of a session, or of the only one that came from the current folder.
    async fn fetch(app: &App, id: Option<&Prefix>) -> Result<Self> {
        let client = app.connect().await?;
        let copied = sweep(&app.home, &client).await;
        let id = match id {
            Some(id) => id.session(&client).await?,
            None => only_from_here(&copied)?,
        };
        Self::of(&app.home, &client, id).await
    }

    async fn of(home: &Home, client: &Client, id: SessionId) -> Result<Self> {
        let session = session::get(client, &id).await?;
        let path = record_path(home, &id);
        let folder = Record::folder_of(&path).with_context(|| {
            format!(
                "no folder was copied into session {id} from here, so there is nothing to compare \
                 with; start with `bulkhead run -C DIR`, or fetch files with `bulkhead cp {id}:PATH DIR`"
            )
        })?;
        let record = open_record(home, &id)?;
        if bulkhead_tree::apply::recover(&record)? {
            output::warning(format!(
                "undid an apply to {} that was cut short",
                folder.display()
            ));
        }
        let (record, changes) = if still_has_copy(client, &id, &session).await? {
            output::with_progress("Comparing", transfer::compare(client, &id, record)).await?
        } else {
            let changes = record.latest()?.with_context(|| {
                format!("session {id} had a scratch workspace, which was lost when it stopped")
            })?;
            output::note(
                "The scratch workspace is gone. These are the changes last saved from it.",
            );
            (record, changes)
        };
        let skipped = changes.skipped().iter();
        list(
            "Not compared:",
            skipped.map(|(path, why)| format!("{path}: {why}")),
        );
        Ok(Self {
            id,
            folder,
            record,
            changes,
        })
    }
}

/// Erases what the host keeps of a session that has been deleted.
pub fn forget(home: &Home, id: &SessionId) {
    if !record_path(home, id).exists() {
        return;
    }
    if let Err(error) = open_record(home, id).and_then(|record| Ok(record.erase()?)) {
        output::warning(format!(
            "the copy of session {id}'s folder is not yet erased: {error}"
        ));
    }
}

/// Forgets sessions that were deleted some other way, and returns the rest with their folders.
async fn sweep(home: &Home, client: &Client) -> Vec<(SessionId, PathBuf)> {
    let entries = fs::read_dir(home.workspaces_dir())
        .into_iter()
        .flatten()
        .flatten();
    let mut kept = Vec::new();
    for id in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        match session::get(client, &id).await {
            Err(error) if is_not_found(&error) => forget(home, &id),
            _ => kept.extend(Record::folder_of(&record_path(home, &id)).map(|folder| (id, folder))),
        }
    }
    kept
}

fn only_from_here(copied: &[(SessionId, PathBuf)]) -> Result<SessionId> {
    let here = env::current_dir()?.canonicalize()?;
    let around = copied.iter().filter(|(_, folder)| here.starts_with(folder));
    let nearest = around.map(|(_, folder)| folder).max();
    let ids = copied.iter().filter(|(_, folder)| Some(folder) == nearest);
    match &ids.map(|(id, _)| id.as_str()).collect::<Vec<_>>()[..] {
        [id] => Ok(id.parse()?),
        [] => bail!("no session came from this folder; give an id from `bulkhead session list`"),
        ids => bail!(
            "several sessions came from this folder; name one: {}",
            ids.join(", ")
        ),
    }
}

async fn still_has_copy(client: &Client, id: &SessionId, session: &pb::Session) -> Result<bool> {
    if session.workspace() == pb::Workspace::Disk {
        return Ok(true);
    }
    if session.state() != pb::SessionState::Running {
        return Ok(false);
    }
    let read = transfer::read(client, id, MARKER.into(), 0, |from| from.entry().map(drop));
    match read.await {
        Err(error) if is_not_found(&error) => Ok(false),
        read => read.map(|()| true),
    }
}

fn record_path(home: &Home, id: &SessionId) -> PathBuf {
    home.workspaces_dir().join(id.as_str())
}

fn open_record(home: &Home, id: &SessionId) -> Result<Record> {
    match Record::open(&record_path(home, id)) {
        Err(bulkhead_tree::Error::Record(error)) if error.kind() == io::ErrorKind::WouldBlock => {
            bail!("another `bulkhead diff` or `apply` of session {id} is running; let it end")
        }
        opened => Ok(opened?),
    }
}

fn is_not_found(error: &anyhow::Error) -> bool {
    (error.downcast_ref::<Status>()).is_some_and(|status| status.code() == Code::NotFound)
}

/// A heading and its items on stderr, if there are any.
fn list(heading: impl Display, items: impl Iterator<Item = impl Display>) {
    let items: Vec<_> = items.collect();
    if items.is_empty() {
        return;
    }
    let mut text = output::Text::default();
    text.line(output::YELLOW, heading);
    for item in items.iter().take(MAX_LISTED) {
        text.line(output::PLAIN, format!("  {item}"));
    }
    if items.len() > MAX_LISTED {
        text.line(
            output::DIM,
            format!("  and {} more", items.len() - MAX_LISTED),
        );
    }
    text.note();
}

fn files(count: usize) -> String {
    format!("{count} file{}", if count == 1 { "" } else { "s" })
}
