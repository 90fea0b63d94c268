//! The one seam to the container engine. No type of its client leaves this module, and nothing
//! here changes a thing that lacks this deployment's label.

mod containers;
mod names;
mod separate;
mod spec;
mod verify;

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::errors::Error as ClientError;
use bollard::query_parameters::{CreateImageOptions, ListVolumesOptions, RemoveVolumeOptions};
use bollard::{API_DEFAULT_VERSION, Docker};
use bulkhead_grants::text::excerpt;
use bulkhead_grants::{DeploymentId, SessionId};
use futures::TryStreamExt;

pub(crate) use containers::{Checked, Entry, Standing};
pub(crate) use names::Role;
pub(crate) use separate::Separate;
pub(crate) use spec::{Parts, Spec};

use crate::error::{Error, Result};
use crate::runtimes::{Gvisor, Runtime};
use names::Names;

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IMAGE_NAME_BYTES: usize = 255;
const MAX_MESSAGE_CHARS: usize = 600;

pub(crate) struct Engine {
    docker: Docker,
    names: Names,
}

pub(crate) struct About {
    pub(crate) version: String,
    pub(crate) api_version: String,
    pub(crate) cpus: u32,
    pub(crate) gvisor: Gvisor,
    pub(crate) user_namespace: bool,
}

pub(crate) struct LocalImage {
    pub(crate) id: String,
    /// The paths of its `VOLUME` instructions.
    pub(crate) volumes: Vec<String>,
    is_own: bool,
}

impl Engine {
    pub(crate) async fn connect(socket: &Path, deployment: DeploymentId) -> Result<Self> {
        let (socket, timeout) = (socket.to_string_lossy(), CALL_TIMEOUT.as_secs());
        let docker = Docker::connect_with_unix(&socket, timeout, API_DEFAULT_VERSION)?;
        Ok(Self {
            docker: docker.negotiate_version().await?,
            names: Names::new(deployment),
        })
    }

    pub(crate) async fn describe(&self) -> Result<About> {
        let (version, info) = tokio::try_join!(self.docker.version(), self.docker.info())?;
        let mut runtimes = info.runtimes.unwrap_or_default();
        let is_runsc = |path: &str| Path::new(path).ends_with("runsc");
        let gvisor = match runtimes.remove(Runtime::Runsc.name()) {
            None => Gvisor::Absent,
            Some(runsc) if runsc.path.as_deref().is_some_and(is_runsc) => {
                Gvisor::Arguments(runsc.runtime_args.unwrap_or_default())
            }
            Some(_) => Gvisor::Opaque,
        };
        let mut options = info.security_options.iter().flatten();
        Ok(About {
            version: version.version.unwrap_or_default(),
            api_version: version.api_version.unwrap_or_default(),
            cpus: info.ncpu.and_then(|n| n.try_into().ok()).unwrap_or(1),
            gvisor,
            user_namespace: options.any(|name| name == "name=userns" || name == "name=rootless"),
        })
    }

    /// The (destination, source) of each mount of any container.
    pub(crate) async fn mounts_of(&self, container: &str) -> Result<Vec<(PathBuf, PathBuf)>> {
        let found = self.docker.inspect_container(container, None).await?;
        let mounts = found.mounts.into_iter().flatten();
        let pairs = mounts.filter_map(|m| Some((m.destination?.into(), m.source?.into())));
        Ok(pairs.collect())
    }

    /// A local image, by name or id.
    pub(crate) async fn image(&self, name: &str) -> Result<Option<LocalImage>> {
        // The name becomes part of a URL's path, where it must not be able to name another call.
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && (word.chars()).all(|c| c.is_ascii_alphanumeric() || "._-:@".contains(c))
        };
        if name.len() > MAX_IMAGE_NAME_BYTES || !name.split('/').all(is_word) {
            return Err(Error::BadImageName(excerpt(name, 80)));
        }
        let Some(image) = if_present(self.docker.inspect_image(name).await)? else {
            return Ok(None);
        };
        let config = image.config.unwrap_or_default();
        let mut volumes: Vec<_> = (config.volumes.iter().flatten())
            .map(|path| Path::new(path).components().collect::<PathBuf>())
            .map(|path| path.to_string_lossy().into_owned())
            .collect();
        volumes.sort();
        Ok(image.id.map(|id| LocalImage {
            id,
            volumes,
            is_own: self.names.owns(config.labels.as_ref()),
        }))
    }

    /// The id of the deployment's own image.
    pub(crate) async fn own_image(&self) -> Result<Option<String>> {
        match self.image(&self.names.image()).await? {
            Some(image) if !image.is_own => Err(Error::ForeignObject(self.names.image())),
            image => Ok(image.map(|image| image.id)),
        }
    }

    pub(crate) async fn import_own_image(&self, tar: Vec<u8>) -> Result<String> {
        let options = CreateImageOptions {
            from_src: Some("-".into()),
            repo: Some(self.names.image()),
            changes: vec![format!("LABEL {}", self.names.label())],
            ..Default::default()
        };
        let root = Some(bollard::body_full(tar.into()));
        let progress = self.docker.create_image(Some(options), root, None);
        progress.try_collect::<Vec<_>>().await?;
        let imported = self.own_image().await?;
        imported.ok_or_else(|| Error::UnknownImage(self.names.image()))
    }

    pub(crate) async fn has_volume(&self, session: &SessionId) -> Result<bool> {
        let name = self.names.volume(session);
        match if_present(self.docker.inspect_volume(&name).await)? {
            // Driver options could make a volume of any host path.
            Some(volume)
                if !self.names.owns(Some(&volume.labels)) || !volume.options.is_empty() =>
            {
                Err(Error::ForeignObject(name))
            }
            volume => Ok(volume.is_some()),
        }
    }

    pub(crate) async fn remove_volume(&self, session: &SessionId) -> Result<()> {
        if self.has_volume(session).await? {
            let name = self.names.volume(session);
            let options = None::<RemoveVolumeOptions>;
            if_present(self.docker.remove_volume(&name, options).await)?;
        }
        Ok(())
    }

    /// The sessions that have a volume.
    pub(crate) async fn volumes(&self) -> Result<Vec<SessionId>> {
        let filters = Some(self.names.filter());
        let options = Some(ListVolumesOptions { filters });
        let volumes = self.docker.list_volumes(options).await?.volumes;
        let session = |name: &str| Some(self.names.parse(name)?.0);
        let sessions = volumes.iter().flatten().filter_map(|v| session(&v.name));
        Ok(sessions.collect())
    }
}

/// `None` where the engine has no such thing.
fn if_present<T>(result: Result<T, ClientError>) -> Result<Option<T>> {
    match result {
        Err(error) if status(&error) == Some(404) => Ok(None),
        result => Ok(Some(result?)),
    }
}

fn status(error: &ClientError) -> Option<u16> {
    match error {
        ClientError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

impl From<ClientError> for Error {
    /// The engine's messages can quote an image, so they are untrusted text.
    fn from(error: ClientError) -> Self {
        if let ClientError::DockerResponseServerError { message, .. } = &error {
            return Self::EngineRefused(excerpt(message, MAX_MESSAGE_CHARS));
        }
        let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
        let cause = root.map_or_else(|| error.to_string(), ToString::to_string);
        Self::EngineDown(excerpt(&cause, MAX_MESSAGE_CHARS))
    }
}
