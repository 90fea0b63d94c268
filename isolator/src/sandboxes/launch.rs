//! Starting a sandbox: plan, take a place, build, check, start, record.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_enforcer::Event;
use bulkhead_grants::{Limits, Workspace};
use jiff::Timestamp;

use super::Sandboxes;
use crate::engine::{Checked, Parts, Role, Spec};
use crate::error::{Error, Result};
use crate::images::{self, Vetted};
use crate::plan::Plan;
use crate::store::{Session, State};

/// A sandbox that has been checked and started.
pub(super) struct Built {
    pub(super) image_id: String,
    /// Its own, and its meter's.
    pub(super) containers: Vec<Checked>,
}

impl Sandboxes {
    /// On failure the session is as it was, and the engine has nothing new.
    pub(super) async fn launch(self: &Arc<Self>, stopped: &Session) -> Result<Session> {
        self.runtimes.check(stopped.runtime)?;
        let grants = self.ledger.grants().await?;
        let plan = Plan::new(&grants, &stopped.group, Some(stopped.plan.workspace))?;
        let is_disk = plan.workspace == Workspace::Disk;
        let makes_volume = is_disk && !self.engine.has_volume(&stopped.id).await?;
        if makes_volume && stopped.state != State::Created {
            return Err(Error::WorkspaceGone(stopped.id.clone()));
        }
        if is_disk && !makes_volume {
            self.engine.destroy(&stopped.id, Some(Role::Copier)).await?;
        }
        let session = Session {
            plan,
            ..stopped.clone()
        }
        .running_from_now();

        self.take_place(&session)?;
        self.make_room().await;
        let started = self.build_and_record(session).await;
        if started.is_err() {
            let mut undone = self.engine.destroy(&stopped.id, None).await;
            if undone.is_ok() && makes_volume {
                undone = self.engine.remove_volume(&stopped.id).await;
            }
            if let Err(error) = undone {
                tracing::warn!(session = %stopped.id, %error, "cannot yet undo a failed start");
                self.settle_later(stopped.id.clone());
            }
            self.release(&stopped.id);
        }
        started
    }

    /// From here on a revocation finds this session, and waits to end it.
    pub(super) fn take_place(&self, session: &Session) -> Result<()> {
        let mut room = Ok(());
        self.live.send_if_modified(|live| {
            room = self.check_capacity(live.len());
            room.is_ok() && live.insert(session.id.clone(), session.clone()).is_none()
        });
        room
    }

    async fn build_and_record(&self, mut session: Session) -> Result<Session> {
        session.image_id = Some(self.build(&session).await?.image_id);
        self.store
            .update(&session, Some(session.started(false)))
            .await?;
        Ok(session)
    }

    pub(super) async fn build(&self, session: &Session) -> Result<Built> {
        let image = match &session.plan.image {
            Some(image) => self.images.vet(&self.engine, image, &session.id).await?,
            None => self.images.empty(&self.engine).await?,
        };
        let meter = match session.plan.workspace {
            Workspace::Disk => Some(self.create_meter(session).await?),
            Workspace::Scratch => None,
        };
        let start_meter = async {
            match &meter {
                Some(meter) => self.engine.start(meter).await,
                None => Ok(()),
            }
        };
        // Neither is abandoned when the other fails, so that undoing them finds all that they made.
        let (metered, started) = tokio::join!(start_meter, self.start_sandbox(session, &image));
        let sandbox = started?;
        metered?;
        Ok(Built {
            image_id: image.id.clone(),
            containers: meter.into_iter().chain([sandbox]).collect(),
        })
    }

    async fn create_meter(&self, session: &Session) -> Result<Checked> {
        let image = self.images.empty(&self.engine).await?;
        let bounds = [session.plan.limits.disk_bytes, self.config.min_free_bytes];
        let program = &self.published.meter;
        let spec = Spec::meter(&self.engine, &session.id, &image, program, bounds);
        self.engine.create(spec).await
    }

    async fn start_sandbox(&self, session: &Session, image: &Vetted) -> Result<Checked> {
        let Session { id, plan, .. } = session;
        let parts = Parts {
            session: id,
            runtime: session.runtime,
            image,
            workspace: plan.workspace,
            limits: Limits {
                // The engine refuses a share of more cores than it has.
                millicpus: plan.limits.millicpus.min(self.cpus * 1000),
                ..plan.limits
            },
            guest: &self.published.guest,
            control: &self.control.source(id)?,
            egress: &self.egress.source(id)?,
        };
        let created = self.engine.create(Spec::sandbox(&self.engine, &parts));
        let container = match (created.await, &plan.image) {
            (Err(Error::UnknownImage(_)), Some(pinned)) => return Err(images::gone(pinned)),
            (created, _) => created?,
        };
        // A revocation that came before it had a place did not find this session, but shows here.
        if plan.has_ended(&*self.ledger.grants().await?) {
            return Err(Error::GrantEnded);
        }
        self.engine.start(&container).await?;
        Ok(container)
    }
}

impl Session {
    pub(super) fn running_from_now(self) -> Self {
        let until = Timestamp::now() + Duration::from_secs(self.plan.limits.lifetime_seconds);
        let state = State::Running { until };
        Self { state, ..self }
    }

    pub(super) fn started(&self, warm: bool) -> Event {
        let grants: Vec<_> = self.plan.grants.iter().map(|g| g.to_string()).collect();
        (self.event("sandbox.started"))
            .detail("runtime", self.runtime.name())
            .detail("workspace", self.plan.workspace)
            .detail("image_id", self.image_id.as_deref().unwrap_or_default())
            .detail("grants", grants.join(" "))
            .detail("warm", warm)
    }
}
