//! Starting a sandbox: plan, claim a place, build, check, start, record.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::{Limits, Workspace};
use jiff::Timestamp;

use super::Sandboxes;
use crate::engine::{Checked, Parts, Role, Spec};
use crate::error::{Error, Result};
use crate::images::{self, Vetted};
use crate::plan::Plan;
use crate::store::{Session, State};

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
        let until = Timestamp::now() + Duration::from_secs(plan.limits.lifetime_seconds);
        let session = Session {
            plan,
            state: State::Running { until },
            ..stopped.clone()
        };

        self.claim(&session)?;
        let started = self.build_and_start(session).await;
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
    fn claim(&self, session: &Session) -> Result<()> {
        let mut room = Ok(());
        self.live.send_if_modified(|live| {
            room = self.check_capacity(live.len());
            room.is_ok() && live.insert(session.id.clone(), session.clone()).is_none()
        });
        room
    }

    async fn build_and_start(&self, mut session: Session) -> Result<Session> {
        let image = match &session.plan.image {
            Some(image) => self.images.vet(&self.engine, image, &session.id).await?,
            None => self.images.empty(&self.engine).await?,
        };
        let meter = match session.plan.workspace {
            Workspace::Disk => Some(self.create_meter(&session).await?),
            Workspace::Scratch => None,
        };
        let start_meter = async {
            match &meter {
                Some(meter) => self.engine.start(meter).await,
                None => Ok(()),
            }
        };
        // Neither is abandoned when the other fails, so that undoing them finds all that they made.
        let (metered, started) = tokio::join!(start_meter, self.start_sandbox(&session, &image));
        started.and(metered)?;

        session.image_id = Some(image.id.clone());
        let grants: Vec<_> = session.plan.grants.iter().map(|g| g.to_string()).collect();
        let event = (session.event("sandbox.started"))
            .detail("runtime", session.runtime.name())
            .detail("workspace", session.plan.workspace)
            .detail("image_id", &image.id)
            .detail("grants", grants.join(" "));
        self.store.update(&session, Some(event)).await?;
        Ok(session)
    }

    async fn create_meter(&self, session: &Session) -> Result<Checked> {
        let image = self.images.empty(&self.engine).await?;
        let bounds = [session.plan.limits.disk_bytes, self.config.min_free_bytes];
        let program = &self.published.meter;
        let spec = Spec::meter(&self.engine, &session.id, &image, program, bounds);
        self.engine.create(spec).await
    }

    async fn start_sandbox(&self, session: &Session, image: &Vetted) -> Result<()> {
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
        // A revocation that came before the claim did not find this session, but shows here.
        if plan.has_ended(&*self.ledger.grants().await?) {
            return Err(Error::GrantEnded);
        }
        self.engine.start(&container).await
    }
}
