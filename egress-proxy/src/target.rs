//! What a request asks for, parsed once.

use bulkhead_grants::{Api, HostPattern, Origin, RequestPath, Scheme};
use bulkhead_proto::sandbox::{ANTHROPIC_PREFIX, OPENAI_PREFIX};
use http::header::HOST;
use http::request::Parts;
use http::{Method, Uri};

use crate::refusal::Refusal;

pub enum Target {
    /// A call to the sandbox's own base URL. The path starts at `/v1` and keeps its query.
    Model { api: Api, path: String },
    /// A request to a server, by an absolute URL or from inside a CONNECT.
    Server { origin: Origin, path: RequestPath },
    /// The scheme is HTTPS until the first bytes say otherwise.
    Connect(Origin),
}

impl Target {
    /// Refuses a request in which the CONNECT, the URL and `Host` do not all name one origin.
    pub fn parse(head: &Parts, inside: Option<&Origin>) -> Result<Self, Refusal> {
        if head.method == Method::CONNECT {
            let authority = head
                .uri
                .authority()
                .filter(|authority| authority.port().is_some());
            return match (authority, head.uri.scheme(), inside) {
                (Some(authority), None, None) => {
                    origin(Scheme::Https, authority.as_str()).map(Self::Connect)
                }
                _ => Err(malformed("a CONNECT names host:port, and cannot be nested")),
            };
        }
        let Some(named) = url_origin(&head.uri)?.or_else(|| inside.cloned()) else {
            return Self::model(&head.uri);
        };
        let agrees = |host: &http::HeaderValue| {
            let host = host.to_str().ok();
            host.is_some_and(|host| origin(named.scheme, host).is_ok_and(|host| host == named))
        };
        if inside.is_some_and(|inside| *inside != named)
            || !head.headers.get_all(HOST).iter().all(agrees)
        {
            return Err(host_mismatch());
        }
        let path = head.uri.path().parse();
        Ok(Self::Server {
            origin: named,
            path: path.map_err(|why| Refusal::blocked("bad_path", why))?,
        })
    }

    fn model(uri: &Uri) -> Result<Self, Refusal> {
        let target = uri.path_and_query().map_or("", |target| target.as_str());
        let prefixes = [
            (Api::Anthropic, ANTHROPIC_PREFIX),
            (Api::OpenAi, OPENAI_PREFIX),
        ];
        let call = prefixes.into_iter().find_map(|(api, prefix)| {
            let path = target
                .strip_prefix(prefix)
                .filter(|path| path.starts_with('/'))?;
            let path = path.to_owned();
            Some(Self::Model { api, path })
        });
        call.ok_or_else(|| {
            malformed(
                "this is the egress proxy; use ANTHROPIC_BASE_URL, OPENAI_BASE_URL or HTTPS_PROXY",
            )
        })
    }
}

pub fn host_mismatch() -> Refusal {
    Refusal::blocked(
        "host_mismatch",
        "the CONNECT, the TLS server name, the URL and the Host header must all name one server",
    )
}

fn url_origin(uri: &Uri) -> Result<Option<Origin>, Refusal> {
    let Some(authority) = uri.authority() else {
        return Ok(None);
    };
    let scheme = uri.scheme_str().and_then(|scheme| scheme.parse().ok());
    let scheme = scheme.ok_or_else(|| malformed("a URL starts with https:// or http://"))?;
    origin(scheme, authority.as_str()).map(Some)
}

fn origin(scheme: Scheme, authority: &str) -> Result<Origin, Refusal> {
    // Not quoted, since an authority can hold a password.
    let named = authority.parse::<HostPattern>().ok();
    let named = named.filter(|named| !named.is_wildcard());
    let named = named.ok_or_else(|| malformed("a server is named by host or host:port alone"))?;
    Ok(Origin {
        scheme,
        host: named.host().clone(),
        port: named.port().unwrap_or(scheme.default_port()),
    })
}

fn malformed(message: &str) -> Refusal {
    Refusal::blocked("bad_request", message)
}
