//! `KeyvaultService`: parses each request, and hands it to the store.

use std::sync::Arc;

use bulkhead_enforcer::Ledger;
use bulkhead_grants::Invalid;
use bulkhead_proto::keyvault::v1 as pb;
use bulkhead_proto::keyvault::v1::keyvault_service_server::KeyvaultService;
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use crate::error::Error;
use crate::recalls::{RecallStream, Recalls};
use crate::vault::Vault;
use crate::{audit_head, secrets, session_keys};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) vault: Arc<Vault>,
    pub(crate) ledger: Ledger,
    pub(crate) recalls: Arc<Recalls>,
}

#[tonic::async_trait]
impl KeyvaultService for Api {
    async fn create_session_key(
        &self,
        request: Request<pb::CreateSessionKeyRequest>,
    ) -> Reply<pb::CreateSessionKeyResponse> {
        let session = parse(&request.get_ref().session_id)?;
        let key = session_keys::create(&self.vault, session).await?.to_vec();
        Ok(Response::new(pb::CreateSessionKeyResponse { key }))
    }

    async fn get_session_key(
        &self,
        request: Request<pb::GetSessionKeyRequest>,
    ) -> Reply<pb::GetSessionKeyResponse> {
        let session = parse(&request.get_ref().session_id)?;
        let key = session_keys::get(&self.vault, session).await?.to_vec();
        Ok(Response::new(pb::GetSessionKeyResponse { key }))
    }

    async fn destroy_session_key(
        &self,
        request: Request<pb::DestroySessionKeyRequest>,
    ) -> Reply<pb::DestroySessionKeyResponse> {
        let session = parse(&request.get_ref().session_id)?;
        let vault = self.vault.clone();
        to_the_end(async move { session_keys::destroy(&vault, session).await }).await?;
        Ok(Response::new(pb::DestroySessionKeyResponse {}))
    }

    async fn set_secret(
        &self,
        request: Request<pb::SetSecretRequest>,
    ) -> Reply<pb::SetSecretResponse> {
        let (api, signed) = (self.clone(), request.into_inner());
        let secret = to_the_end(async move {
            let (document, signature) = (&signed.document, &signed.signature);
            let stored = secrets::set(&api.vault, &api.ledger, document, signature).await?;
            if stored.changed {
                api.forget_old_values().await?;
            }
            Ok(stored.secret)
        });
        let secret = Some(secret.await?);
        Ok(Response::new(pb::SetSecretResponse { secret }))
    }

    async fn list_secrets(
        &self,
        _: Request<pb::ListSecretsRequest>,
    ) -> Reply<pb::ListSecretsResponse> {
        let secrets = secrets::list(&self.vault).await?;
        Ok(Response::new(pb::ListSecretsResponse { secrets }))
    }

    async fn delete_secret(
        &self,
        request: Request<pb::DeleteSecretRequest>,
    ) -> Reply<pb::DeleteSecretResponse> {
        let (api, name) = (self.clone(), parse(&request.get_ref().name)?);
        to_the_end(async move {
            secrets::delete(&api.vault, name).await?;
            api.forget_old_values().await
        })
        .await?;
        Ok(Response::new(pb::DeleteSecretResponse {}))
    }

    async fn lease_secret(
        &self,
        request: Request<pb::LeaseSecretRequest>,
    ) -> Reply<pb::LeaseSecretResponse> {
        let request = request.get_ref();
        let (grant, origin) = (parse(&request.grant_id)?, parse(&request.origin)?);
        let value = secrets::lease(&self.vault, &self.ledger, grant, origin).await?;
        let value = value.to_vec();
        Ok(Response::new(pb::LeaseSecretResponse { value }))
    }

    type WatchRecallsStream = RecallStream;

    async fn watch_recalls(
        &self,
        request: Request<Streaming<pb::WatchRecallsRequest>>,
    ) -> Reply<RecallStream> {
        Ok(Response::new(self.recalls.watch(request.into_inner())?))
    }

    async fn advance_audit_head(
        &self,
        request: Request<pb::AdvanceAuditHeadRequest>,
    ) -> Reply<pb::AdvanceAuditHeadResponse> {
        let (database, request) = (&self.vault.database, request.into_inner());
        let head = audit_head::advance(database, request.from, &request.record_digests);
        let head = Some(head.await?);
        Ok(Response::new(pb::AdvanceAuditHeadResponse { head }))
    }

    async fn get_audit_head(
        &self,
        _: Request<pb::GetAuditHeadRequest>,
    ) -> Reply<pb::GetAuditHeadResponse> {
        let head = Some(audit_head::get(self.vault.database.readers()).await?);
        Ok(Response::new(pb::GetAuditHeadResponse { head }))
    }
}

impl Api {
    /// Takes replaced and deleted values out of the proxy's memory, and off the disk.
    async fn forget_old_values(&self) -> Result<(), Error> {
        self.recalls.recall().await;
        Ok(self.vault.database.scrub().await?)
    }
}

fn parse<T: std::str::FromStr<Err = Invalid>>(text: &str) -> Result<T, Error> {
    Ok(text.parse()?)
}

/// Runs on a task of its own, so that a caller who hangs up cannot skip a recall or a scrub.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work.in_current_span()).await?
}
