//! Secrets borrowed from the keyvault, and kept only while it can recall them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_enforcer::HeldGrant;
use bulkhead_grants::{Api, Auth, GrantId, Origin, Rule};
use bulkhead_mesh::{Channel, Mesh, Service};
use bulkhead_proto::keyvault::v1::keyvault_service_client::KeyvaultServiceClient;
use bulkhead_proto::keyvault::v1::{LeaseSecretRequest, WatchRecallsRequest};
use futures::SinkExt;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use tonic::{Code, Status};
use tracing::Instrument;
use zeroize::Zeroizing;

use crate::mask::Spellings;
use crate::refusal::Refusal;
use crate::trace::Trace;
use crate::{headers, lock};

const LEASE_TIMEOUT: Duration = Duration::from_secs(10);
const LEASE_ATTEMPTS: usize = 4;
const MAX_LEASES: usize = 1024;
const REWATCH_DELAY: Duration = Duration::from_millis(250);

type Keyvault = KeyvaultServiceClient<Channel>;

/// A secret, ready to send and to mask.
pub struct Lease {
    headers: HeaderMap,
    pub spellings: Arc<Spellings>,
}

pub struct Leases {
    keyvault: Keyvault,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    /// Rises each time that the leases are dropped.
    epoch: u64,
    watching: bool,
    leases: HashMap<(GrantId, Origin), Arc<Lease>>,
}

impl Leases {
    pub fn watch(mesh: &Mesh) -> Self {
        let keyvault = Keyvault::new(mesh.connect(Service::Keyvault));
        let cache = Arc::<Mutex<Cache>>::default();
        let watching = keep_watching(keyvault.clone(), cache.clone());
        let (shutdown, last) = (mesh.shutdown.clone(), cache.clone());
        tokio::spawn(async move {
            shutdown.run_until_cancelled(watching).await;
            lock(&last).drop_all(false);
        });
        Self { keyvault, cache }
    }

    /// The secret that this grant adds for this origin, if it adds one.
    pub async fn get(
        &self,
        grant: &HeldGrant,
        origin: &Origin,
        trace: &Trace,
    ) -> Result<Option<Arc<Lease>>, Refusal> {
        if grant.rule().secret_for(origin).is_none() {
            return Ok(None);
        }
        let key = (grant.id().clone(), origin.clone());
        for _ in 0..LEASE_ATTEMPTS {
            let epoch = {
                let cache = lock(&self.cache);
                if let Some(lease) = cache.leases.get(&key) {
                    return Ok(Some(lease.clone()));
                }
                cache.epoch
            };
            let span = trace.adopt(tracing::info_span!(parent: None, "lease secret"));
            // Boxed, so that no request has to carry a whole gRPC call's state.
            let fetching = Box::pin(self.fetch(grant, origin).instrument(span));
            let lease = Arc::new(fetching.await?);
            let mut cache = lock(&self.cache);
            // After a recall in between, this may be the very value that was recalled.
            if cache.epoch != epoch {
                continue;
            }
            if cache.watching {
                if cache.leases.len() >= MAX_LEASES {
                    cache.leases.clear();
                }
                cache.leases.insert(key, lease.clone());
            }
            return Ok(Some(lease));
        }
        Err(unavailable("it keeps recalling the secret"))
    }

    async fn fetch(&self, grant: &HeldGrant, origin: &Origin) -> Result<Lease, Refusal> {
        let mut keyvault = self.keyvault.clone();
        let call = keyvault.lease_secret(LeaseSecretRequest {
            grant_id: grant.id().to_string(),
            origin: origin.to_string(),
        });
        let reply = tokio::time::timeout(LEASE_TIMEOUT, call).await;
        let reply = reply.map_err(|_| unavailable("it does not answer"))?;
        let reply = reply.map_err(|status| match status.code() {
            Code::NotFound | Code::PermissionDenied | Code::FailedPrecondition => {
                Refusal::blocked("secret_refused", status.message())
            }
            _ => unavailable(status.message()),
        })?;
        let secret = Zeroizing::new(reply.into_inner().value);
        Lease::new(grant.rule(), &secret).ok_or_else(|| unavailable("the secret fits no header"))
    }
}

impl Lease {
    fn new(rule: &Rule, secret: &[u8]) -> Option<Self> {
        let printable = |byte: &u8| (b' '..=b'~').contains(byte);
        if secret.is_empty() || !secret.iter().all(printable) {
            return None;
        }
        let (mut added, mut basic_user) = (HeaderMap::new(), None);
        for auth in ways_to_send(rule) {
            let (name, value) = match auth {
                Auth::Bearer => (AUTHORIZATION, headers::sensitive("Bearer ", secret)),
                Auth::Header(name) => (name.parse().ok()?, headers::sensitive("", secret)),
                Auth::Basic(user) => {
                    let token = headers::basic_token(user.as_bytes(), secret);
                    basic_user = Some(user);
                    (
                        AUTHORIZATION,
                        headers::sensitive("Basic ", token.as_bytes()),
                    )
                }
            };
            added.insert(name, value?);
        }
        let spellings = Spellings::of(str::from_utf8(secret).ok()?, basic_user.as_deref());
        Some(Self {
            headers: added,
            spellings: Arc::new(spellings),
        })
    }

    /// Replaces whatever the sandbox put in those headers.
    pub fn add_to(&self, headers: &mut HeaderMap) {
        headers.extend(self.headers.clone());
    }
}

fn ways_to_send(rule: &Rule) -> Vec<Auth> {
    match rule {
        Rule::Egress(rule) => vec![rule.auth.clone()],
        Rule::Model(rule) if rule.api == Api::Anthropic => {
            let mut ways = vec![Auth::Header("x-api-key".to_owned())];
            // Compatible servers differ in which of the two they read.
            if bulkhead_model::provider_api(&rule.base_url.origin().host).is_none() {
                ways.push(Auth::Bearer);
            }
            ways
        }
        _ => vec![Auth::Bearer],
    }
}

impl Cache {
    fn drop_all(&mut self, watching: bool) {
        self.leases.clear();
        self.epoch += 1;
        self.watching = watching;
    }
}

async fn keep_watching(mut keyvault: Keyvault, cache: Arc<Mutex<Cache>>) {
    loop {
        let ended = follow_recalls(&mut keyvault, &cache).await;
        {
            let mut cache = lock(&cache);
            if cache.watching {
                cache.drop_all(false);
                tracing::warn!(?ended, "lost the keyvault, and dropped every lease");
            }
        }
        tokio::time::sleep(REWATCH_DELAY).await;
    }
}

async fn follow_recalls(keyvault: &mut Keyvault, cache: &Mutex<Cache>) -> Result<(), Status> {
    let (mut acknowledge, acknowledgements) = futures::channel::mpsc::channel(1);
    let mut recalls = keyvault.watch_recalls(acknowledgements).await?.into_inner();
    while let Some(message) = recalls.message().await? {
        lock(cache).drop_all(true);
        let recall = message.recall;
        if acknowledge
            .send(WatchRecallsRequest { recall })
            .await
            .is_err()
        {
            break;
        }
    }
    Ok(())
}

fn unavailable(why: &str) -> Refusal {
    let message = format!("the keyvault lent no secret ({why}); check it with `bulkhead doctor`");
    Refusal::unavailable("keyvault_unavailable", message)
}
