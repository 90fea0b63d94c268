//! `TelemetryService`.

use std::time::Duration;

use bulkhead_proto::collector::v1 as collector;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::telemetry_service_server::TelemetryService;
use tonic::Request;

use super::{Api, Reply, optional, reply};
use crate::audit::Steps;
use crate::peers::call;

#[tonic::async_trait]
impl TelemetryService for Api {
    async fn search_traces(
        &self,
        request: Request<pb::SearchTracesRequest>,
    ) -> Reply<pb::SearchTracesResponse> {
        let search = Some(request.into_inner());
        let request = collector::SearchTracesRequest { search };
        let found = call!(self.peers, collector.search_traces(request)).await?;
        reply(pb::SearchTracesResponse {
            traces: found.traces,
            next_page_token: found.next_page_token,
        })
    }

    async fn get_trace(
        &self,
        request: Request<pb::GetTraceRequest>,
    ) -> Reply<pb::GetTraceResponse> {
        let id = request.into_inner().id;
        let request = collector::GetTraceRequest { id };
        let spans = call!(self.peers, collector.get_trace(request)).await?.spans;
        reply(pb::GetTraceResponse { spans })
    }

    async fn get_activity(
        &self,
        request: Request<pb::GetActivityRequest>,
    ) -> Reply<pb::GetActivityResponse> {
        let request = request.into_inner();
        let length = request.step.and_then(|step| Duration::try_from(step).ok());
        let steps = Steps::until_now(length.unwrap_or_default(), request.steps)?;
        let (group, session) = (optional(&request.group)?, optional(&request.session_id)?);
        let activity = self.audit.activity(steps, group, session).await?;
        reply(pb::GetActivityResponse { activity })
    }
}
