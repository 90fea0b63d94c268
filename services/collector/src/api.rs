//! OTLP from every service, and `CollectorService` for the gateway.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bulkhead_mesh::Service;
use bulkhead_proto::collector::v1 as pb;
use bulkhead_proto::collector::v1::collector_service_server::CollectorService;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_server::MetricsService;
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::TraceService;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use tonic::{Request, Response, Status};

use crate::admit;
use crate::forward::Forwarder;
use crate::window::{Query, TraceId, Window};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the caller has no name on the mesh")]
    Anonymous,
    #[error("a trace's id is 32 hex digits")]
    BadId,
    #[error("that page token is not from this list; start again without one")]
    BadToken,
    #[error("that is longer than anything a span holds; search for part of it")]
    LongSearch,
    #[error("that trace is not among the recent ones that the collector keeps")]
    NoTrace,
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Anonymous => Self::permission_denied(message),
            Error::BadId | Error::BadToken | Error::LongSearch => Self::invalid_argument(message),
            Error::NoTrace => Self::not_found(message),
        }
    }
}

pub struct Api {
    window: Mutex<Window>,
    forwarder: Option<Forwarder>,
}

impl Api {
    pub fn new(forwarder: Option<Forwarder>) -> Self {
        let window = Mutex::default();
        Self { window, forwarder }
    }

    fn window(&self) -> MutexGuard<'_, Window> {
        self.window.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[tonic::async_trait]
impl TraceService for Api {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let service = sender(&request)?;
        let spans = admit::spans(request.into_inner());
        self.window().extend(service, &spans);
        if let Some(forwarder) = &self.forwarder {
            forwarder.spans(&admit::spans_from(service, spans));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Api {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        let service = sender(&request)?;
        if let Some(forwarder) = &self.forwarder {
            forwarder.metrics(&admit::metrics_from(service, request.into_inner()));
        }
        Ok(Response::new(ExportMetricsServiceResponse::default()))
    }
}

#[tonic::async_trait]
impl CollectorService for Api {
    async fn search_traces(
        &self,
        request: Request<pb::SearchTracesRequest>,
    ) -> Result<Response<pb::SearchTracesResponse>, Status> {
        let query = Query::parse(request.into_inner().search.unwrap_or_default())?;
        Ok(Response::new(self.window().search(&query)))
    }

    async fn get_trace(
        &self,
        request: Request<pb::GetTraceRequest>,
    ) -> Result<Response<pb::GetTraceResponse>, Status> {
        let mut id = TraceId::default();
        hex::decode_to_slice(&request.get_ref().id, &mut id).map_err(|_| Error::BadId)?;
        let spans = self.window().spans(&id).ok_or(Error::NoTrace)?;
        Ok(Response::new(pb::GetTraceResponse { spans }))
    }
}

/// The name in the caller's certificate, whatever its message claims.
fn sender<T>(request: &Request<T>) -> Result<Service, Error> {
    bulkhead_mesh::caller(request).ok_or(Error::Anonymous)
}
