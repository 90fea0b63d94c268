//! Keeps a window of recent traces, and forwards spans and metrics to any OTLP endpoint.
//!
//! It holds no authority and calls no service. What `api` takes in is cut to size by `admit`, and
//! goes both to the `window` and to `forward`.

mod admit;
mod api;
mod forward;
mod window;

use std::sync::Arc;

use bulkhead_mesh::Service::{EgressProxy, Gateway, Isolator, Keyvault};
use bulkhead_mesh::{AccessTable, Mesh};
use bulkhead_proto::collector::v1::collector_service_server::CollectorServiceServer;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_server::MetricsServiceServer;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::TraceServiceServer;
use tonic::service::Routes;

pub use crate::forward::{BadSetting, Upstream};

const EXPORT_SPANS: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const EXPORT_METRICS: &str = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export";

#[rustfmt::skip]
pub const ACCESS: AccessTable = &[
    (Gateway,     "/bulkhead.collector.v1.CollectorService/SearchTraces"),
    (Gateway,     "/bulkhead.collector.v1.CollectorService/GetTrace"),
    (Gateway,     EXPORT_SPANS),
    (Gateway,     EXPORT_METRICS),
    (Isolator,    EXPORT_SPANS),
    (Isolator,    EXPORT_METRICS),
    (Keyvault,    EXPORT_SPANS),
    (Keyvault,    EXPORT_METRICS),
    (EgressProxy, EXPORT_SPANS),
    (EgressProxy, EXPORT_METRICS),
];

/// Serves the mesh until shutdown. With no `upstream`, it sends nothing anywhere.
pub async fn serve(mesh: Mesh, upstream: Option<Upstream>) -> anyhow::Result<()> {
    let forwarder = upstream.map(|upstream| forward::Forwarder::start(upstream, &mesh.shutdown));
    let api = Arc::new(api::Api::new(forwarder.transpose()?));
    let routes = Routes::new(CollectorServiceServer::from_arc(api.clone()))
        .add_service(TraceServiceServer::from_arc(api.clone()))
        .add_service(MetricsServiceServer::from_arc(api));
    mesh.serve(ACCESS, routes).await
}
