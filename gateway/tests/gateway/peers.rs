//! The gateway's three peers. Each has the real ledger and outbox, and for the rest of its
//! service keeps books in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_enforcer::{Enforcer, Ledger, Outbox};
use bulkhead_grants::SessionId;
use bulkhead_mesh::{Database, Layout, Mesh, Service};
use bulkhead_proto::gateway::v1::{Limits, StopReason};
use bulkhead_proto::{egress::v1 as egress, isolator::v1 as isolator, keyvault::v1 as keyvault};
use futures::StreamExt;
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::guest::Guest;

#[derive(Default)]
pub struct Books(Mutex<Entries>);

#[derive(Default)]
pub struct Entries {
    pub sandboxes: BTreeMap<String, isolator::Sandbox>,
    pub guests: BTreeMap<String, (Guest, AbortOnDropHandle<()>)>,
    pub pool: watch::Sender<Vec<isolator::Sandbox>>,
    pub claimed_sandboxes_die: bool,
    pub idle_seconds: Option<i64>,
    pub refuses_to_start: bool,
    pub starts_no_guest: bool,
    pub keys: BTreeMap<String, Vec<u8>>,
    pub secrets_set: usize,
    pub audit_head: (u64, [u8; 32]),
    pub open_sessions: BTreeSet<String>,
    pub announced: Vec<String>,
}

impl Books {
    pub fn open(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap()
    }
}

impl Entries {
    pub fn end_sandbox(&mut self, id: &str, reason: StopReason) {
        self.guests.remove(id);
        if let Some(sandbox) = self.sandboxes.get_mut(id) {
            sandbox.running = false;
            sandbox.set_stop_reason(reason);
        }
    }

    pub fn has_no_session(&self) -> bool {
        self.sandboxes.is_empty() && self.keys.is_empty() && self.open_sessions.is_empty()
    }
}

pub async fn serve(mesh: Mesh, books: Arc<Books>) -> (Outbox, JoinHandle<anyhow::Result<()>>) {
    let database = Database::open(&mesh.layout.state(mesh.service))
        .await
        .unwrap();
    let ledger = Ledger::open(&mesh, &database).await.unwrap();
    let outbox = Outbox::open(&database).await.unwrap();
    let routes = Routes::new(Enforcer::server(&mesh, ledger, outbox.clone(), || {
        ready(Ok(()))
    }));

    let (package, serve): (_, fn(Peer) -> Peer) = match mesh.service {
        Service::Isolator => ("bulkhead.isolator.v1", serve_isolator),
        Service::Keyvault => ("bulkhead.keyvault.v1", serve_keyvault),
        _ => ("bulkhead.egress.v1", serve_proxy),
    };
    let paths = [package, "bulkhead.enforcer.v1"]
        .map(bulkhead_proto::rpc_paths)
        .concat();
    let paths: Vec<&str> = paths.into_iter().map(|path| &*path.leak()).collect();
    let table = paths
        .iter()
        .map(|path| (Service::Gateway, *path))
        .collect::<Vec<_>>()
        .leak();
    let (router, layout) = (routes.into_axum_router(), mesh.layout.clone());
    let routes = serve(Peer {
        router,
        paths,
        books,
        layout,
    })
    .streaming_the_pool(mesh.shutdown.clone())
    .router
    .into();
    (
        outbox,
        tokio::spawn(async move { mesh.serve(table, routes).await }),
    )
}

struct Peer {
    router: axum::Router,
    paths: Vec<&'static str>,
    books: Arc<Books>,
    layout: Layout,
}

impl Peer {
    fn on<Q, A>(
        mut self,
        rpc: &str,
        answer: fn(&mut Entries, &Layout, Q) -> Result<A, Status>,
    ) -> Self
    where
        Q: prost::Message + Default + 'static,
        A: prost::Message + 'static,
    {
        let path = self
            .paths
            .iter()
            .find(|path| path.ends_with(&format!("/{rpc}")))
            .unwrap();
        let (books, layout) = (self.books.clone(), self.layout.clone());
        let service = tower::service_fn(move |request: Request<Q>| {
            ready(answer(&mut books.open(), &layout, request.into_inner()).map(Response::new))
        });
        let handler = async move |request: axum::extract::Request| {
            let codec = tonic_prost::ProstCodec::<A, Q>::default();
            tonic::server::Grpc::new(codec)
                .unary(service, request)
                .await
        };
        self.router = self.router.route(path, axum::routing::post(handler));
        self
    }

    /// The list never drops a claimed sandbox by itself, like one that is late.
    fn streaming_the_pool(mut self, shutdown: CancellationToken) -> Self {
        let books = self.books.clone();
        let service = tower::service_fn(move |_: Request<()>| {
            let mut pool = books.open().pool.subscribe();
            let lists = async_stream::stream! {
                loop {
                    let sandboxes = pool.borrow_and_update().clone();
                    yield Ok(isolator::WatchPoolResponse { sandboxes, ..Default::default() });
                    let _ = pool.changed().await;
                }
            };
            ready(Ok(Response::new(
                lists.take_until(shutdown.clone().cancelled_owned()),
            )))
        });
        let handler = async move |request: axum::extract::Request| {
            let codec = tonic_prost::ProstCodec::<isolator::WatchPoolResponse, ()>::default();
            tonic::server::Grpc::new(codec)
                .server_streaming(service, request)
                .await
        };
        let path = "/bulkhead.isolator.v1.IsolatorService/WatchPool";
        self.router = self.router.route(path, axum::routing::post(handler));
        self
    }
}

fn serve_isolator(peer: Peer) -> Peer {
    use isolator::*;
    peer.on("GetEngine", |_, _, ()| Ok(GetEngineResponse::default()))
        .on(
            "CreateSandbox",
            |books, layout, request: CreateSandboxRequest| {
                let session_id = SessionId::generate().to_string();
                std::fs::create_dir(layout.control().join(&session_id))?;
                let sandbox = Sandbox {
                    session_id,
                    group: request.group,
                    ..Default::default()
                };
                books
                    .sandboxes
                    .insert(sandbox.session_id.clone(), sandbox.clone());
                Ok(CreateSandboxResponse {
                    sandbox: Some(sandbox),
                })
            },
        )
        .on(
            "StartSandbox",
            |books, layout, StartSandboxRequest { session_id }| {
                if books.refuses_to_start {
                    return Err(Status::not_found("the image is gone; build it again"));
                }
                if !books.starts_no_guest {
                    books
                        .guests
                        .insert(session_id.clone(), Guest::start(layout, &session_id));
                }
                let idle = books
                    .idle_seconds
                    .map(|seconds| prost_types::Duration { seconds, nanos: 0 });
                let sandbox = books.sandboxes.get_mut(&session_id).unwrap();
                sandbox.running = true;
                sandbox.limits = Some(Limits {
                    idle,
                    ..Default::default()
                });
                Ok(StartSandboxResponse {
                    sandbox: Some(sandbox.clone()),
                })
            },
        )
        .on(
            "ClaimSandbox",
            |books, _, ClaimSandboxRequest { session_id }| {
                let pool = books.pool.borrow().clone();
                let sandbox = pool.into_iter().find(|it| it.session_id == session_id);
                if books.sandboxes.contains_key(&session_id)
                    || !books.guests.contains_key(&session_id)
                {
                    return Err(Status::failed_precondition("it cannot be claimed"));
                }
                books
                    .sandboxes
                    .insert(session_id.clone(), sandbox.clone().unwrap());
                if books.claimed_sandboxes_die {
                    books.end_sandbox(&session_id, StopReason::Lost);
                }
                Ok(ClaimSandboxResponse { sandbox })
            },
        )
        .on(
            "StopSandbox",
            |books, _, StopSandboxRequest { session_id }| {
                books.end_sandbox(&session_id, StopReason::Requested);
                Ok(())
            },
        )
        .on(
            "RemoveSandbox",
            |books, _, RemoveSandboxRequest { session_id }| {
                books.guests.remove(&session_id);
                books.sandboxes.remove(&session_id);
                Ok(())
            },
        )
        .on(
            "GetSandbox",
            |books, _, GetSandboxRequest { session_id }| {
                let sandbox = books
                    .sandboxes
                    .get(&session_id)
                    .ok_or(Status::not_found("gone"))?;
                Ok(GetSandboxResponse {
                    sandbox: Some(sandbox.clone()),
                })
            },
        )
        .on("ListSandboxes", |books, _, ()| {
            let sandboxes = books.sandboxes.values().cloned().collect();
            Ok(ListSandboxesResponse { sandboxes })
        })
}

fn serve_keyvault(peer: Peer) -> Peer {
    use keyvault::*;
    fn head(books: &Entries) -> Option<AuditHead> {
        let (sequence, hash) = books.audit_head;
        Some(AuditHead {
            sequence,
            hash: hash.to_vec(),
        })
    }
    peer.on("GetAuditHead", |books, _, ()| {
        Ok(GetAuditHeadResponse { head: head(books) })
    })
    .on(
        "AdvanceAuditHead",
        |books, _, request: AdvanceAuditHeadRequest| {
            if request.from != head(books) {
                return Err(Status::failed_precondition("that is not the head"));
            }
            for digest in request.record_digests {
                let (sequence, hash) = books.audit_head;
                books.audit_head = (
                    sequence + 1,
                    Sha256::digest([&hash[..], &digest].concat()).into(),
                );
            }
            Ok(AdvanceAuditHeadResponse { head: head(books) })
        },
    )
    .on(
        "CreateSessionKey",
        |books, _, CreateSessionKeyRequest { session_id }| {
            let key = bulkhead_grants::random::<32>().to_vec();
            books.keys.insert(session_id, key.clone());
            Ok(CreateSessionKeyResponse { key })
        },
    )
    .on(
        "GetSessionKey",
        |books, _, GetSessionKeyRequest { session_id }| {
            let key = books
                .keys
                .get(&session_id)
                .ok_or(Status::not_found("no key"))?
                .clone();
            Ok(GetSessionKeyResponse { key })
        },
    )
    .on(
        "DestroySessionKey",
        |books, _, DestroySessionKeyRequest { session_id }| {
            books.keys.remove(&session_id);
            Ok(())
        },
    )
    .on("SetSecret", |books, _, ()| {
        books.secrets_set += 1;
        Ok(())
    })
}

fn serve_proxy(peer: Peer) -> Peer {
    use egress::*;
    peer.on("OpenSession", |books, _, request: OpenSessionRequest| {
        books.open_sessions.insert(request.session_id);
        Ok(())
    })
    .on(
        "CloseSession",
        |books, _, CloseSessionRequest { session_id }| {
            books.open_sessions.remove(&session_id);
            Ok(())
        },
    )
    .on(
        "AnnounceChange",
        |books, _, request: AnnounceChangeRequest| {
            books.announced.push(request.change_id);
            Ok(())
        },
    )
}
