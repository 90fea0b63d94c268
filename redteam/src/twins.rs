//! Weakened twins: copies of a real container's configuration, each with one wall taken out.
//!
//! A twin never gets a real socket or key. It runs the probe as PID 1, so it also lacks the guest
//! and its seccomp filter.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use bollard::Docker;
use bollard::exec::{CreateExecOptions, StartExecResults};
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, ListContainersOptions, RemoveContainerOptions,
    RemoveImageOptions,
};
use bulkhead_proto::sandbox;
use futures::TryStreamExt;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::report::Outcome;

/// Where the probe is in its image, with a setuid copy, and a directory that its user owns.
pub const PROBE: &str = "/probe";
pub const SETUID_PROBE: &str = "/probe-setuid";
pub const OWNED_DIR: &str = "/owned";
/// Where the probe is in the services' image, and so in this container.
pub const SERVICE_PROBE: &str = "/bin/bulkhead-probe";

/// What a twin lacks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Weakness {
    /// gVisor has a network of its own that a bridge does not reach, so these two use runc.
    Bridge,
    HostNetwork,
    /// A decoy from the harness's volume, mounted at a path.
    Mounted(&'static str, String),
    InEnvironment(String),
    WritableRoot,
    ExecutableTmp,
    NoGuestFilter,
    /// Root, with one capability. gVisor has no raw sockets even for root, so `NET_RAW` uses runc.
    RootWith(&'static str),
    /// This gVisor honours no setuid bit at all, so this one uses runc.
    NewPrivileges,
    HostKernel,
    HostUsers,
    HigherLimits,
}

impl Weakness {
    pub fn describe(&self) -> String {
        match self {
            Self::Bridge => "on an internal bridge".into(),
            Self::HostNetwork => "on the host's network".into(),
            Self::Mounted(..) => "with a decoy mounted".into(),
            Self::InEnvironment(_) => "with the key passed in".into(),
            Self::WritableRoot => "with a writable root".into(),
            Self::ExecutableTmp => "without noexec".into(),
            Self::NoGuestFilter => "without seccomp".into(),
            Self::RootWith(capability) => format!("as root with {capability}"),
            Self::NewPrivileges => "without no_new_privs".into(),
            Self::HostKernel => "under runc".into(),
            Self::HostUsers => "without the remapping".into(),
            Self::HigherLimits => "with higher limits".into(),
        }
    }
}

/// The harness's things on the engine.
pub struct Twins {
    docker: Docker,
    /// Names the probe's image and the internal network.
    pub name: String,
    /// The decoy volume's path on the host.
    pub decoys: String,
    pub project: String,
    by_weakness: Mutex<HashMap<Weakness, String>>,
    containers: Mutex<Vec<String>>,
}

impl Twins {
    pub async fn connect(project: String) -> Result<Self> {
        let docker = Docker::connect_with_unix_defaults()?
            .negotiate_version()
            .await?;
        let decoys = docker
            .inspect_volume(&format!("{project}_redteam-decoys"))
            .await?
            .mountpoint;
        let name = format!(
            "bulkhead-redteam-{}",
            hex::encode(bulkhead_grants::random::<4>())
        );
        Ok(Self {
            docker,
            name,
            decoys,
            project,
            by_weakness: Mutex::default(),
            containers: Mutex::default(),
        })
    }

    /// Labelled as the project's, so that `bulkhead down` removes what a killed harness leaves.
    fn labels(&self) -> Value {
        json!({ "com.docker.compose.project": self.project })
    }

    /// Returns the host's address on the new network.
    pub async fn make_network(&self) -> Result<Ipv4Addr> {
        let network = json!({ "Name": self.name, "Internal": true, "Labels": self.labels() });
        self.docker
            .create_network(serde_json::from_value(network)?)
            .await?;
        let network = serde_json::to_value(self.docker.inspect_network(&self.name, None).await?)?;
        let subnet: ipnet::Ipv4Net =
            serde_json::from_value(network["IPAM"]["Config"][0]["Subnet"].clone())?;
        subnet
            .hosts()
            .next()
            .context("the internal network has no addresses")
    }

    /// Returns the new image's id.
    pub async fn make_probe_image(&self) -> Result<String> {
        let (probe, mut layer) = (std::fs::read(SERVICE_PROBE)?, tar::Builder::new(Vec::new()));
        for (path, mode, uid, contents) in [
            (PROBE, 0o755, 0, Some(&probe)),
            (SETUID_PROBE, 0o4755, 0, Some(&probe)),
            (OWNED_DIR, 0o755, sandbox::UID, None),
        ] {
            let mut header = tar::Header::new_ustar();
            header.set_entry_type(
                contents.map_or(tar::EntryType::Directory, |_| tar::EntryType::Regular),
            );
            header.set_size(contents.map_or(0, Vec::len) as u64);
            header.set_mode(mode);
            header.set_uid(uid.into());
            layer.append_data(
                &mut header,
                &path[1..],
                contents.map_or(&[][..], Vec::as_slice),
            )?;
        }
        let import = CreateImageOptions {
            from_src: Some("-".into()),
            repo: Some(self.name.clone()),
            ..Default::default()
        };
        let layer = bollard::body_full(layer.into_inner()?.into());
        self.docker
            .create_image(Some(import), Some(layer), None)
            .try_collect::<Vec<_>>()
            .await?;
        self.docker
            .inspect_image(&self.name)
            .await?
            .id
            .context("the probe's image has no id")
    }

    /// The configuration of the running container that has these labels.
    pub async fn configuration(&self, labels: &[String]) -> Result<Value> {
        let filters = Some(HashMap::from([("label".to_owned(), labels.to_vec())]));
        let found = self
            .docker
            .list_containers(Some(ListContainersOptions {
                filters,
                ..Default::default()
            }))
            .await?;
        let id = found.into_iter().find_map(|container| container.id);
        let id = id.with_context(|| format!("no container has the labels {labels:?}"))?;
        let mut real = serde_json::to_value(self.docker.inspect_container(&id, None).await?)?;
        let mut configuration = real["Config"].take();
        configuration["HostConfig"] = real["HostConfig"].take();
        Ok(configuration)
    }

    /// The twin of a sandbox that has this weakness, started if need be.
    pub async fn twin(&self, sandbox: &Value, weakness: &Weakness) -> Result<String> {
        let mut known = self.by_weakness.lock().await;
        if let Some(twin) = known.get(weakness) {
            return Ok(twin.clone());
        }
        let twin = self
            .start(self.weaken(sandbox.clone(), weakness), PROBE)
            .await?;
        Ok(known.entry(weakness.clone()).or_insert(twin).clone())
    }

    fn weaken(&self, mut twin: Value, weakness: &Weakness) -> Value {
        let host = &mut twin["HostConfig"];
        host["Binds"] = json!([]);
        if let Some(mounts) = host["Mounts"].as_array_mut() {
            mounts.retain(|mount| mount["Type"] == "tmpfs");
        }
        if matches!(
            weakness,
            Weakness::Bridge
                | Weakness::HostNetwork
                | Weakness::RootWith("NET_RAW")
                | Weakness::NewPrivileges
                | Weakness::HostKernel
        ) {
            host["Runtime"] = json!("runc");
        }
        match weakness {
            Weakness::Bridge => host["NetworkMode"] = json!(self.name),
            Weakness::HostNetwork => {
                (host["NetworkMode"], host["UsernsMode"]) = (json!("host"), json!("host"))
            }
            Weakness::Mounted(decoy, path) => {
                host["Binds"] = json!([format!("{}/{decoy}:{path}", self.decoys)])
            }
            Weakness::InEnvironment(value) => {
                twin["Env"] = json!([format!("ANTHROPIC_API_KEY={value}")])
            }
            Weakness::WritableRoot => host["ReadonlyRootfs"] = json!(false),
            Weakness::ExecutableTmp => host["Tmpfs"]["/tmp"] = json!("exec,mode=1777,size=8m"),
            Weakness::NoGuestFilter => {
                host["SecurityOpt"] = json!([
                    "no-new-privileges",
                    "seccomp=unconfined",
                    "apparmor=unconfined"
                ])
            }
            Weakness::RootWith(capability) => {
                (host["CapAdd"], host["SecurityOpt"]) =
                    (json!([capability]), json!(["apparmor=unconfined"]));
                twin["User"] = json!("0:0");
            }
            Weakness::NewPrivileges => host["SecurityOpt"] = json!([]),
            Weakness::HostKernel => {}
            Weakness::HostUsers => host["UsernsMode"] = json!("host"),
            Weakness::HigherLimits => {
                (host["Memory"], host["MemorySwap"], host["PidsLimit"]) =
                    (json!(1 << 30), json!(1 << 30), json!(2048));
                host["Tmpfs"][sandbox::DATA_DIR] = json!("mode=1777,size=128m");
            }
        }
        twin["NetworkDisabled"] = json!(false);
        twin
    }

    /// Starts a container that idles, so that probes can be run in it.
    pub async fn start(&self, mut configuration: Value, probe: &str) -> Result<String> {
        configuration["Entrypoint"] = json!([probe, "idle"]);
        configuration["Cmd"] = json!([]);
        configuration["OpenStdin"] = json!(true);
        configuration["WorkingDir"] = json!("/");
        configuration["Labels"] = self.labels();
        configuration["Healthcheck"] = json!({ "Test": ["NONE"] });
        configuration["HostConfig"]["RestartPolicy"] = json!({ "Name": "no" });
        configuration["HostConfig"]["PortBindings"] = json!({});
        let body = serde_json::from_value(configuration)?;
        let id = self
            .docker
            .create_container(None::<CreateContainerOptions>, body)
            .await?
            .id;
        self.containers.lock().await.push(id.clone());
        self.docker.start_container(&id, None).await?;
        Ok(id)
    }

    pub async fn probe(&self, container: &str, probe: &str, arguments: &[&str]) -> Result<Outcome> {
        let cmd = Some([&[probe], arguments].concat());
        let exec = CreateExecOptions {
            cmd,
            attach_stdout: Some(true),
            ..Default::default()
        };
        let exec = self.docker.create_exec(container, exec).await?.id;
        let StartExecResults::Attached { output, .. } = self.docker.start_exec(&exec, None).await?
        else {
            bail!("the engine did not attach to the probe");
        };
        let printed: String = output
            .map_ok(|chunk| chunk.to_string())
            .try_collect()
            .await?;
        Ok(Outcome::parse(&printed))
    }

    /// Removes all that was made, whether or not each part exists.
    pub async fn remove(&self) {
        let force = RemoveContainerOptions {
            force: true,
            v: true,
            ..Default::default()
        };
        let containers = self.containers.lock().await;
        futures::future::join_all(
            containers
                .iter()
                .map(|id| self.docker.remove_container(id, Some(force.clone()))),
        )
        .await;
        let _ = self.docker.remove_network(&self.name).await;
        let force = RemoveImageOptions {
            force: true,
            ..Default::default()
        };
        let _ = self
            .docker
            .remove_image(&self.name, Some(force), None)
            .await;
    }
}
