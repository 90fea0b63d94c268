//! The page's API. `assets/types.d.ts` describes its replies.

mod audit;
mod changes;
mod decide;
mod sessions;
mod telemetry;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use bulkhead_proto::gateway::v1 as pb;
use serde_json::{Value, json};

use crate::reply::{Error, Reply, Result, words};
use crate::{Gateway, Signer};

/// Rows in one reply.
const PAGE: u32 = 50;
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough to find a security key and touch it.
const DECISION_TIMEOUT: Duration = Duration::from_secs(300);

pub fn router(gateway: Gateway, signer: Option<Arc<dyn Signer>>) -> Router {
    let can_decide = signer.is_some();
    let reads = Router::new()
        .route("/status", get(move |state| status(state, can_decide)))
        .route("/sessions", get(sessions::list))
        .route("/sessions/{id}", get(sessions::show))
        .route("/grants", get(sessions::grants))
        .route("/usage", get(sessions::usage))
        .route("/changes", get(changes::list))
        .route("/changes/{id}", get(changes::show))
        .route("/changes/{id}/requests", get(changes::requests))
        .route("/records", get(audit::list))
        .route("/records/newest", get(audit::newest))
        .route("/records/verify", get(audit::verify))
        .route("/activity", get(telemetry::activity))
        .route("/traces", get(telemetry::search))
        .route("/traces/{id}", get(telemetry::trace))
        .route_layer(from_fn_with_state(READ_TIMEOUT, deadline))
        .with_state(gateway.clone());
    let Some(signer) = signer else {
        return reads;
    };
    let decisions = Router::new()
        .route("/changes/{id}/review", post(decide::review))
        .route("/changes/{id}/approve", post(decide::approve))
        .route("/changes/{id}/reject", post(decide::reject))
        .route("/grants/{id}/revoke", post(decide::revoke))
        .route("/sessions/{id}/stop", post(decide::stop))
        .route_layer(from_fn_with_state(DECISION_TIMEOUT, deadline))
        .with_state(Arc::new(decide::Desk::new(gateway, signer)));
    reads.merge(decisions)
}

async fn deadline(State(limit): State<Duration>, request: Request, next: Next) -> Result<Response> {
    let response = tokio::time::timeout(limit, next.run(request)).await;
    response.map_err(|_| Error::TimedOut)
}

async fn status(State(gateway): State<Gateway>, can_decide: bool) -> Result {
    let status = gateway.status().get_status(pb::GetStatusRequest {}).await?;
    let status = status.into_inner();
    let health = |service: &pb::ServiceHealth| json!({ "name": service.name, "ready": service.ready, "problem": service.problem });
    Ok(Reply(json!({
        "deployment": status.deployment_id,
        "posture": words(status.posture()),
        "version": status.version,
        "operator": status.operator,
        "canDecide": can_decide && status.role() == pb::Role::Operator,
        "runtime": status.engine.as_ref().map(|engine| runtime(engine.default_runtime())),
        "services": status.services.iter().map(health).collect::<Value>(),
    })))
}

fn runtime(runtime: pb::Runtime) -> String {
    match runtime {
        pb::Runtime::Runsc => "gVisor".into(),
        _ => words(runtime),
    }
}
