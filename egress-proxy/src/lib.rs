//! The only way out of a sandbox: model calls and approved hosts.
//!
//! Each open session has a Unix socket, and the socket is its identity. `request.rs` holds the
//! path that every request takes; start there.

mod address;
mod api;
mod audit;
mod authority;
mod budget;
mod connection;
mod content;
mod dial;
mod headers;
mod journal;
mod leases;
mod mask;
mod pace;
mod policy;
mod refusal;
mod reply;
mod report;
mod request;
mod resolver;
mod sessions;
mod settings;
mod stall;
mod target;
mod trace;
mod tunnel;
mod upstream;
mod usage;
mod webhook;
mod websocket;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bulkhead_enforcer::{Enforcer, Ledger, Outbox};
use bulkhead_mesh::Service::Gateway;
use bulkhead_mesh::{AccessTable, Database, Mesh};
use bulkhead_proto::egress::v1::egress_service_server::EgressServiceServer;
use futures::FutureExt;
use tonic::service::Routes;

pub use address::OwnPorts;

#[rustfmt::skip]
pub const ACCESS: AccessTable = &[
    (Gateway, "/bulkhead.egress.v1.EgressService/OpenSession"),
    (Gateway, "/bulkhead.egress.v1.EgressService/CloseSession"),
    (Gateway, "/bulkhead.egress.v1.EgressService/GetUsage"),
    (Gateway, "/bulkhead.egress.v1.EgressService/AnnounceChange"),
    (Gateway, "/bulkhead.enforcer.v1.EnforcerService/Apply"),
    (Gateway, "/bulkhead.enforcer.v1.EnforcerService/ListActiveGrants"),
    (Gateway, "/bulkhead.enforcer.v1.EnforcerService/DrainOutbox"),
];

/// What all sessions share.
struct Proxy {
    mesh: Mesh,
    database: Database,
    ledger: Ledger,
    outbox: Outbox,
    authority: authority::Authority,
    budgets: budget::Budgets,
    dialler: Arc<dial::Dialler>,
    journal: journal::Journal,
    leases: leases::Leases,
    memory: content::SharedMemory,
    network: policy::Network,
    reports: report::Reports,
    sessions: sessions::Sessions,
    webhook: webhook::Webhook,
}

/// Serves the mesh and every open session until shutdown.
pub async fn serve(mesh: Mesh, own_ports: OwnPorts) -> anyhow::Result<()> {
    let settings = settings::Settings::load(&mesh.layout.config(mesh.service))?;
    let state = mesh.layout.state(mesh.service);
    let database = Database::open(&state).await?;
    database.migrate("proxy", sqlx::migrate!()).await?;
    let outbox = Outbox::open(&database).await?;
    // Before any usage is read.
    let journal = journal::Journal::open(&state, &database, &outbox).await?;
    let proxy = Arc::new(Proxy {
        ledger: Ledger::open(&mesh, &database).await?,
        outbox: outbox.clone(),
        authority: authority::Authority::open(&state)?,
        budgets: budget::Budgets::load(&database).await?,
        dialler: Arc::new(dial::Dialler::new(settings.roots.clone())?),
        journal: journal.clone(),
        leases: leases::Leases::watch(&mesh),
        memory: content::SharedMemory::default(),
        reports: report::Reports::start(),
        sessions: sessions::Sessions::default(),
        webhook: webhook::Webhook::new(settings.webhook.clone()),
        network: policy::Network::new(settings, own_ports, &mesh.layout)?,
        database,
        mesh,
    });
    proxy.reopen_sessions().await?;

    let acting = proxy.clone();
    let act = move || {
        acting.cut_ended_work();
        std::future::ready(Ok(()))
    };
    // If this fails, the gateway still gets what is in the outbox.
    let flush = move || journal.fold().map(drop);
    let enforcer =
        Enforcer::server_with_flush(&proxy.mesh, proxy.ledger.clone(), outbox, act, flush);
    let routes =
        Routes::new(EgressServiceServer::new(api::Api(proxy.clone()))).add_service(enforcer);
    let served = tokio::select! {
        served = proxy.mesh.serve(ACCESS, routes) => served,
        () = proxy.follow_ledger() => Ok(()),
        () = proxy.journal.keep_folding() => Ok(()),
    };
    proxy.drain_sessions().await;
    // If this fails, the next start does it.
    let _ = proxy.journal.fold().await;
    served
}

/// No critical section here can leave its value half changed, so a panic elsewhere poisons nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
