//! `bulkhead cp`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_tree::{Dir, TreePath, send_tree, write_to_host};
use serde_json::json;

use super::{list, transfer};
use crate::client::Client;
use crate::commands::{App, session};
use crate::exit::BadUsage;
use crate::lookup::Prefix;
use crate::output;

/// Copy a file or a folder into or out of a session
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  bulkhead cp notes.md 3fa9:
  bulkhead cp 3fa9:dist/report.pdf .
  bulkhead cp 3fa9:build/. out

A session's PATH is relative to its workspace, or absolute. If DST is a folder the copy goes inside
it. A SRC that ends in /. stands for what that folder holds. Links are copied, never followed.
Files that tools here would run, such as git's hooks, come out only when SRC names them.")]
pub struct Cp {
    /// A path here, or ID:PATH
    src: OsString,
    /// A path here, or ID:PATH
    dst: OsString,
}

impl Cp {
    pub async fn run(self, app: &App) -> Result<()> {
        let (id, path, inward) = match (in_session(&self.src), in_session(&self.dst)) {
            (None, Some((id, path))) => (id, path, true),
            (Some((id, path)), None) => (id, path, false),
            _ => bail!(BadUsage(
                "exactly one of SRC and DST must be ID:PATH; begin a path here with ./ if it has a colon"
            )),
        };
        let client = app.connect().await?;
        let session = session::get(&client, &id.session(&client).await?).await?;
        match inward {
            true => copy_in(&client, &session, &self.src, path).await?,
            false => copy_out(app, &client, &session, path, &self.dst).await?,
        }
        if app.json {
            let (src, dst) = (self.src.to_string_lossy(), self.dst.to_string_lossy());
            output::json(&json!({ "id": session.id, "src": src, "dst": dst }))?;
        }
        Ok(())
    }
}

async fn copy_in(client: &Client, session: &pb::Session, src: &OsStr, dst: &[u8]) -> Result<()> {
    let cannot = || format!("cannot copy {}", src.display());
    let kind = Path::new(src)
        .symlink_metadata()
        .with_context(cannot)?
        .file_type();
    ensure!(
        kind.is_dir() || kind.is_file() || kind.is_symlink(),
        "{}: it is a pipe, a socket or a device",
        cannot()
    );
    let (root, path) = match kind.is_dir() {
        true => (
            Dir::open(src.as_ref()).with_context(cannot)?,
            TreePath::ROOT,
        ),
        false => {
            let (parent, name) = beside(src.as_ref())?;
            (Dir::open(&parent).with_context(cannot)?, name)
        }
    };
    let name = name_of(src.as_bytes()).to_vec();
    let (path_there, name) = match dst.ends_with(b"/") {
        true => ([dst, &name].concat(), Vec::new()),
        false => (dst.to_vec(), name),
    };
    let request = pb::WriteFilesRequest {
        session_id: session.id.clone(),
        path: path_there,
        name,
        parts: Vec::new(),
    };
    let skipped = transfer::write(client, request, None, move |out| {
        send_tree(&root, &path, out)
    });
    report_skipped(&skipped.await?)
}

async fn copy_out(
    app: &App,
    client: &Client,
    session: &pb::Session,
    src: &[u8],
    dst: &OsStr,
) -> Result<()> {
    // The name is the one that the user typed. The sandbox has no say in it.
    let (root, path) = if dst.as_bytes().ends_with(b"/") || Path::new(dst).is_dir() {
        Dir::open(dst.as_ref()).with_context(|| format!("cannot copy into {}", dst.display()))?;
        (PathBuf::from(dst), TreePath::parse(name_of(src))?)
    } else {
        beside(dst.as_ref())?
    };
    // Holes in a file take no room in the sandbox, but would here.
    let max_bytes = session
        .limits
        .unwrap_or_default()
        .disk_bytes
        .saturating_mul(4);
    let id = session.id.parse()?;
    let home = app.home.root().to_path_buf();
    let copying = transfer::read(client, &id, src.to_vec(), max_bytes, move |from| {
        write_to_host(&root, path, &home, from)
    });
    let written = output::with_progress("Copying", copying).await?;
    list(
        "Tools on this machine act on these files, so read them before you open the folder:",
        written.hazardous.iter(),
    );
    report_skipped(&written.skipped)
}

/// Skipping part of a folder is worth a note. Skipping all that was asked for is a failure.
fn report_skipped(skipped: &[(TreePath, String)]) -> Result<()> {
    if let Some((_, why)) = skipped.iter().find(|(path, _)| path.is_root()) {
        bail!("nothing was copied, as {why}");
    }
    list(
        "Not copied:",
        skipped.iter().map(|(path, why)| format!("{path}: {why}")),
    );
    Ok(())
}

fn in_session(argument: &OsStr) -> Option<(Prefix, &[u8])> {
    let bytes = argument.as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    let id = str::from_utf8(&bytes[..colon]).ok()?.parse().ok()?;
    Some((id, &bytes[colon + 1..]))
}

/// What a source is called inside a folder. Empty for `DIR/.`, which adds no level.
fn name_of(source: &[u8]) -> &[u8] {
    let last = source
        .rsplit(|&byte| byte == b'/')
        .find(|name| !name.is_empty());
    last.filter(|name| !matches!(*name, b"." | b".."))
        .unwrap_or_default()
}

/// The folder that holds a path, and its name in there.
fn beside(path: &Path) -> Result<(PathBuf, TreePath)> {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    let parent = parent.map_or_else(|| PathBuf::from("."), PathBuf::from);
    Dir::open(&parent).with_context(|| format!("cannot use {}", parent.display()))?;
    let name = path
        .file_name()
        .with_context(|| format!("there is no {}", path.display()))?;
    Ok((parent, TreePath::parse(name.as_bytes())?))
}
