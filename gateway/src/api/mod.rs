//! The public services. Each call is parsed here, once, and handed on as typed values.

mod audit;
mod changes;
mod files;
mod json;
mod secrets;
mod sessions;
mod status;
mod telemetry;

use std::str::FromStr;
use std::sync::Arc;

use bulkhead_grants::Invalid;
use bulkhead_proto::PUBLIC_DESCRIPTORS;
use bulkhead_proto::gateway::v1::audit_service_server::AuditServiceServer;
use bulkhead_proto::gateway::v1::change_service_server::ChangeServiceServer;
use bulkhead_proto::gateway::v1::file_service_server::FileServiceServer;
use bulkhead_proto::gateway::v1::secret_service_server::SecretServiceServer;
use bulkhead_proto::gateway::v1::session_service_server::SessionServiceServer;
use bulkhead_proto::gateway::v1::status_service_server::StatusServiceServer;
use bulkhead_proto::gateway::v1::telemetry_service_server::TelemetryServiceServer;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

pub use self::json::error as json_error;
use crate::audit::Audit;
use crate::changes::Changes;
use crate::error::{Error, Result};
use crate::links::Links;
use crate::peers::Peers;
use crate::port::{Caller, PENDING_PATH};
use crate::sessions::Sessions;
use crate::tasks::Tasks;

const MAX_MESSAGE_BYTES: usize = 2 << 20;
const MAX_SMALL_MESSAGE_BYTES: usize = 4096;

pub struct Api {
    pub peers: Arc<Peers>,
    pub tasks: Tasks,
    pub audit: Arc<Audit>,
    pub changes: Arc<Changes>,
    pub sessions: Arc<Sessions>,
    pub links: Arc<Links>,
}

type Reply<T> = Result<Response<T>, Status>;
type Frames<T> = BoxStream<'static, Result<T, Status>>;

pub fn routes(api: Arc<Api>) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(PUBLIC_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    macro_rules! bounded {
        ($server:ident) => {
            $server::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
        };
    }
    let (_reporter, health) = tonic_health::server::health_reporter();
    let router = Routes::new(health.max_decoding_message_size(MAX_SMALL_MESSAGE_BYTES))
        .add_service(
            reflection()
                .build_v1()?
                .max_decoding_message_size(MAX_SMALL_MESSAGE_BYTES),
        )
        .add_service(
            reflection()
                .build_v1alpha()?
                .max_decoding_message_size(MAX_SMALL_MESSAGE_BYTES),
        )
        .add_service(bounded!(AuditServiceServer))
        .add_service(bounded!(ChangeServiceServer))
        .add_service(bounded!(FileServiceServer))
        .add_service(bounded!(SecretServiceServer))
        .add_service(bounded!(SessionServiceServer))
        .add_service(bounded!(StatusServiceServer))
        .add_service(bounded!(TelemetryServiceServer))
        .into_axum_router()
        .route(
            PENDING_PATH,
            axum::routing::get(json::pending).with_state(api),
        );
    Ok(Routes::from(router).prepare())
}

/// Who is calling, and what they ask.
fn open<T>(request: Request<T>) -> Result<(Caller, T)> {
    let (_, mut extensions, message) = request.into_parts();
    let caller = extensions
        .remove()
        .ok_or_else(|| Error::Denied("the call has no token".into()))?;
    Ok((caller, message))
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}

fn stream<T, F: 'static>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
    frame: fn(T) -> F,
) -> Reply<Frames<F>>
where
    T: 'static,
{
    reply(items.map_ok(frame).map_err(Status::from).boxed())
}

fn parse<T: FromStr<Err = Invalid>>(text: &str) -> Result<T> {
    Ok(text.parse()?)
}

/// An empty field is one that was left out.
fn optional<T: FromStr<Err = Invalid>>(text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| parse(text)).transpose()
}

/// An enum's zero value is one that was left out.
fn choice<T: TryFrom<i32>>(field: &str, number: i32) -> Result<Option<T>> {
    let unknown = |_| Error::invalid(format!("`{field}` cannot be {number}; upgrade Bulkhead"));
    (number != 0)
        .then(|| T::try_from(number).map_err(unknown))
        .transpose()
}

fn id_prefix(text: &str) -> Result<Option<String>> {
    if text.len() > 64 || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Error::invalid(format!(
            "{text:?} is not the start of an id: ids are hex digits"
        )));
    }
    Ok((!text.is_empty()).then(|| text.to_ascii_lowercase()))
}
