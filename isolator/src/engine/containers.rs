//! Making, watching and destroying containers.

use std::path::PathBuf;
use std::time::Duration;

use bollard::models::{ContainerCreateBody, ContainerState, ContainerSummaryStateEnum};
use bollard::query_parameters::{
    ContainerArchiveInfoOptions, CreateContainerOptions, EventsOptions, ListContainersOptions,
    RemoveContainerOptions, WaitContainerOptions,
};
use bulkhead_grants::SessionId;
use futures::future::join_all;
use futures::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;

use super::{CALL_TIMEOUT, Engine, Role, Spec, if_present, status, verify};
use crate::error::{Error, Result};

/// The exit code of a process that SIGKILL ended.
const KILLED: i32 = 137;
/// How long the engine's word of an out-of-memory kill may lag behind its word of the death.
const OOM_NEWS_LAG: Duration = Duration::from_secs(1);

/// A container that the engine built exactly as asked. No other can be started.
pub(crate) struct Checked {
    id: String,
    asked: Box<ContainerCreateBody>,
}

pub(crate) struct Listed {
    pub(crate) session: SessionId,
    /// The host paths that it mounts.
    pub(crate) sources: Vec<PathBuf>,
    role: Role,
    paused: bool,
    id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Running,
    OutOfMemory,
    Exited(i32),
    Missing,
}

/// What is at a path in an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Missing,
    Directory,
    File,
    /// A link, a device, a pipe or a socket.
    Other,
}

impl Engine {
    /// Creates a container, reads it back, and destroys it on any difference.
    pub(crate) async fn create(&self, spec: Spec) -> Result<Checked> {
        let options = Some(CreateContainerOptions {
            name: Some(spec.name),
            ..Default::default()
        });
        let created = self.docker.create_container(options, spec.body.clone());
        let id = if_present(created.await)?
            .ok_or_else(|| Error::UnknownImage(spec.body.image.clone().unwrap_or_default()))?
            .id;
        let found = self.docker.inspect_container(&id, None).await?;
        let differences = verify::differences(&spec.body, &found);
        if !differences.is_empty() {
            self.remove_container(&id).await?;
            return Err(Error::NotAsAsked(differences.join(", ")));
        }
        let asked = spec.body.into();
        Ok(Checked { id, asked })
    }

    /// Whether a container is still as it was built, and runs, with nobody else in it.
    pub(crate) async fn is_untouched(&self, container: &Checked) -> Result<bool> {
        let found = if_present(self.docker.inspect_container(&container.id, None).await)?;
        Ok(found.is_some_and(|found| {
            let runs = |it: &ContainerState| it.running == Some(true) && it.paused != Some(true);
            found.state.as_ref().is_some_and(runs)
                && found.exec_ids.as_ref().is_none_or(Vec::is_empty)
                && verify::differences(&container.asked, &found).is_empty()
        }))
    }

    pub(crate) async fn start(&self, container: &Checked) -> Result<()> {
        Ok(self.docker.start_container(&container.id, None).await?)
    }

    /// Does not follow a link at the end of `path`.
    pub(crate) async fn entry(&self, container: &Checked, path: String) -> Result<Entry> {
        // The engine reports Go's `fs.FileMode`. These are its type bits.
        const DIRECTORY: u32 = 1 << 31;
        const TYPE: u32 = DIRECTORY | 0b1111 << 24 | 1 << 21 | 1 << 19;

        let options = Some(ContainerArchiveInfoOptions { path });
        let stat = (self.docker).get_container_archive_info(&container.id, options);
        let kind = if_present(stat.await)?.map(|stat| stat.file_mode & TYPE);
        Ok(match kind {
            None => Entry::Missing,
            Some(0) => Entry::File,
            Some(DIRECTORY) => Entry::Directory,
            Some(_) => Entry::Other,
        })
    }

    /// Freezes or thaws a session's sandbox, if it has one that runs.
    pub(crate) async fn set_paused(&self, session: &SessionId, paused: bool) -> Result<()> {
        let Some((id, state)) = self.state(session, Role::Sandbox).await? else {
            return Ok(());
        };
        match (state.running, state.paused == Some(true), paused) {
            (Some(true), false, true) => Ok(self.docker.pause_container(&id).await?),
            (Some(true), true, false) => Ok(self.docker.unpause_container(&id).await?),
            _ => Ok(()),
        }
    }

    /// The id and state of a container, if it is this deployment's.
    async fn state(
        &self,
        session: &SessionId,
        role: Role,
    ) -> Result<Option<(String, ContainerState)>> {
        let name = self.names.container(session, role);
        let found = if_present(self.docker.inspect_container(&name, None).await)?;
        let own = found.filter(|found| {
            let config = found.config.as_ref();
            self.names.owns(config.and_then(|c| c.labels.as_ref()))
        });
        Ok(own.and_then(|found| found.id.zip(found.state)))
    }

    pub(crate) async fn standing(&self, session: &SessionId, role: Role) -> Result<Standing> {
        let Some((id, state)) = self.state(session, role).await? else {
            return Ok(Standing::Missing);
        };
        let code = state.exit_code.and_then(|code| code.try_into().ok());
        Ok(match code.unwrap_or_default() {
            _ if state.running == Some(true) => Standing::Running,
            KILLED if state.oom_killed == Some(true) || self.ran_out_of_memory(id).await => {
                Standing::OutOfMemory
            }
            code => Standing::Exited(code),
        })
    }

    /// The engine's flag misses a kill that it hears of after the death, but its events have it.
    async fn ran_out_of_memory(&self, id: String) -> bool {
        let filters = [("container", id), ("event", "oom".into())];
        let mut events = self.docker.events(Some(EventsOptions {
            since: Some((Timestamp::now() - OOM_NEWS_LAG).as_second().to_string()),
            until: None,
            filters: Some(filters.map(|(key, value)| (key.into(), vec![value])).into()),
        }));
        let event = tokio::time::timeout(OOM_NEWS_LAG, events.next()).await;
        matches!(event, Ok(Some(Ok(_))))
    }

    /// The deployment's containers in any state, or only one session's.
    pub(crate) async fn containers(&self, session: Option<&SessionId>) -> Result<Vec<Listed>> {
        let mut filters = self.names.filter();
        if let Some(session) = session {
            let name = self.names.container(session, Role::Sandbox);
            filters.insert("name".into(), vec![name]);
        }
        let options = Some(ListContainersOptions {
            all: true,
            filters: Some(filters),
            ..Default::default()
        });
        let found = self.docker.list_containers(options).await?;
        let listed = found.into_iter().filter_map(|container| {
            let (session, role) = (container.names?.iter()).find_map(|n| self.names.parse(n))?;
            let mounts = container.mounts.into_iter().flatten();
            Some(Listed {
                session,
                sources: mounts.filter_map(|m| Some(m.source?.into())).collect(),
                role,
                paused: container.state == Some(ContainerSummaryStateEnum::PAUSED),
                id: container.id?,
            })
        });
        Ok(listed.collect())
    }

    /// Kills and removes a session's containers, or only the one with this role.
    pub(crate) async fn destroy(&self, session: &SessionId, role: Option<Role>) -> Result<()> {
        let listed = self.containers(Some(session)).await?;
        let doomed = listed.iter().filter(|c| role.is_none_or(|r| r == c.role));
        let removals = join_all(doomed.map(async |container| {
            // Killing a paused container can hang the engine. If this fails, the removal says why.
            if container.paused {
                let _ = self.docker.unpause_container(&container.id).await;
            }
            self.remove_container(&container.id).await
        }));
        removals.await.into_iter().collect()
    }

    /// The session of each container that dies from `since` on.
    pub(crate) fn deaths(&self, since: Timestamp) -> impl Stream<Item = Result<SessionId>> {
        let mut filters = self.names.filter();
        filters.insert("type".into(), vec!["container".into()]);
        filters.insert("event".into(), vec!["die".into()]);
        let events = self.docker.events(Some(EventsOptions {
            since: Some(since.as_second().to_string()),
            until: None,
            filters: Some(filters),
        }));
        events.err_into().try_filter_map(|event| {
            let attributes = event.actor.and_then(|actor| actor.attributes);
            let parsed = attributes.and_then(|all| self.names.parse(all.get("name")?));
            std::future::ready(Ok(parsed.map(|(session, _)| session)))
        })
    }

    async fn remove_container(&self, id: &str) -> Result<()> {
        let options = Some(RemoveContainerOptions {
            force: true,
            // Anonymous volumes only. A workspace has a name.
            v: true,
            link: false,
        });
        match self.docker.remove_container(id, options).await {
            Err(error) if status(&error) == Some(409) => self.finish_removal(id, error).await,
            removed => if_present(removed).map(drop),
        }
    }

    /// Waits for a removal that someone else began, such as a run of the isolator that was killed.
    async fn finish_removal(&self, id: &str, conflict: bollard::errors::Error) -> Result<()> {
        let condition = "removed".into();
        let options = Some(WaitContainerOptions { condition });
        let mut removed = self.docker.wait_container(id, options);
        let _ = tokio::time::timeout(CALL_TIMEOUT, removed.next()).await;
        match if_present(self.docker.inspect_container(id, None).await)? {
            Some(_) => Err(conflict.into()),
            None => Ok(()),
        }
    }
}
