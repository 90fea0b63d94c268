//! The one place that decides who may call what on the mesh.

use std::task::{Context, Poll};

use futures::future::{BoxFuture, ready};
use http::{Request, Response};
use tonic::Status;
use tonic::body::Body;

use crate::server::Caller;
use crate::{Service, telemetry};

/// Rows of (caller, RPC path). A call that has no row is refused.
pub type AccessTable = &'static [(Service, &'static str)];

pub(crate) const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";

#[derive(Clone)]
pub(crate) struct Access<S> {
    pub(crate) server: Service,
    pub(crate) table: AccessTable,
    pub(crate) inner: S,
}

impl<S> Access<S> {
    fn allows(&self, caller: Service, rpc: &str) -> bool {
        if rpc == HEALTH_CHECK {
            return caller == self.server || caller == Service::Gateway;
        }
        self.table.contains(&(caller, rpc))
    }
}

impl<S> tower::Service<Request<Body>> for Access<S>
where
    S: tower::Service<Request<Body>, Response = Response<Body>>,
    S::Future: Send + 'static,
    S::Error: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let caller = request
            .extensions()
            .get::<Caller>()
            .and_then(|caller| caller.0);
        let rpc = request.uri().path();
        if !caller.is_some_and(|caller| self.allows(caller, rpc)) {
            let caller = caller.map_or("an unknown caller", Service::name);
            tracing::warn!(caller, rpc, "refused a mesh call");
            let refusal = Status::permission_denied(format!("{caller} may not make this call"));
            return Box::pin(ready(Ok(refusal.into_http())));
        }
        let span = telemetry::rpc_span(rpc, request.headers());
        telemetry::adopt_session(&span, request.headers());
        let rpc = rpc.to_owned();
        telemetry::traced(span, &rpc, self.inner.call(request))
    }
}
