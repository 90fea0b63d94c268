//! `AuditService`.

use bulkhead_grants::{GroupName, SessionId};
use bulkhead_proto::egress::v1 as egress;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::audit_service_server::AuditService;
use jiff::Timestamp;
use tonic::Request;

use super::{Api, Frames, Reply, optional, reply, stream};
use crate::audit::Filter;
use crate::error::{Error, Result};
use crate::peers::call;

#[tonic::async_trait]
impl AuditService for Api {
    type ReadRecordsStream = Frames<pb::ReadRecordsResponse>;

    async fn read_records(
        &self,
        request: Request<pb::ReadRecordsRequest>,
    ) -> Reply<Self::ReadRecordsStream> {
        let request = request.into_inner();
        if request.follow && request.before_sequence != 0 {
            return Err(Error::invalid("give `follow` or `before_sequence`, not both").into());
        }
        let filter = Filter {
            session: optional(&request.session_id)?,
            group: optional(&request.group)?,
            kind: Some(request.kind).filter(|kind| !kind.is_empty()),
            start: time(request.start_time)?,
            end: time(request.end_time)?,
            after: request.after_sequence,
            before: Some(request.before_sequence).filter(|before| *before != 0),
            last: request.last,
            follow: request.follow,
        };
        self.links.flush().await;
        stream(self.audit.clone().read(filter), |records| {
            pb::ReadRecordsResponse { records }
        })
    }

    async fn verify_chain(
        &self,
        _: Request<pb::VerifyChainRequest>,
    ) -> Reply<pb::VerifyChainResponse> {
        self.links.flush().await;
        reply(self.audit.verify().await?)
    }

    async fn get_usage(
        &self,
        request: Request<pb::GetUsageRequest>,
    ) -> Reply<pb::GetUsageResponse> {
        let pb::GetUsageRequest {
            session_id,
            group,
            start_time,
        } = request.into_inner();
        optional::<SessionId>(&session_id)?;
        optional::<GroupName>(&group)?;
        time(start_time)?;
        let request = egress::GetUsageRequest {
            session_id,
            group,
            start_time,
        };
        let usage = call!(self.peers, proxy.get_usage(request)).await?.usage;
        reply(pb::GetUsageResponse { usage })
    }
}

fn time(time: Option<prost_types::Timestamp>) -> Result<Option<Timestamp>> {
    let out_of_range = || Error::invalid("that time is out of range");
    time.map(|time| bulkhead_proto::time::from_proto(time).ok_or_else(out_of_range))
        .transpose()
}
