//! `EgressService`: what the gateway asks of the proxy.

use std::io;
use std::sync::Arc;

use bulkhead_grants::{GroupName, Invalid, Kind, SessionId};
use bulkhead_proto::egress::v1 as pb;
use bulkhead_proto::egress::v1::egress_service_server::EgressService;
use tonic::{Request, Response, Status};

use crate::journal::JournalError;
use crate::{Proxy, usage};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("this session is already open for another group")]
    OtherGroup,
    #[error("the session's egress socket cannot be made ({0}); start a new session")]
    Listen(io::Error),
    #[error("the egress proxy's database cannot be used; check the free disk space")]
    Storage(#[from] sqlx::Error),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error("too many changes were announced this minute; see `bulkhead change pending`")]
    WebhookBusy,
    #[error("the webhook {0}; check `webhook_url` in proxy.toml")]
    Webhook(String),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::OtherGroup | Error::Listen(_) => Self::failed_precondition(message),
            Error::WebhookBusy => Self::resource_exhausted(message),
            Error::Storage(_) | Error::Journal(_) | Error::Webhook(_) => {
                tracing::warn!(?error, "{message}");
                Self::unavailable(message)
            }
        }
    }
}

pub struct Api(pub Arc<Proxy>);

#[tonic::async_trait]
impl EgressService for Api {
    async fn open_session(
        &self,
        request: Request<pb::OpenSessionRequest>,
    ) -> Result<Response<pb::OpenSessionResponse>, Status> {
        let request = request.get_ref();
        let (id, group) = (parse(&request.session_id)?, parse(&request.group)?);
        self.0.open_session(id, group).await?;
        Ok(Response::new(pb::OpenSessionResponse {
            ca_certificate_pem: self.0.authority.certificate_pem().to_owned(),
        }))
    }

    async fn close_session(
        &self,
        request: Request<pb::CloseSessionRequest>,
    ) -> Result<Response<pb::CloseSessionResponse>, Status> {
        let id = parse(&request.get_ref().session_id)?;
        self.0.close_session(&id).await?;
        Ok(Response::new(pb::CloseSessionResponse {}))
    }

    async fn get_usage(
        &self,
        request: Request<pb::GetUsageRequest>,
    ) -> Result<Response<pb::GetUsageResponse>, Status> {
        let request = request.get_ref();
        let session: Option<SessionId> = parse_filter(&request.session_id)?;
        let group: Option<GroupName> = parse_filter(&request.group)?;
        let first_day = request
            .start_time
            .map_or(0, |time| usage::day(time.seconds));
        self.0.journal.fold().await.map_err(Error::from)?;
        let usage = usage::report(&self.0.database, session, group, first_day).await;
        let usage = usage.map_err(Error::from)?;
        Ok(Response::new(pb::GetUsageResponse { usage }))
    }

    async fn announce_change(
        &self,
        request: Request<pb::AnnounceChangeRequest>,
    ) -> Result<Response<pb::AnnounceChangeResponse>, Status> {
        let request = request.get_ref();
        let (change, group) = (parse(&request.change_id)?, parse(&request.group)?);
        let kinds = request.kinds.iter().map(|kind| parse::<Kind>(kind));
        let kinds = kinds.collect::<Result<_, _>>()?;
        self.0.announce(&change, &group, &kinds).await?;
        Ok(Response::new(pb::AnnounceChangeResponse {}))
    }
}

fn parse<T: std::str::FromStr<Err = Invalid>>(text: &str) -> Result<T, Error> {
    Ok(text.parse()?)
}

fn parse_filter<T: std::str::FromStr<Err = Invalid>>(text: &str) -> Result<Option<T>, Error> {
    (!text.is_empty()).then(|| parse(text)).transpose()
}
