//! The ops dashboard: embedded pages, and a JSON API over the gateway's public one.
//!
//! It holds no authority of its own. With no [`Signer`] it only reads. With one it also decides,
//! and then it treats the gateway as the command line does: as a courier that may lie.

mod api;
mod assets;
mod guard;
mod reply;
mod review;
mod server;

use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use bulkhead_grants::Change;

pub use bulkhead_client::Gateway;
pub use guard::LoginKey;
pub use server::serve;

/// An operator's signing key, wherever it is kept.
pub trait Signer: Send + Sync {
    /// An armored SSHSIG over the change's bytes. It must refuse a change that was made for
    /// another deployment. It may block, as it does while a security key waits for a touch.
    fn sign(&self, change: &Change) -> anyhow::Result<String>;
}

pub struct Dashboard {
    pub gateway: Gateway,
    pub login: LoginKey,
    /// The loopback port in the browser's address bar.
    pub port: u16,
    /// Without one, the routes that change anything do not exist.
    pub signer: Option<Arc<dyn Signer>>,
}

impl Dashboard {
    pub fn router(self) -> Router {
        let api = api::router(self.gateway, self.signer)
            .layer(from_fn_with_state(self.login, guard::require_login));
        // The assets are public, since a page has to load before it can send its key.
        assets::router()
            .nest("/api", api)
            .layer(from_fn_with_state(self.port, guard::require_own_origin))
            .layer(axum::middleware::map_response(guard::confine_page))
    }
}
