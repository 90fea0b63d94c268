//! The path that every request takes.
//!
//! 1. Parse its target, once.
//! 2. Judge it: as a model call, a request to an approved host, or a CONNECT.
//! 3. Only then look its host up, and pick a grant that allows the address.
//! 4. Reserve its tokens, lease its secret and take one of the grant's uses.
//! 5. Record it. Nothing is sent until that has succeeded.
//! 6. Send it, and stream the reply back, metered and masked.
//!
//! Under a wildcard the look-up is itself a message from the sandbox, so 4 and 5 come before 3.

use std::sync::Arc;
use std::time::Instant;

use bulkhead_enforcer::{Event, Grants, HeldGrant};
use bulkhead_grants::{Api, GrantId, Origin, RequestPath, Rule};
use bulkhead_model::{Call, Spent};
use bytes::Bytes;
use futures::StreamExt;
use http::header::{
    ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, SEC_WEBSOCKET_EXTENSIONS,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;

use crate::audit::Subject;
use crate::budget::Charge;
use crate::connection::Connection;
use crate::content::{self, Body};
use crate::dial::Protocol;
use crate::mask::Masker;
use crate::policy::{Destination, Fitting, HostRequest, Policy};
use crate::refusal::Refusal;
use crate::reply::{self, Metering};
use crate::sessions::{Running, Session};
use crate::target::Target;
use crate::trace::Trace;
use crate::upstream::Outbound;
use crate::{headers, tunnel, websocket};

/// A larger body is inspected off the threads that serve other sessions.
const INLINE_INSPECTION_BYTES: usize = 512 << 10;
const IDENTITY: HeaderValue = HeaderValue::from_static("identity");

type Answer = Result<Response<Body>, Refusal>;

/// One request from a sandbox.
struct Exchange<'a> {
    connection: &'a Connection,
    session: &'a Arc<Session>,
    head: Parts,
    /// Until it is passed on.
    body: Option<Incoming>,
    subject: Subject,
    trace: Trace,
}

pub async fn answer(connection: &Connection, request: Request<Incoming>) -> Response<Body> {
    let (session, (head, body)) = (&connection.session, request.into_parts());
    let subject = Subject {
        method: head.method.clone(),
        origin: connection.inside.clone(),
        path: head.uri.path().to_owned(),
        api: None,
    };
    let trace = Trace::begin(session, connection.inside.as_ref(), &head);
    let mut exchange = Exchange {
        connection,
        session,
        head,
        body: Some(body),
        subject,
        trace,
    };
    let answer = exchange.dispatch().await;
    let response = answer.unwrap_or_else(|refusal| exchange.refuse(refusal));
    exchange.trace.answered(response.status());
    response
}

impl Exchange<'_> {
    async fn dispatch(&mut self) -> Answer {
        // First, so that no verdict or secret grows stale during the wait.
        self.session.pace.take_turn().await;
        match Target::parse(&self.head, self.connection.inside.as_ref())? {
            Target::Model { api, path } => self.call_model(api, None, path).await,
            Target::Connect(origin) => {
                self.subject.origin = Some(origin.clone());
                self.connect(origin).await
            }
            Target::Server { origin, path } => {
                self.subject.origin = Some(origin.clone());
                let grants = self.session.proxy.ledger.grants().await?;
                let policy = self.session.policy(&grants);
                if policy.is_model_server(&origin) {
                    let (api, path) = policy.as_model_call(&origin, &self.head);
                    return self.call_model(api, Some(&origin), path).await;
                }
                self.fetch(policy, &origin, &path).await
            }
        }
    }

    /// `origin` is the server that the sandbox named, if it named one.
    async fn call_model(&mut self, api: Api, origin: Option<&Origin>, path: String) -> Answer {
        let session = self.session;
        self.subject.api = Some(api);
        self.subject.path = without_query(&path);
        if headers::names_websocket(&self.head.headers) {
            let message = "model calls cannot use a WebSocket; use HTTP";
            return Err(Refusal::new(
                StatusCode::UPGRADE_REQUIRED,
                "model_websocket",
                message,
            ));
        }
        // Before the body, so that a session with no grant takes none of the shared memory.
        let grants = session.proxy.ledger.grants().await?;
        session.policy(&grants).judge_api(api, origin)?;
        let body = match &mut self.body {
            Some(body) => session.memory.read(&self.head.headers, body).await?,
            None => Bytes::new(),
        };
        let call = inspect(api, self.head.method.clone(), path, body.clone()).await?;
        self.trace.calls_model(api, &call);

        // Read again, as the sandbox decides how long its body takes.
        let grants = session.proxy.ledger.grants().await?;
        let policy = session.policy(&grants);
        let fitting = policy.judge_call(api, origin, &call, |rule| session.affords(rule, &call))?;
        let (grant, destination, running) = self.route(fitting).await?;
        let Rule::Model(rule) = grant.rule() else {
            return Err(grant_ended());
        };
        let target = call.upstream_path(&rule.base_url);
        self.subject.path = without_query(&target);
        let mut charge = session.reserve(grant.id(), rule, &call).await?;

        let mut headers = headers::for_model(api, &self.head.headers);
        headers.insert(ACCEPT_ENCODING, IDENTITY);
        if !body.is_empty() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        let masker = self
            .add_secret(policy, grant, destination.origin(), &mut headers)
            .await?;
        self.allow(grant, charge.as_mut()).await?;

        let outbound = Outbound {
            method: self.head.method.clone(),
            target,
            headers,
            body: content::full(body),
            newest: Protocol::Http2,
        };
        // If the sandbox hangs up while this waits, the server may still do all that was asked.
        if let Some(charge) = &mut charge {
            charge.due = Some(charge.reserved);
        }
        let sent_at = Instant::now();
        let reply = session
            .pools
            .send(&destination, outbound)
            .await
            .map_err(|failure| {
                if let Some(charge) = &mut charge {
                    charge.due = failure.sent.then_some(Spent {
                        output_tokens: 0,
                        ..charge.reserved
                    });
                }
                failure.refusal
            })?;
        let metering = charge.and_then(|charge| Metering::start(call, charge, sent_at, &reply));
        reply::relay(reply, &self.subject, masker, metering, running, &self.trace)
    }

    async fn fetch(&mut self, policy: Policy<'_>, origin: &Origin, path: &RequestPath) -> Answer {
        let websocket = headers::names_websocket(&self.head.headers);
        let length = self
            .body
            .as_ref()
            .map_or(Some(0), |body| body.size_hint().exact());
        let query = self.head.uri.query().map(str::to_owned);
        let fitting = policy.judge_request(&HostRequest {
            origin,
            method: &self.head.method,
            path,
            query: query.as_deref().unwrap_or_default(),
            has_body: length != Some(0),
            websocket,
        })?;

        let mut headers = headers::for_host(&self.head.headers);
        // The proxy frames the request itself, so that the server cannot read it otherwise.
        if let Some(length) = length.filter(|&length| length > 0 || !self.head.method.is_safe()) {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        if websocket {
            headers::add_websocket(&mut headers);
        }
        let mut early = None;
        if let Some(best) = fitting.by_wildcard() {
            let admitted = self.admit(policy, best, origin, headers.clone()).await?;
            early = Some((best.id(), admitted));
        }
        let (grant, destination, running) = self.route(fitting).await?;
        let (headers, masker) = match early {
            Some((id, admitted)) if id == grant.id() => admitted,
            _ => self.admit(policy, grant, origin, headers).await?,
        };

        // An upload can outlast the reply, and must stay under its grant for as long.
        let uploading = running.clone();
        let body = match self.body.take().filter(|_| length != Some(0)) {
            Some(body) => content::streamed(content::chunks(body).inspect(move |_| _ = &uploading)),
            None => Body::default(),
        };
        let outbound = Outbound {
            method: self.head.method.clone(),
            target: query.map_or(path.as_str().to_owned(), |query| {
                format!("{}?{query}", path.as_str())
            }),
            headers,
            body,
            newest: if websocket {
                Protocol::Http1
            } else {
                Protocol::Http2
            },
        };
        let reply = self.session.pools.send(&destination, outbound).await;
        let mut reply = reply.map_err(|failure| failure.refusal)?;
        if websocket && let Some(response) = reply::accepting_websocket(&reply, &masker) {
            let (sandbox, server) = (self.upgrade()?, hyper::upgrade::on(&mut reply));
            self.connection.then(async move {
                let _running = running;
                websocket::carry(sandbox, server, masker).await;
            });
            return Ok(response);
        }
        reply::relay(reply, &self.subject, masker, None, running, &self.trace)
    }

    /// Without a tunnel grant the proxy answers as the server itself, contacting no one, and each
    /// request inside comes back to [`answer`].
    async fn connect(&mut self, origin: Origin) -> Answer {
        let grants = self.session.proxy.ledger.grants().await?;
        let sandbox = self.upgrade()?;
        match self.session.policy(&grants).judge_tunnel(&origin) {
            Ok(fitting) => {
                let early = fitting.by_wildcard();
                if let Some(best) = early {
                    self.allow(best, None).await?;
                }
                let (grant, destination, running) = self.route(fitting).await?;
                if early.is_none_or(|best| best.id() != grant.id()) {
                    self.allow(grant, None).await?;
                }
                let server = self.session.proxy.dialler.bytes(&destination).await;
                let server = server.map_err(|error| {
                    Refusal::upstream(
                        "upstream_failed",
                        format!("{} cannot be reached: {error}", origin.host),
                    )
                })?;
                self.connection
                    .then(tunnel::carry(sandbox, server, running));
            }
            Err(refusal) if origin.port == tunnel::SSH_PORT => return Err(refusal),
            Err(if_opaque) => {
                let (session, cut) = (self.session.clone(), self.connection.cut.clone());
                self.connection
                    .then(tunnel::intercept(session, cut, sandbox, origin, if_opaque));
            }
        }
        Ok(Response::default())
    }

    /// Picks the grant and the addresses. From here on, the grant's end cuts the connection.
    async fn route<'g>(
        &mut self,
        fitting: Fitting<'g>,
    ) -> Result<(&'g HeldGrant, Destination, Arc<Running>), Refusal> {
        let session = self.session;
        self.subject.origin = Some(fitting.origin().clone());
        let (grant, destination) = session
            .proxy
            .network
            .route(fitting, &session.resolver)
            .await?;
        let running = session.run_under(grant.id(), &self.connection.cut);
        Ok((
            grant,
            destination,
            Arc::new(running.ok_or_else(grant_ended)?),
        ))
    }

    /// The secret comes first, so that a request that cannot have it takes no use.
    async fn admit(
        &mut self,
        policy: Policy<'_>,
        grant: &HeldGrant,
        origin: &Origin,
        mut headers: HeaderMap,
    ) -> Result<(HeaderMap, Masker), Refusal> {
        let masker = self.add_secret(policy, grant, origin, &mut headers).await?;
        self.allow(grant, None).await?;
        Ok((headers, masker))
    }

    /// Adds the grant's secret. The reply is masked of every secret that the session can send to
    /// this origin, as a server may show under one grant what it was sent under another.
    async fn add_secret(
        &mut self,
        policy: Policy<'_>,
        grant: &HeldGrant,
        origin: &Origin,
        headers: &mut HeaderMap,
    ) -> Result<Masker, Refusal> {
        let (leases, mut masker) = (&self.session.proxy.leases, Masker::default());
        if let Some(lease) = leases.get(grant, origin, &self.trace).await? {
            lease.add_to(headers);
            masker.add(lease.spellings.clone());
        }
        for other in policy.others_with_secrets(grant, origin) {
            match leases.get(other, origin, &self.trace).await {
                Ok(Some(lease)) => masker.add(lease.spellings.clone()),
                Err(refusal) if !refusal.is_verdict() => return Err(refusal),
                // What the keyvault will not lend for this origin is not sent there.
                Ok(None) | Err(_) => {}
            }
        }
        if !masker.is_empty() {
            // Compression would hide a secret from the masker, and ranges would slice it.
            headers.insert(ACCEPT_ENCODING, IDENTITY);
            headers.remove(SEC_WEBSOCKET_EXTENSIONS);
            headers::remove_ranges(headers);
        }
        Ok(masker)
    }

    /// The last step before sending: takes a use of a counted grant, and records the request with
    /// the tokens that it has reserved.
    async fn allow(
        &mut self,
        grant: &HeldGrant,
        charge: Option<&mut Charge>,
    ) -> Result<(), Refusal> {
        let (session, id) = (self.session, grant.id());
        session.proxy.journal.ready().await?;
        if grant.grant().uses.is_some() {
            // On a task of its own, so that a hang-up cannot part a use from its record.
            let used = self.trace.link(session.event("grant.used"));
            let spending = spend(session.clone(), id.clone(), used);
            session
                .tasks
                .spawn(spending)
                .await
                .map_err(|_| grant_ended())??;
        }
        let allowed = session.request_event("request.allowed", &self.subject);
        let allowed = self.trace.link(allowed.detail("grant", id));
        match charge {
            Some(charge) => charge.store(allowed, &self.trace)?,
            None => session.proxy.journal.record(allowed)?,
        }
        self.trace.allowed(&self.subject, id);
        Ok(())
    }

    fn refuse(&mut self, refusal: Refusal) -> Response<Body> {
        // Many clients read no answer until they have sent everything.
        if let Some(body) = self.body.take().filter(|body| !body.is_end_stream())
            && !self.head.headers.contains_key(EXPECT)
        {
            tokio::spawn(content::discard(body));
        }
        self.session
            .record_refusal(&self.subject, &refusal, Some(&self.trace));
        refusal.into_response(self.subject.api)
    }

    fn upgrade(&mut self) -> Result<OnUpgrade, Refusal> {
        let upgrade = self.head.extensions.remove();
        upgrade.ok_or_else(|| Refusal::blocked("bad_request", "an upgrade needs HTTP/1.1"))
    }
}

impl Session {
    fn policy<'a>(&'a self, grants: &'a Grants) -> Policy<'a> {
        Policy {
            grants,
            group: &self.group,
            session: &self.id,
        }
    }
}

async fn spend(session: Arc<Session>, grant: GrantId, used: Event) -> Result<(), Refusal> {
    let proxy = &session.proxy;
    let uses = proxy.ledger.spend(&grant, &proxy.outbox, used).await?;
    uses.map(drop).ok_or_else(grant_ended)
}

async fn inspect(
    api: Api,
    method: http::Method,
    path: String,
    body: Bytes,
) -> Result<Call, Refusal> {
    let is_small = body.len() <= INLINE_INSPECTION_BYTES;
    let inspect = move || Call::inspect(api, method.as_str(), &path, &body);
    let call = if is_small {
        inspect()
    } else {
        let inspecting = tokio::task::spawn_blocking(inspect).await;
        inspecting.map_err(|_| Refusal::unavailable("busy", "the call was not inspected; retry"))?
    };
    call.map_err(|why| Refusal::blocked("model_malformed", why))
}

fn without_query(target: &str) -> String {
    target.split('?').next().unwrap_or_default().to_owned()
}

fn grant_ended() -> Refusal {
    Refusal::blocked(
        "grant_ended",
        "the grant for this request has just ended; try again",
    )
}
