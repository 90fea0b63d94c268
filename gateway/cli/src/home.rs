//! `BULKHEAD_HOME`: the folder on the host that stands for one deployment.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use bulkhead_grants::OperatorName;
use bulkhead_mesh::Service;

#[derive(Clone, Debug)]
pub struct Home {
    root: PathBuf,
}

impl Home {
    /// `BULKHEAD_HOME`, or `~/.bulkhead`.
    pub fn from_env() -> Result<Self> {
        let chosen = env::var_os("BULKHEAD_HOME").filter(|path| !path.is_empty());
        let root = chosen.map(PathBuf::from).or_else(default_root);
        Self::at(root.context("there is no home directory; set BULKHEAD_HOME to a folder")?)
    }

    pub fn at(root: impl AsRef<Path>) -> Result<Self> {
        let root = std::path::absolute(root)?.components().collect();
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn is_default(&self) -> bool {
        default_root().is_some_and(|default| default == self.root)
    }

    /// Mounted read-only in every service.
    pub fn trust_dir(&self) -> PathBuf {
        self.root.join("trust")
    }

    /// Tokens and signing keys. No service can see it.
    pub fn operators_dir(&self) -> PathBuf {
        self.root.join("operators")
    }

    pub fn operator_dir(&self, name: &OperatorName) -> PathBuf {
        self.operators_dir().join(name.as_str())
    }

    /// Mounted read-only in that service alone.
    pub fn config_dir(&self, service: Service) -> PathBuf {
        self.root.join("config").join(service.name())
    }

    /// What was copied into each session, to compare it with. No service can see it.
    pub fn workspaces_dir(&self) -> PathBuf {
        self.root.join("workspaces")
    }

    /// The gateway's URL.
    pub fn address(&self) -> Result<String> {
        self.read("address").with_context(|| {
            let root = self.root.display();
            format!("there is no deployment in {root}; start one with `bulkhead up` or `bulkhead up --demo`")
        })
    }

    /// The read-only dashboard's login link.
    pub fn dashboard_link(&self) -> Option<String> {
        self.read("dashboard")
    }

    /// The compose project that holds this deployment's volumes, once it has started.
    pub fn project(&self) -> Option<String> {
        self.read("project")
    }

    fn read(&self, file: &str) -> Option<String> {
        let text = fs::read_to_string(self.root.join(file)).ok()?;
        Some(text.trim().to_owned()).filter(|line| !line.is_empty())
    }
}

fn default_root() -> Option<PathBuf> {
    env::home_dir().map(|home| home.join(".bulkhead"))
}
