//! The operators whose credentials are in this home, and signing as one of them.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bulkhead_grants::{Namespace, OperatorName, Signers, SigningKey, Trust};
use secrecy::SecretString;
use zeroize::Zeroizing;

use crate::home::Home;

pub const TOKEN_FILE: &str = "token";
pub const KEY_FILE: &str = "key";
pub const PUBLIC_KEY_FILE: &str = "key.pub";
/// Beside the operators' folders. It holds the name of the one to use when none is asked for.
pub const DEFAULT_FILE: &str = "default";

/// One folder of `operators/`.
#[derive(Clone, Debug)]
pub struct Identity {
    name: OperatorName,
    dir: PathBuf,
}

impl Identity {
    /// The operator `by`; without one, the only operator here, or else the default.
    pub fn find(home: &Home, by: Option<&OperatorName>) -> Result<Self> {
        let names = Self::local_names(home)?;
        let listed = || {
            let names: Vec<_> = names.iter().map(OperatorName::as_str).collect();
            names.join(", ")
        };
        let name = match (by, names.as_slice()) {
            (_, []) => bail!(
                "{} holds no operator; run `bulkhead up`, or `bulkhead operator add NAME` on the host",
                home.operators_dir().display()
            ),
            (Some(by), _) if names.contains(by) => by.clone(),
            (Some(by), _) => bail!("there is no operator {by} here; use one of: {}", listed()),
            (None, [only]) => only.clone(),
            (None, _) => Self::default_name(home)
                .filter(|name| names.contains(name))
                .with_context(|| format!("say who you are with --by; one of: {}", listed()))?,
        };
        let dir = home.operator_dir(&name);
        Ok(Self { name, dir })
    }

    /// Every operator who has a folder here, by name.
    pub fn local_names(home: &Home) -> Result<Vec<OperatorName>> {
        let dir = home.operators_dir();
        let entries = match fs::read_dir(&dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot read {}", dir.display()))?,
        };
        let folders = entries.flatten().filter(|entry| entry.path().is_dir());
        let mut names: Vec<_> = folders
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        names.sort();
        Ok(names)
    }

    pub fn default_name(home: &Home) -> Option<OperatorName> {
        let text = fs::read_to_string(home.operators_dir().join(DEFAULT_FILE)).ok()?;
        text.trim().parse().ok()
    }

    pub fn name(&self) -> &OperatorName {
        &self.name
    }

    pub fn token(&self) -> Result<SecretString> {
        let (file, name) = (self.dir.join(TOKEN_FILE), &self.name);
        let text = fs::read_to_string(&file).map(Zeroizing::new);
        let text = text.map_err(|error| {
            anyhow!(
                "cannot read {}: {error}; make a token with `bulkhead operator token {name} --rotate`",
                file.display()
            )
        })?;
        Ok(text.trim_start_matches('\u{feff}').trim().into())
    }

    /// Signs with `key`, or with this operator's own key file. The signature is returned only if
    /// the approvers file counts it as this operator's.
    pub fn sign(
        &self,
        trust: &Trust,
        key: Option<&Path>,
        namespace: Namespace,
        document: &[u8],
    ) -> Result<String> {
        let name = &self.name;
        let own = [KEY_FILE, PUBLIC_KEY_FILE].map(|file| self.dir.join(file));
        let own = own.iter().find(|file| file.exists()).map(PathBuf::as_path);
        let key = key
            .or(own)
            .with_context(|| format!("{name} has no signing key here; name one with --key FILE"))?;
        let signature = sign_with(key, namespace, document)?;
        let signers = Signers::of(namespace, document, &[&signature]);
        ensure!(
            trust.approvers.people(&signers).contains(name),
            "the approvers file does not list {} as a key of {name}; see `bulkhead operator list`",
            key.display()
        );
        Ok(signature)
    }
}

/// A key with a passphrase, in hardware or in ssh-agent is left to ssh-keygen.
fn sign_with(key: &Path, namespace: Namespace, document: &[u8]) -> Result<String> {
    let text = fs::read_to_string(key).map(Zeroizing::new);
    let text = text.with_context(|| format!("cannot read the key {}", key.display()))?;
    SigningKey::from_openssh(&text)
        .and_then(|key| key.sign(namespace, document))
        .or_else(|_| sign_with_ssh_keygen(key, namespace, document))
}

fn sign_with_ssh_keygen(key: &Path, namespace: Namespace, document: &[u8]) -> Result<String> {
    // The document is a file, not a pipe, so that ssh-keygen can ask for a passphrase on the
    // terminal. It shares our stderr, where it says when a key is waiting for a touch.
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("document");
    fs::File::create_new(&file)?.write_all(document)?;
    let status = Command::new("ssh-keygen")
        .args(["-q", "-Y", "sign", "-n", namespace.as_str(), "-f"])
        .args([key, &file])
        .stdout(Stdio::null())
        .status()
        .map_err(|error| anyhow!("this key needs ssh-keygen: {error}; install OpenSSH's client"))?;
    ensure!(
        status.success(),
        "ssh-keygen could not sign with {}; if its private half is in ssh-agent, check `ssh-add -l`",
        key.display()
    );
    Ok(fs::read_to_string(file.with_extension("sig"))?)
}
