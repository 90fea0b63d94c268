//! `IsolatorService` and `CopierService`: parses each request, and words each answer.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_grants::{Invalid, Limits, Workspace};
use bulkhead_proto::gateway::v1 as public;
use bulkhead_proto::isolator::v1 as pb;
use bulkhead_proto::isolator::v1::copier_service_server::CopierService;
use bulkhead_proto::isolator::v1::isolator_service_server::IsolatorService;
use bulkhead_proto::time::duration_to_proto;
use futures::StreamExt;
use futures::stream::BoxStream;
use tonic::{Request, Response, Status};

use crate::error::Error;
use crate::runtimes::Runtime;
use crate::sandboxes::Sandboxes;
use crate::store::{Reason, Session, State};

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Api(pub(crate) Arc<Sandboxes>);

#[tonic::async_trait]
impl IsolatorService for Api {
    type WatchPoolStream = BoxStream<'static, Result<pb::WatchPoolResponse, Status>>;

    async fn create_sandbox(
        &self,
        request: Request<pb::CreateSandboxRequest>,
    ) -> Reply<pb::CreateSandboxResponse> {
        let request = request.into_inner();
        let runtime = match public::Runtime::try_from(request.runtime) {
            Ok(public::Runtime::Unspecified) => None,
            Ok(public::Runtime::Runc) => Some(Runtime::Runc),
            Ok(public::Runtime::Runsc) => Some(Runtime::Runsc),
            Err(_) => return Err(Error::UnknownRuntime.into()),
        };
        let session = self.0.create(parse(&request.group)?, runtime).await?;
        let sandbox = Some(session.into());
        Ok(Response::new(pb::CreateSandboxResponse { sandbox }))
    }

    async fn start_sandbox(
        &self,
        request: Request<pb::StartSandboxRequest>,
    ) -> Reply<pb::StartSandboxResponse> {
        let session = self.0.start(parse(&request.get_ref().session_id)?).await?;
        let sandbox = Some(session.into());
        Ok(Response::new(pb::StartSandboxResponse { sandbox }))
    }

    async fn watch_pool(&self, _: Request<pb::WatchPoolRequest>) -> Reply<Self::WatchPoolStream> {
        let size = self.0.pool_size().try_into().unwrap_or(u32::MAX);
        let default_runtime = public::Runtime::from(self.0.runtimes.preferred()).into();
        let frames = self.0.watch_pool().map(move |stock| {
            let sandbox = |(session, running): (Session, bool)| pb::Sandbox {
                running,
                ..session.into()
            };
            let sandboxes = stock.into_iter().map(sandbox).collect();
            Ok(pb::WatchPoolResponse {
                size,
                default_runtime,
                sandboxes,
            })
        });
        Ok(Response::new(frames.boxed()))
    }

    async fn claim_sandbox(
        &self,
        request: Request<pb::ClaimSandboxRequest>,
    ) -> Reply<pb::ClaimSandboxResponse> {
        let session = self.0.claim(parse(&request.get_ref().session_id)?).await?;
        let sandbox = Some(session.into());
        Ok(Response::new(pb::ClaimSandboxResponse { sandbox }))
    }

    async fn stop_sandbox(
        &self,
        request: Request<pb::StopSandboxRequest>,
    ) -> Reply<pb::StopSandboxResponse> {
        self.0.stop(parse(&request.get_ref().session_id)?).await?;
        Ok(Response::new(pb::StopSandboxResponse {}))
    }

    async fn remove_sandbox(
        &self,
        request: Request<pb::RemoveSandboxRequest>,
    ) -> Reply<pb::RemoveSandboxResponse> {
        self.0.remove(parse(&request.get_ref().session_id)?).await?;
        Ok(Response::new(pb::RemoveSandboxResponse {}))
    }

    async fn get_sandbox(
        &self,
        request: Request<pb::GetSandboxRequest>,
    ) -> Reply<pb::GetSandboxResponse> {
        let session = self.0.get(parse(&request.get_ref().session_id)?).await?;
        let sandbox = Some(session.into());
        Ok(Response::new(pb::GetSandboxResponse { sandbox }))
    }

    async fn list_sandboxes(
        &self,
        _: Request<pb::ListSandboxesRequest>,
    ) -> Reply<pb::ListSandboxesResponse> {
        let sandboxes = self.0.list().await?.into_iter().map(Into::into).collect();
        Ok(Response::new(pb::ListSandboxesResponse { sandboxes }))
    }

    async fn get_engine(&self, _: Request<pb::GetEngineRequest>) -> Reply<pb::GetEngineResponse> {
        let about = self.0.engine.describe().await?;
        let runtimes = &self.0.runtimes;
        let number = |runtime| i32::from(public::Runtime::from(runtime));
        let engine = Some(public::Engine {
            version: about.version,
            api_version: about.api_version,
            default_runtime: number(runtimes.preferred()),
            runtimes: runtimes.usable().map(number).collect(),
            user_namespace: about.user_namespace,
        });
        Ok(Response::new(pb::GetEngineResponse { engine }))
    }

    async fn resolve_image(
        &self,
        request: Request<pb::ResolveImageRequest>,
    ) -> Reply<pb::ResolveImageResponse> {
        let name = request.into_inner().name;
        let image = self.0.engine.image(&name).await?;
        let id = image.ok_or(Error::UnknownImage(name))?.id;
        Ok(Response::new(pb::ResolveImageResponse { id }))
    }
}

#[tonic::async_trait]
impl CopierService for Api {
    async fn start_copier(
        &self,
        request: Request<pb::StartCopierRequest>,
    ) -> Reply<pb::StartCopierResponse> {
        let request = request.into_inner();
        let id = parse(&request.session_id)?;
        self.0.start_copier(id, request.writable).await?;
        Ok(Response::new(pb::StartCopierResponse {}))
    }

    async fn stop_copier(
        &self,
        request: Request<pb::StopCopierRequest>,
    ) -> Reply<pb::StopCopierResponse> {
        let id = parse(&request.get_ref().session_id)?;
        self.0.stop_copier(id).await?;
        Ok(Response::new(pb::StopCopierResponse {}))
    }
}

fn parse<T: std::str::FromStr<Err = Invalid>>(text: &str) -> Result<T, Error> {
    Ok(text.parse()?)
}

impl From<Session> for pb::Sandbox {
    fn from(session: Session) -> Self {
        let workspace = match session.plan.workspace {
            Workspace::Scratch => public::Workspace::Scratch,
            Workspace::Disk => public::Workspace::Disk,
        };
        let stop_reason = match session.state {
            State::Stopped(reason) => reason.into(),
            _ => public::StopReason::Unspecified,
        };
        let running = session.is_running();
        let (image, pinned) = session.plan.image.map(|i| (i.name, i.id)).unzip();
        Self {
            session_id: session.id.to_string(),
            group: session.group.to_string(),
            running,
            runtime: public::Runtime::from(session.runtime).into(),
            workspace: workspace.into(),
            image: image.unwrap_or_default(),
            image_id: session.image_id.or(pinned).unwrap_or_default(),
            limits: Some(limits_to_proto(session.plan.limits)),
            stop_reason: stop_reason.into(),
        }
    }
}

fn limits_to_proto(limits: Limits) -> public::Limits {
    let duration = |seconds| Some(duration_to_proto(Duration::from_secs(seconds)));
    public::Limits {
        memory_bytes: limits.memory_bytes,
        disk_bytes: limits.disk_bytes,
        millicpus: limits.millicpus,
        processes: limits.processes,
        lifetime: duration(limits.lifetime_seconds),
        idle: duration(limits.idle_seconds),
    }
}

impl From<Runtime> for public::Runtime {
    fn from(runtime: Runtime) -> Self {
        match runtime {
            Runtime::Runc => Self::Runc,
            Runtime::Runsc => Self::Runsc,
        }
    }
}

impl From<Reason> for public::StopReason {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Requested => Self::Requested,
            Reason::OutOfMemory => Self::OutOfMemory,
            Reason::Lifetime => Self::Lifetime,
            Reason::DiskLimit | Reason::DiskFloor => Self::DiskLimit,
            Reason::Revoked => Self::Revoked,
            Reason::Lost => Self::Lost,
        }
    }
}
