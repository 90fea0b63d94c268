//! The host's lists of who may call and who may approve, edited under a lock.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::{Approvers, Deployment, OperatorName, Trust};
use bulkhead_mesh::layout::write_atomically;
use ssh_key::PublicKey;

use crate::home::Home;

/// Every service reads these, each under its own uid.
const SHARED: u32 = 0o644;

/// Edits stay in memory until they are saved.
pub struct Roster {
    pub deployment: Deployment,
    pub operators: Operators,
    /// The file's own text, so that comments and options written by hand survive.
    approvers: String,
    dir: PathBuf,
    _lock: File,
}

impl Roster {
    pub fn lock(home: &Home) -> Result<Self> {
        let dir = home.trust_dir();
        let lock = File::open(&dir).and_then(|dir| dir.lock().map(|()| dir));
        let lock = lock.with_context(|| {
            format!(
                "cannot lock {}; run this on the host, after `bulkhead up`",
                dir.display()
            )
        })?;
        Ok(Self {
            deployment: Trust::load(&dir)?.deployment,
            operators: Operators::load(&dir)?,
            approvers: fs::read_to_string(dir.join(Trust::APPROVERS_FILE))?,
            dir,
            _lock: lock,
        })
    }

    pub fn role(&self, name: &OperatorName) -> Option<Role> {
        let mut operators = self.operators.iter();
        operators.find_map(|(known, role)| (known == name).then_some(role))
    }

    /// Every name whose signature counts, the demo posture's gateway included.
    pub fn approvers(&self) -> Result<BTreeSet<OperatorName>> {
        Ok(self.approvers.parse::<Approvers>()?.names())
    }

    /// How many people can approve: each needs a token as well as a key.
    pub fn people_who_approve(&self) -> Result<usize> {
        let approvers = self.approvers()?.into_iter();
        Ok(approvers
            .filter(|name| self.role(name) == Some(Role::Operator))
            .count())
    }

    pub fn keys(&self) -> impl Iterator<Item = (OperatorName, PublicKey)> {
        self.approvers.lines().filter_map(entry)
    }

    pub fn add_key(&mut self, name: &OperatorName, key: &PublicKey) -> Result<()> {
        let bare = PublicKey::from(key.key_data().clone()).to_openssh()?;
        let lines = self.approvers.lines().map(|line| format!("{line}\n"));
        self.approvers = lines.chain([format!("{name} {bare}\n")]).collect();
        Ok(())
    }

    /// Whether there were any.
    pub fn remove_keys(&mut self, name: &OperatorName) -> bool {
        let is_theirs = |line: &&str| first_word(line) == name.as_str();
        let (theirs, kept): (Vec<_>, Vec<_>) = self.approvers.lines().partition(is_theirs);
        let any = !theirs.is_empty();
        self.approvers = kept.into_iter().map(|line| format!("{line}\n")).collect();
        any
    }

    pub fn save_approvers(&self) -> Result<()> {
        write(
            &self.dir.join(Trust::APPROVERS_FILE),
            &self.approvers,
            SHARED,
        )
    }

    pub fn save_operators(&self) -> Result<()> {
        write(
            &self.dir.join(Operators::FILE),
            &self.operators.to_toml(),
            SHARED,
        )
    }

    pub fn save_deployment(&self) -> Result<()> {
        write(
            &self.dir.join(Trust::DEPLOYMENT_FILE),
            &self.deployment.to_toml(),
            SHARED,
        )
    }
}

pub fn write(file: &Path, text: &str, mode: u32) -> Result<()> {
    write_atomically(file, text.as_bytes(), mode, None)
        .with_context(|| format!("cannot write {}", file.display()))
}

fn first_word(line: &str) -> &str {
    let mut words = line.trim_start_matches('\u{feff}').split_whitespace();
    words.next().unwrap_or_default()
}

fn entry(line: &str) -> Option<(OperatorName, PublicKey)> {
    let name = first_word(line).parse().ok()?;
    let words: Vec<_> = line.split_whitespace().collect();
    let mut pairs = words.windows(2);
    let key = pairs.find_map(|pair| PublicKey::from_openssh(&pair.join(" ")).ok())?;
    Some((name, key))
}
