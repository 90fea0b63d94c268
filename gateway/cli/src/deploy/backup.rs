//! `bulkhead backup` and `restore`. The init job packs and unpacks; this side does the encryption,
//! so no container ever holds the backup's passphrase.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use bulkhead_grants::{Deployment, Trust};
use serde_json::json;

use super::stack::Stack;
use super::{Done, docker, down, passphrase, reinstate, up};
use crate::home::Home;
use crate::output;

const MAX_DEPLOYMENT_BYTES: u64 = 4096;

#[derive(clap::Args)]
pub struct Backup {
    /// The file to write; it must not exist
    file: PathBuf,
    /// Encrypt to this age recipient, in place of a passphrase
    #[arg(long)]
    recipient: Option<String>,
}

impl Backup {
    pub(super) async fn run(self, home: &Home) -> Result<Done> {
        let file = self.file.display();
        ensure!(!self.file.exists(), "{file} exists; choose another name");
        let stack = Stack::existing(home)?;
        let encryptor = self.encryptor()?;
        let folder = std::path::absolute(&self.file)?.with_file_name("");
        let staged = tempfile::NamedTempFile::new_in(folder)
            .with_context(|| format!("cannot write {file}"))?;

        let busy = output::spinner("Saving");
        // With every service stopped, the four databases agree. Sandboxes run on, and reconnect.
        let was_up = !down::stop_services(&stack.project)?.is_empty();
        let saved = save(&stack, encryptor, staged.as_file())
            .and_then(|()| Ok(staged.persist_noclobber(&self.file)?));
        drop(busy);
        let restarted = if was_up {
            up::start(&stack).await.map(drop)
        } else {
            down::stop(home, &stack.project)
        };
        saved.and(restarted)?;
        let text = format!("Saved to {file}. Disk workspaces are not in it.");
        Ok(Done {
            text,
            json: json!({ "file": self.file }),
        })
    }

    #[allow(deprecated, reason = "most people's age keys are X25519")]
    fn encryptor(&self) -> Result<age::Encryptor> {
        let Some(recipient) = &self.recipient else {
            return Ok(age::Encryptor::with_user_passphrase(passphrase::ask_new()?));
        };
        let post_quantum = recipient
            .parse::<age::pq::Recipient>()
            .map(|parsed| Box::new(parsed) as Box<dyn age::Recipient>);
        let recipient = post_quantum
            .or_else(|_| {
                recipient
                    .parse::<age::x25519::Recipient>()
                    .map(|parsed| Box::new(parsed) as _)
            })
            .map_err(|_| anyhow!("that is not an age recipient; `age-keygen` makes one"))?;
        Ok(age::Encryptor::with_recipients(std::iter::once(
            &*recipient,
        ))?)
    }
}

fn save(stack: &Stack, encryptor: age::Encryptor, file: &File) -> Result<()> {
    let mut job = stack.one_off("init", "backup")?;
    let mut job = job
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut output = encryptor.wrap_output(file)?;
    let copied = io::copy(
        &mut job.stdout.take().context("stdout was piped")?,
        &mut output,
    );
    let ended = docker::finish(job.wait_with_output()?);
    copied.context("cannot write the backup; check the free disk space")?;
    ended?;
    Ok(output.finish()?.sync_all()?)
}

#[derive(clap::Args)]
pub struct Restore {
    /// A file that `bulkhead backup` wrote
    file: PathBuf,
    /// The age identity file that opens it, in place of a passphrase
    #[arg(long)]
    identity: Option<PathBuf>,
    /// Replace this home's state, and forget all that has happened since the backup
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    listen: up::Listen,
}

impl Restore {
    pub(super) async fn run(self, home: &Home) -> Result<Done> {
        let current = Deployment::load(&home.trust_dir()).ok();
        ensure!(
            current.is_none() || self.force,
            "{} holds a deployment; add --force to replace its state, or set BULKHEAD_HOME to a new folder",
            home.root().display()
        );
        let identities = self.identities()?;
        let busy = output::spinner("Restoring");
        let saved = self
            .open(&identities)
            .and_then(read_whole)
            .with_context(|| {
                format!(
                    "cannot use {}; check the file, and its passphrase or --identity",
                    self.file.display()
                )
            })?;
        ensure!(
            current.is_none_or(|current| current.id == saved.id),
            "this backup is of another deployment; set BULKHEAD_HOME to a new folder"
        );

        let (project, listen) = up::check(home, saved.posture, &self.listen)?;
        self.listen.engine.remember(home)?;
        let stack = Stack::prepare(home, project, saved.posture, listen)?;
        down::stop(home, &stack.project)?;
        let mut job = stack.one_off("init", "restore")?;
        let mut job = job
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let copied = io::copy(
            &mut self.open(&identities)?,
            &mut job.stdin.take().context("stdin was piped")?,
        );
        docker::finish(job.wait_with_output()?)?;
        copied?;
        drop(busy);

        up::start(&stack).await?;
        let changes = reinstate::propose(home).await?;
        let approvers = Trust::load(&home.trust_dir())?.approvers.names();
        let names: Vec<_> = approvers.iter().map(|name| name.as_str()).collect();
        let secrets = reinstate::secret_names(home).await.ok();
        let text = format!(
            "Restored. No grant counts until it is approved afresh: see `bulkhead change pending`.\n\
             Check that these may all still approve: {}.{}",
            names.join(", "),
            secrets_warning(secrets.as_deref())
        );
        Ok(Done {
            text,
            json: json!({ "id": saved.id, "changes": changes, "approvers": names, "secrets": secrets }),
        })
    }

    fn identities(&self) -> Result<Vec<Box<dyn age::Identity + Send + Sync>>> {
        let Some(path) = &self.identity else {
            return Ok(vec![Box::new(age::scrypt::Identity::new(
                passphrase::ask()?
            ))]);
        };
        let read = || {
            anyhow::Ok(
                age::IdentityFile::from_buffer(BufReader::new(File::open(path)?))?
                    .into_identities()?,
            )
        };
        read().with_context(|| format!("cannot use {} as an age identity file", path.display()))
    }

    fn open(
        &self,
        identities: &[Box<dyn age::Identity + Send + Sync>],
    ) -> Result<impl Read + use<>> {
        let decryptor = age::Decryptor::new_buffered(BufReader::new(File::open(&self.file)?))?;
        Ok(decryptor.decrypt(identities.iter().map(|identity| &**identity as _))?)
    }
}

/// `None` stands for secrets that could not be listed.
fn secrets_warning(names: Option<&[String]>) -> String {
    let which = match names {
        Some([]) => return String::new(),
        Some(names) => names.join(", "),
        None => "see `bulkhead secret list`".to_owned(),
    };
    format!(
        "\nSecrets are back as they were at the backup: {which}. Remove any that were deleted \
         since, and set again any that were rotated."
    )
}

/// Reads to the end, so that a damaged file is found before anything is touched.
fn read_whole(backup: impl Read) -> Result<Deployment> {
    let mut archive = tar::Archive::new(backup);
    let first = archive.entries()?.next().context("it is empty")??;
    ensure!(
        first.path()? == Path::new("home/trust").join(Trust::DEPLOYMENT_FILE),
        "it is not a backup"
    );
    let deployment = Deployment::parse(&io::read_to_string(first.take(MAX_DEPLOYMENT_BYTES))?)?;
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(deployment)
}
