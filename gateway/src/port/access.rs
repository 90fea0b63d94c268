//! The one layer that authenticates public calls and holds them to the table.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bulkhead_grants::operators::{Operators, Role};
use bulkhead_grants::{Invalid, OperatorName, text};
use bulkhead_mesh::{Mesh, telemetry};
use futures::future::{BoxFuture, FutureExt, TryFutureExt, pending, ready};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, Request, Response};
use hyper::body::Incoming;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use tracing::Span;

use super::{body, health_reflection, table};
use crate::tasks::Tasks;

/// How soon the open streams of a revoked token end.
const TOKEN_CHECK: Duration = Duration::from_secs(1);
/// How long replies may go on once a shutdown has begun.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

/// Whose token came with a call. Only [`Access`] makes one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Caller {
    pub name: OperatorName,
    pub role: Role,
}

/// The operators file, as it was when last read.
pub struct Tokens {
    trust_dir: PathBuf,
    operators: watch::Sender<Result<Operators, Invalid>>,
    shutdown: CancellationToken,
}

/// Guards one connection.
#[derive(Clone)]
pub struct Access<S> {
    tokens: Arc<Tokens>,
    has_shown_token: Arc<AtomicBool>,
    inner: S,
}

impl<S> Access<S> {
    pub fn new(tokens: Arc<Tokens>, inner: S) -> Self {
        Self {
            tokens,
            has_shown_token: Arc::default(),
            inner,
        }
    }

    /// Completes if no call has shown a token by then, so that strangers cannot hold connections.
    pub fn stays_anonymous_for(&self, time: Duration) -> impl Future<Output = ()> + use<S> {
        let has_shown_token = self.has_shown_token.clone();
        async move {
            tokio::time::sleep(time).await;
            if has_shown_token.load(Ordering::Relaxed) {
                pending().await
            }
        }
    }
}

impl<S> tower::Service<Request<Incoming>> for Access<S>
where
    S: tower::Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
    S::Future: Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Incoming>) -> Self::Future {
        let path = request.uri().path().to_owned();
        if table::OPEN_PATHS.contains(&path.as_str()) {
            return self.inner.call(request.map(Body::new)).boxed();
        }
        if path == health_reflection::PATH && !request.headers().contains_key(AUTHORIZATION) {
            return health_reflection::service().call(request.map(Body::new));
        }
        let token = bearer(request.headers());
        self.tokens.reload();
        let caller = match authorize(&self.tokens.operators.borrow(), &token, &path) {
            Ok(caller) => caller,
            Err(status) => {
                tracing::debug!(path = text::excerpt(&path, 100), code = ?status.code(), "refused a call");
                return ready(Ok(refusal(request.headers(), status))).boxed();
            }
        };
        self.has_shown_token.store(true, Ordering::Relaxed);
        request.extensions_mut().insert(caller);

        let span = match path.as_str() {
            table::PENDING_PATH => Span::none(),
            rpc => telemetry::rpc_span(rpc, request.headers()),
        };
        let input_ends = self.tokens.clone().withdrawn(token.clone(), path.clone());
        let output_ends = self.tokens.clone().withdrawn(token, path.clone());
        let response = self
            .inner
            .call(request.map(|input| body::request(input, input_ends)));
        let guard = move |response: Response<Body>| {
            response.map(|output| body::response(output, output_ends))
        };
        telemetry::traced(span, &path, response.map_ok(guard))
    }
}

impl Tokens {
    pub fn start(mesh: &Mesh, tasks: &Tasks) -> Arc<Self> {
        let tokens = Arc::new(Self {
            trust_dir: mesh.layout.trust(),
            operators: watch::Sender::new(Ok(Operators::default())),
            shutdown: mesh.shutdown.clone(),
        });
        let watched = tokens.clone();
        tasks.background(async move {
            loop {
                watched.reload();
                tokio::time::sleep(TOKEN_CHECK).await;
            }
        });
        tokens
    }

    /// The file is read under the channel's lock, so an older reading never replaces a newer.
    fn reload(&self) {
        self.operators.send_if_modified(|known| {
            let read = Operators::load(&self.trust_dir);
            let changed = read != *known;
            if let (true, Err(why)) = (changed, &read) {
                tracing::error!("every token is refused: {why}");
            }
            *known = read;
            changed
        });
    }

    /// Completes when a call that was let in must end.
    async fn withdrawn(self: Arc<Self>, token: SecretString, path: String) -> Status {
        let mut operators = self.operators.subscribe();
        loop {
            if let Err(status) = authorize(&operators.borrow_and_update(), &token, &path) {
                return status;
            }
            if self
                .shutdown
                .run_until_cancelled(operators.changed())
                .await
                .is_none()
            {
                tokio::time::sleep(SHUTDOWN_GRACE).await;
                return Status::unavailable("the gateway is stopping; try again once it is up");
            }
        }
    }
}

fn authorize(
    operators: &Result<Operators, Invalid>,
    token: &SecretString,
    path: &str,
) -> Result<Caller, Status> {
    let operators = operators.as_ref().map_err(|_| {
        Status::unauthenticated("the operators file cannot be read; see the gateway's log")
    })?;
    let (name, role) = operators
        .authenticate(token.expose_secret())
        .ok_or_else(no_token)?;
    if table::allows(role, path) {
        return Ok(Caller {
            name: name.clone(),
            role,
        });
    }
    Err(Status::permission_denied(
        if table::allows(Role::Operator, path) {
            format!("{name} is a viewer, and may only read; use an operator's token")
        } else {
            "the gateway offers no such call; list its calls with `grpcurl ... list`".to_owned()
        },
    ))
}

pub(super) fn no_token() -> Status {
    Status::unauthenticated(
        "the token is missing, unknown or revoked; send `authorization: Bearer TOKEN` with the one \
         in $BULKHEAD_HOME/operators/NAME/token",
    )
}

fn bearer(headers: &HeaderMap) -> SecretString {
    let value = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim().into(),
        _ => SecretString::default(),
    }
}

/// Answers in the caller's own protocol.
fn refusal(headers: &HeaderMap, status: Status) -> Response<Body> {
    let content_type = headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
    if content_type.is_some_and(|value| value.starts_with(b"application/grpc")) {
        return status.into_http();
    }
    crate::api::json_error(&status).map(Body::new)
}
