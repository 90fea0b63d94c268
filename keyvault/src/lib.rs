//! The keyvault: the only holder of the master key, under which it seals secrets and session keys.
//! It also keeps the audit chain's head. It handles keys, never messages.

mod api;
mod audit_head;
mod error;
pub mod host;
mod key_file;
mod master_key;
mod recalls;
mod secrets;
mod session_keys;
mod unseal;
mod vault;

use std::sync::Arc;

use bulkhead_enforcer::{Enforcer, Ledger};
use bulkhead_mesh::Service::{EgressProxy, Gateway};
use bulkhead_mesh::{AccessTable, Mesh};
use bulkhead_proto::keyvault::v1::keyvault_service_server::KeyvaultServiceServer;
use tonic::service::Routes;

use crate::api::Api;
use crate::key_file::KeyFile;
use crate::recalls::Recalls;
use crate::vault::{StateLock, Vault};

const MAX_REQUEST_BYTES: usize = 4 << 20;

#[rustfmt::skip]
pub const ACCESS: AccessTable = &[
    (Gateway,     "/bulkhead.enforcer.v1.EnforcerService/Apply"),
    (Gateway,     "/bulkhead.enforcer.v1.EnforcerService/ListActiveGrants"),
    (Gateway,     "/bulkhead.enforcer.v1.EnforcerService/DrainOutbox"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/CreateSessionKey"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/GetSessionKey"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/DestroySessionKey"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/SetSecret"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/ListSecrets"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/DeleteSecret"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/AdvanceAuditHead"),
    (Gateway,     "/bulkhead.keyvault.v1.KeyvaultService/GetAuditHead"),
    (EgressProxy, "/bulkhead.keyvault.v1.KeyvaultService/LeaseSecret"),
    (EgressProxy, "/bulkhead.keyvault.v1.KeyvaultService/WatchRecalls"),
];

pub async fn serve(mesh: Mesh) -> anyhow::Result<()> {
    let lock = StateLock::take(&mesh.layout)?;
    let vault = Arc::new(Vault::open(&mesh.layout, &lock).await?);
    if KeyFile::current(&mesh.layout).has_passphrase()? {
        tracing::warn!("{}", error::Error::Sealed);
    } else {
        vault.unlock(None).await?;
    }

    let ledger = Ledger::open(&mesh, &vault.database).await?;
    let recalls = Recalls::start(&ledger, mesh.shutdown.clone());
    let enforcer = Enforcer::server(&mesh, ledger.clone(), vault.outbox.clone(), {
        let recalls = recalls.clone();
        move || {
            let recalls = recalls.clone();
            async move {
                recalls.follow_grants().await;
                Ok(())
            }
        }
    });
    let api = KeyvaultServiceServer::new(Api {
        vault: vault.clone(),
        ledger,
        recalls,
    });
    let routes = Routes::new(api.max_decoding_message_size(MAX_REQUEST_BYTES));

    let host_socket = unseal::Listener::bind(&mesh.layout)?;
    tokio::select! {
        result = mesh.serve(ACCESS, routes.add_service(enforcer)) => result,
        never = host_socket.serve(&vault) => match never {},
    }
}
