//! The `-C` of `bulkhead run`: what happens before the command, and after it.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bulkhead_grants::SessionId;
use bulkhead_policy::units::format_size;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_tree::{Entry, Import, Node, Omission, TreePath};

use super::{MARKER, Work, files, forget, list, open_record, sweep, transfer};
use crate::client::Client;
use crate::commands::session;
use crate::home::Home;
use crate::output;

#[derive(clap::Args)]
pub struct CopyIn {
    /// Copy this folder into the workspace. `bulkhead diff` and `apply` bring the changes back
    #[arg(long = "copy", short = 'C', value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Copy this path in DIR too, though it is ignored or looks like a secret
    #[arg(long, value_name = "PATH", requires = "dir")]
    include: Vec<PathBuf>,
}

/// A folder that exists.
pub struct Source {
    import: Import,
    home: Home,
}

impl CopyIn {
    /// Checks the flags, before there is a session to tidy away.
    pub fn source(&self, home: &Home) -> Result<Option<Source>> {
        let Some(dir) = &self.dir else {
            return Ok(None);
        };
        let folder =
            (dir.canonicalize()).with_context(|| format!("cannot copy {}", dir.display()))?;
        ensure!(
            folder.is_dir(),
            "{} is not a folder; -C takes one",
            dir.display()
        );
        let never = home.root().canonicalize()?;
        ensure!(
            !folder.starts_with(&never),
            "{} is in this deployment's home, which no sandbox may see",
            dir.display()
        );
        let mut include = Vec::new();
        for path in &self.include {
            let inner = TreePath::tidy(path.as_os_str().as_bytes())?;
            ensure!(
                folder.join(inner.as_path()).symlink_metadata().is_ok(),
                "{} has no {inner}; --include takes a path inside it",
                dir.display()
            );
            include.push(inner);
        }
        let (import, home) = (
            Import {
                folder,
                include,
                never,
            },
            home.clone(),
        );
        Ok(Some(Source { import, home }))
    }
}

impl Source {
    pub async fn copy(&self, client: &Client, session: &pb::Session, detached: bool) -> Result<()> {
        let id: SessionId = session.id.parse()?;
        let is_scratch = session.workspace() != pb::Workspace::Disk;
        if is_scratch {
            warn_of_scratch(session, detached);
        }
        sweep(&self.home, client).await;
        let import = self.import.clone();
        let bytes = tokio::task::spawn_blocking(move || import.measure()).await??;
        let room = session.limits.unwrap_or_default().disk_bytes;
        ensure!(
            bytes <= room,
            "the folder has {} MiB to copy, and the session's disk is {}; raise `disk` with \
             `bulkhead change submit --kind limits --group {}`",
            bytes.div_ceil(1 << 20),
            format_size(room),
            session.group
        );

        let to = |path: &str| pb::WriteFilesRequest {
            session_id: id.to_string(),
            path: path.into(),
            ..Default::default()
        };
        let (import, mut record) = (self.import.clone(), open_record(&self.home, &id)?);
        let (record, omissions) = transfer::write(client, to(""), Some(bytes), move |out| {
            import
                .send(out, &mut record)
                .map(|omissions| (record, omissions))
        })
        .await
        .with_context(|| format!("cannot copy {}", self.import.folder.display()))?;
        if is_scratch {
            let node = Node::File {
                mode: 0o444,
                size: 0,
                modified: 0,
            };
            let marker = Entry {
                path: TreePath::ROOT,
                node,
            };
            transfer::write(client, to(MARKER), None, move |out| {
                out.entry(&marker).and_then(|()| out.flush())
            })
            .await?;
        }
        record.complete(&self.import.folder)?;
        report(&omissions);
        Ok(())
    }

    /// Once the command has ended. The session is deleted only if asked, and only if it is known
    /// to be unchanged.
    pub async fn finish(&self, client: &Client, session: &pb::Session, remove: bool) -> Result<()> {
        let id: SessionId = session.id.parse()?;
        let is_scratch = session.workspace() != pb::Workspace::Disk;
        if is_scratch || remove {
            let Work {
                changes, record, ..
            } = Work::of(&self.home, client, id.clone()).await?;
            let has_history = record.has_history();
            // Its lock would keep it from being erased.
            drop(record);
            let is_whole = changes.skipped().is_empty();
            if changes.list.is_empty() && is_whole && !has_history && remove {
                return self.discard(client, &id).await;
            }
            if is_whole || !is_scratch {
                session::stop(client, &id).await?;
            } else {
                output::note(format!("Session {id} is left running, for `bulkhead cp`."));
            }
            if remove {
                let why = match changes.list.len() {
                    0 if has_history => {
                        "it may have commits or stashes, which no diff shows".into()
                    }
                    0 => "some of it could not be compared".into(),
                    count => format!("it changed {}", files(count)),
                };
                output::note(format!("Session {id} is kept despite --rm: {why}."));
            }
        }
        Self::say_what_next(&id);
        Ok(())
    }

    pub fn say_what_next(id: &SessionId) {
        output::note(format!(
            "See the changes with `bulkhead diff {id}`, and take them with `bulkhead apply {id}`."
        ));
    }

    pub async fn discard(&self, client: &Client, id: &SessionId) -> Result<()> {
        session::delete(client, id).await?;
        forget(&self.home, id);
        Ok(())
    }
}

fn warn_of_scratch(session: &pb::Session, detached: bool) {
    let fate = match detached {
        true => "lost when the command ends, unless `bulkhead diff` has seen them",
        false => "saved when the command ends, but lost if the session stops first",
    };
    output::warning(format!(
        "this group's workspace is scratch memory: its changes are {fate}. For a durable one, \
         approve `bulkhead change submit --kind workspace --group {} --value disk`",
        session.group
    ));
}

fn report(omissions: &[(TreePath, Omission)]) {
    let lines = |wanted: fn(&TreePath, &Omission) -> Option<String>| {
        omissions
            .iter()
            .filter_map(move |(path, why)| wanted(path, why))
    };
    list(
        "Left out as likely secrets; `--include PATH` copies one anyway:",
        lines(|path, why| match why {
            Omission::Secret => Some(path.to_string()),
            Omission::TrackedSecret => Some(format!(
                "{path} (git tracks it, so the copied history still has it)"
            )),
            _ => None,
        }),
    );
    list(
        "Copied without the credentials in them:",
        lines(|path, why| (*why == Omission::Scrubbed).then(|| path.to_string())),
    );
    list(
        "Not copied:",
        lines(|path, why| match why {
            Omission::Skipped(why) => Some(format!("{path}: {why}")),
            _ => None,
        }),
    );
}
