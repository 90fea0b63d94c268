//! The public API: sessions, changes, queues and the audit log.
//!
//! A call enters through `port`, which authenticates it, and `api`, which parses it. `sessions`,
//! `changes` and `audit` do the work, each standing on the next. `links` keeps the three enforcers
//! in step with the record, and brings their events in.

mod api;
mod audit;
mod changes;
mod error;
mod links;
mod metrics;
mod page;
mod peers;
mod port;
mod sessions;
mod settings;
mod store;
mod tasks;

use std::sync::Arc;

use anyhow::Result;
use bulkhead_mesh::{AccessTable, Mesh};
use tokio::net::TcpListener;
use tonic::service::Routes;

pub use crate::port::PUBLIC_ACCESS;
pub use crate::settings::Settings;

/// No service may call the gateway. Its mesh socket serves only its own health check.
pub const ACCESS: AccessTable = &[];

/// Serves the public API on `listener` until shutdown.
pub async fn serve(mesh: Mesh, settings: Settings, listener: TcpListener) -> Result<()> {
    let _stop_on_failure = mesh.shutdown.clone().drop_guard();
    let tls = port::tls(&mesh, &settings)?;
    let tasks = tasks::Tasks::new(mesh.shutdown.clone());
    let peers = peers::Peers::new(&mesh);
    let store = store::Store::open(&mesh).await?;

    let audit = audit::Audit::start(&store, &peers, &tasks, settings.audit_max_records);
    let changes = changes::Changes::start(&mesh, &store, &peers, &tasks).await?;
    let sessions = sessions::Sessions::start(&mesh, &store, &peers, &tasks, &changes).await?;
    let links = links::Links::start(&store, &peers, &tasks, &changes, &sessions);
    tasks.background(metrics::keep_gauges(store.clone()));

    let routes = api::routes(Arc::new(api::Api {
        peers,
        tasks: tasks.clone(),
        audit,
        changes,
        sessions,
        links,
    }))?;
    tokio::try_join!(
        port::serve(&mesh, &tasks, listener, tls, routes),
        mesh.serve(ACCESS, Routes::default()),
    )?;
    tasks.drain().await;
    Ok(())
}
