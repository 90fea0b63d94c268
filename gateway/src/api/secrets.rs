//! `SecretService`. The keyvault checks and records all of it.

use bulkhead_grants::SecretName;
use bulkhead_proto::gateway::v1 as pb;
use bulkhead_proto::gateway::v1::secret_service_server::SecretService;
use bulkhead_proto::keyvault::v1 as keyvault;
use tonic::Request;

use super::{Api, Reply, parse, reply};
use crate::peers::call;

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(
        &self,
        request: Request<pb::SetSecretRequest>,
    ) -> Reply<pb::SetSecretResponse> {
        let pb::SetSecretRequest {
            document,
            signature,
        } = request.into_inner();
        let (peers, request) = (
            self.peers.clone(),
            keyvault::SetSecretRequest {
                document,
                signature,
            },
        );
        let set = async move { call!(peers, keyvault.set_secret(request)).await };
        let secret = self.tasks.finish(set).await?.secret;
        reply(pb::SetSecretResponse { secret })
    }

    async fn list_secrets(
        &self,
        _: Request<pb::ListSecretsRequest>,
    ) -> Reply<pb::ListSecretsResponse> {
        let request = keyvault::ListSecretsRequest {};
        let secrets = call!(self.peers, keyvault.list_secrets(request))
            .await?
            .secrets;
        reply(pb::ListSecretsResponse { secrets })
    }

    async fn delete_secret(
        &self,
        request: Request<pb::DeleteSecretRequest>,
    ) -> Reply<pb::DeleteSecretResponse> {
        let name = parse::<SecretName>(&request.get_ref().name)?.to_string();
        let (peers, request) = (self.peers.clone(), keyvault::DeleteSecretRequest { name });
        let delete = async move { call!(peers, keyvault.delete_secret(request)).await };
        self.tasks.finish(delete).await?;
        reply(pb::DeleteSecretResponse {})
    }
}
