//! Reflection for a caller with no token: it describes the health service, and nothing else.
//! Without it, `grpcurl` could not make the one call that is open to all.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::{Request, Response, Status, Streaming};
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tonic_reflection::pb::v1::server_reflection_server::{
    ServerReflection, ServerReflectionServer,
};
use tonic_reflection::pb::v1::{
    FileDescriptorResponse, ServerReflectionRequest, ServerReflectionResponse,
};

use super::access::no_token;

pub const PATH: &str = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
const MAX_REQUEST_BYTES: usize = 1024;

pub struct HealthReflection;

pub fn service() -> ServerReflectionServer<HealthReflection> {
    ServerReflectionServer::new(HealthReflection).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl ServerReflection for HealthReflection {
    type ServerReflectionInfoStream = BoxStream<'static, Result<ServerReflectionResponse, Status>>;

    async fn server_reflection_info(
        &self,
        request: Request<Streaming<ServerReflectionRequest>>,
    ) -> Result<Response<Self::ServerReflectionInfoStream>, Status> {
        let mut questions = request.into_inner();
        let first = answer(questions.message().await?.unwrap_or_default())?;
        let rest = questions.and_then(|question| async { answer(question) });
        Ok(Response::new(
            futures::stream::iter([Ok(first)]).chain(rest).boxed(),
        ))
    }
}

fn answer(question: ServerReflectionRequest) -> Result<ServerReflectionResponse, Status> {
    let message_response = match &question.message_request {
        Some(MessageRequest::FileContainingSymbol(symbol))
            if symbol.starts_with("grpc.health.v1.") =>
        {
            let health = FileDescriptorSet::decode(tonic_health::pb::FILE_DESCRIPTOR_SET);
            let files = health
                .map_err(|_| Status::internal("the health descriptors are damaged"))?
                .file;
            let file_descriptor_proto = files.iter().map(Message::encode_to_vec).collect();
            MessageResponse::FileDescriptorResponse(FileDescriptorResponse {
                file_descriptor_proto,
            })
        }
        // grpcurl asks this of each message type.
        Some(MessageRequest::AllExtensionNumbersOfType(name))
            if name.starts_with("grpc.health.v1.") =>
        {
            MessageResponse::AllExtensionNumbersResponse(Default::default())
        }
        _ => return Err(no_token()),
    };
    Ok(ServerReflectionResponse {
        valid_host: question.host.clone(),
        original_request: Some(question),
        message_response: Some(message_response),
    })
}
