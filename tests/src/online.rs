//! A demo deployment whose proxy knows the stand-in hosts, and trusts their CA.

use std::fs;
use std::sync::{Arc, LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use serde_json::Value;

use crate::{Deployment, Site, eventually};

static SHARED: LazyLock<RwLock<Online>> = LazyLock::new(|| RwLock::new(Online::up()));

pub struct Online {
    pub mesh: Deployment,
    pub site: Arc<Site>,
}

/// For a test that keeps to groups of its own.
pub fn online() -> RwLockReadGuard<'static, Online> {
    SHARED.read().unwrap_or_else(PoisonError::into_inner)
}

/// For a test that restarts services.
pub fn online_alone() -> RwLockWriteGuard<'static, Online> {
    SHARED.write().unwrap_or_else(PoisonError::into_inner)
}

impl Online {
    fn up() -> Self {
        let world = Self::unstarted();
        world.mesh.bulkhead(&["up", "--demo"]).ok();
        world
    }

    /// A home of the caller's own, configured for a site of its own.
    pub fn unstarted() -> Self {
        let mesh = Deployment::unstarted();
        let site = Site::start(mesh.dir.join("site"));
        let config = mesh.home.join("config/egress-proxy");
        fs::create_dir_all(config.join("ca")).unwrap();
        fs::write(config.join("ca/site.pem"), &site.ca_pem).unwrap();
        let hosts = Site::NAMES.map(|name| format!("\"{name}\" = \"127.0.0.1\"\n"));
        let (port, hosts) = (site.port, hosts.concat());
        let settings =
            format!("webhook_url = \"https://hooks.test:{port}/hook\"\n[hosts]\n{hosts}");
        fs::write(config.join("proxy.toml"), settings).unwrap();
        Self { mesh, site }
    }

    /// An `[[egress]]` table for the site, with these further keys.
    pub fn egress(&self, keys: &str) -> String {
        let host = format!("site.test:{}", self.site.port);
        format!("[[egress]]\nhost = \"{host}\"\naddresses = [\"127.0.0.1\"]\n{keys}\n")
    }

    pub fn set_secret(&self, name: &str, origin: &str, value: &str) {
        let set = self
            .mesh
            .bulkhead(&["secret", "set", name, "--host", origin]);
        set.stdin(value).ok();
    }

    /// Waits for the group's pending change, which must be its only one.
    #[track_caller]
    pub fn the_pending_change(&self, group: &str) -> Value {
        let mut pending = eventually("a change is pending", || {
            Some(self.mesh.pending(group)).filter(|all| !all.is_empty())
        });
        assert_eq!(pending.len(), 1, "{pending:#?}");
        pending.remove(0)
    }

    /// Approves [`Self::the_pending_change`].
    #[track_caller]
    pub fn approve(&self, group: &str, flags: &[&str]) {
        let change = self.the_pending_change(group);
        let approve = ["change", "approve", change["id"].as_str().unwrap()];
        self.mesh.bulkhead(&approve).args(flags).ok();
    }
}
