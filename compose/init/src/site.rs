//! The two halves of a deployment, its folder on the host and its volumes, and who owns each part.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bulkhead_grants::{Deployment, Posture, Trust};
use bulkhead_mesh::layout::write_atomically;
use bulkhead_mesh::{Layout, Service, database};

/// In the host's folder: the compose project whose volumes belong to it.
const PROJECT_FILE: &str = "project";
/// Beside the master key: the id of the deployment that the volumes belong to. Written last.
const CLAIM_FILE: &str = "deployment";

#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const DEMO_MODEL: Self = Self {
        uid: 10005,
        gid: 10005,
    };

    pub const DASHBOARD: Self = Self {
        uid: 10007,
        gid: 10007,
    };

    pub fn of(service: Service) -> Self {
        Self {
            uid: service.uid(),
            gid: service.uid(),
        }
    }

    fn of_file(path: &Path) -> Result<Self> {
        let file =
            fs::metadata(path).with_context(|| format!("{} is not mounted", path.display()))?;
        Ok(Self {
            uid: file.uid(),
            gid: file.gid(),
        })
    }
}

pub struct Site {
    pub layout: Layout,
    /// `BULKHEAD_HOME`.
    pub home: PathBuf,
    /// The person whose folder that is.
    pub owner: Owner,
    pub project: String,
}

impl Site {
    pub fn open(layout: Layout) -> Result<Self> {
        let home = layout.trust().with_file_name("home");
        let owner = match Owner::of_file(&home)? {
            Owner { uid: 0, .. } => Owner::of_file(&home.with_file_name("owner"))?,
            owner => owner,
        };
        let mounts = fs::read_to_string("/proc/self/mountinfo")?;
        let project = project_in(&mounts)
            .context("the master-key volume is not mounted")?
            .to_owned();
        let site = Self {
            layout,
            home,
            owner,
            project,
        };

        if let Some(other) =
            read_line(&site.home.join(PROJECT_FILE)).filter(|name| *name != site.project)
        {
            bail!(
                "this BULKHEAD_HOME belongs to the compose project {other:?}; use `bulkhead up`, \
                 or set COMPOSE_PROJECT_NAME to that"
            );
        }
        Ok(site)
    }

    pub fn trust(&self) -> PathBuf {
        self.home.join("trust")
    }

    pub fn operators(&self) -> PathBuf {
        self.home.join("operators")
    }

    pub fn config(&self, service: Service) -> PathBuf {
        self.home.join("config").join(service.name())
    }

    /// The file that holds the demo model's key.
    pub fn demo_model_key(&self) -> PathBuf {
        self.layout
            .identity(Service::Gateway)
            .with_file_name("demo-model")
            .join("key")
    }

    /// The deployment that both halves belong to, or `None` if the volumes hold nothing. State
    /// that is only partly there is an error, and is never replaced.
    pub fn existing_deployment(&self) -> Result<Option<Deployment>> {
        let Some(claimed) = read_line(&self.layout.master().join(CLAIM_FILE)) else {
            let has_state = |service| self.layout.state(service).join(database::FILE).exists();
            if Service::ALL.into_iter().any(has_state) {
                bail!("the master-key volume is empty; restore a backup with `bulkhead restore`");
            }
            return Ok(None);
        };
        let in_home = self.trust().join(Trust::DEPLOYMENT_FILE).exists();
        let deployment = in_home
            .then(|| Deployment::load(&self.trust()))
            .transpose()?;
        match deployment.filter(|deployment| deployment.id.as_str() == claimed) {
            Some(deployment) => Ok(Some(deployment)),
            None => bail!(
                "the compose project {:?} belongs to another BULKHEAD_HOME; use `bulkhead up`, or \
                 set COMPOSE_PROJECT_NAME to a new name",
                self.project
            ),
        }
    }

    /// Ties the two halves together. Until this, a first run can be repeated.
    pub fn claim(&self, deployment: &Deployment) -> Result<()> {
        write(
            &self.home.join(PROJECT_FILE),
            format!("{}\n", self.project),
            0o644,
            self.owner,
        )?;
        write(
            &self.trust().join(Trust::DEPLOYMENT_FILE),
            deployment.to_toml(),
            0o644,
            self.owner,
        )?;
        let claim = self.layout.master().join(CLAIM_FILE);
        write(
            &claim,
            format!("{}\n", deployment.id),
            0o400,
            Owner::of(Service::Keyvault),
        )
    }

    /// Touches only mount points and the host's own folders: nothing that a service could have
    /// swapped for a link.
    pub fn set_owners(&self, posture: Posture) -> Result<()> {
        let layout = &self.layout;
        directory(&self.home, 0o700, self.owner)?;
        directory(&self.operators(), 0o700, self.owner)?;
        directory(&self.trust(), 0o755, self.owner)?;
        directory(&self.home.join("config"), 0o700, self.owner)?;
        for service in [Service::Gateway, Service::EgressProxy] {
            directory(&self.config(service), 0o755, self.owner)?;
        }

        for service in Service::MEMBERS {
            directory(&layout.identity(service), 0o500, Owner::of(service))?;
            directory(&layout.sockets(service), 0o755, Owner::of(service))?;
        }
        for service in Service::ALL {
            directory(&layout.state(service), 0o700, Owner::of(service))?;
        }
        directory(&layout.master(), 0o700, Owner::of(Service::Keyvault))?;
        for mount_sources in [layout.control(), layout.egress(), layout.guest()] {
            directory(&mount_sources, 0o755, Owner::of(Service::Isolator))?;
        }

        if posture == Posture::Demo {
            let socket = layout.demo_model_socket();
            directory(
                socket.parent().context("a socket is in a directory")?,
                0o755,
                Owner::DEMO_MODEL,
            )?;
        }
        Ok(())
    }
}

/// Compose names a volume `<project>_<key>`, and tells a container its project in no other way.
fn project_in(mountinfo: &str) -> Option<&str> {
    let mut sources = mountinfo.lines().filter_map(|line| line.split(' ').nth(3));
    sources.find_map(|source| source.strip_suffix("_master-key/_data")?.rsplit('/').next())
}

pub fn read_line(path: &Path) -> Option<String> {
    fs::read_to_string(path)
        .ok()
        .map(|text| text.trim().to_owned())
}

pub fn directory(path: &Path, mode: u32, owner: Owner) -> Result<()> {
    let make = || {
        fs::create_dir_all(path)?;
        lchown(path, Some(owner.uid), Some(owner.gid))?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    make().with_context(|| format!("cannot prepare {}", path.display()))
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32, owner: Owner) -> Result<()> {
    write_atomically(path, contents.as_ref(), mode, Some((owner.uid, owner.gid)))
        .with_context(|| format!("cannot write {}", path.display()))
}
