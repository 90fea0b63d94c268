//! The copier: a container that moves files to and from a disk workspace for the gateway.
//!
//! The sandbox is paused for as long as the copier runs, so it sees a tree that holds still. The
//! isolator never talks to it, and only notices when it exits.

use std::sync::Arc;

use bulkhead_grants::{SessionId, Workspace};

use super::Sandboxes;
use crate::engine::{Role, Spec, Standing};
use crate::error::{Error, Result};
use crate::store::Session;

impl Sandboxes {
    pub(crate) async fn start_copier(
        self: &Arc<Self>,
        id: SessionId,
        writable: bool,
    ) -> Result<()> {
        self.exclusively(id, async move |this, id| {
            let session = this.refresh(this.store.get(&id).await?).await?;
            if session.plan.workspace != Workspace::Disk {
                return Err(Error::NoVolume);
            }
            // The engine would make a volume that is missing.
            if !this.engine.has_volume(&id).await? {
                return Err(Error::WorkspaceGone(id));
            }
            let started = this.launch_copier(&session, writable).await;
            if started.is_err() && this.end_copier(&id).await.is_err() {
                this.settle_later(id);
            }
            started
        })
        .await
    }

    pub(crate) async fn stop_copier(self: &Arc<Self>, id: SessionId) -> Result<()> {
        self.exclusively(id, async |this, id| this.end_copier(&id).await)
            .await
    }

    /// A copier exits when its gateway goes, so no failure leaves a sandbox paused.
    pub(super) async fn end_idle_copier(&self, id: &SessionId) -> Result<()> {
        match self.engine.standing(id, Role::Copier).await? {
            Standing::Running => Ok(()),
            _ => self.end_copier(id).await,
        }
    }

    async fn launch_copier(&self, session: &Session, writable: bool) -> Result<()> {
        let id = &session.id;
        self.engine.destroy(id, Some(Role::Copier)).await?;
        let image = self.images.empty(&self.engine).await?;
        let dirs = [self.published.guest.as_path(), &self.control.source(id)?];
        let spec = Spec::copier(&self.engine, id, &image, dirs, writable);
        let copier = self.engine.create(spec).await?;
        self.engine.set_paused(id, true).await?;
        self.engine.start(&copier).await
    }

    async fn end_copier(&self, id: &SessionId) -> Result<()> {
        self.engine.destroy(id, Some(Role::Copier)).await?;
        self.engine.set_paused(id, false).await
    }
}
