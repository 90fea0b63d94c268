//! Which headers cross the proxy.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bulkhead_grants::Api;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue};
use zeroize::Zeroizing;

/// These describe one connection, not the message.
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
];

/// Beginnings of names that make some servers act on another method, path or host than was judged.
const OVERRIDES: [&str; 11] = [
    "forwarded",
    "x-envoy-",
    "x-forwarded-",
    "x-host",
    "x-http-host",
    "x-http-method",
    "x-method",
    "x-original-",
    "x-override-",
    "x-real-ip",
    "x-rewrite-",
];

/// For an approved host: all but what steers or frames the request.
pub fn for_host(from_sandbox: &HeaderMap) -> HeaderMap {
    end_to_end(from_sandbox, |name| {
        // CGI servers read an underscore as a hyphen.
        let name = name.replace('_', "-");
        !matches!(
            &*name,
            "host" | "expect" | "content-length" | "transfer-encoding"
        ) && !OVERRIDES.iter().any(|start| name.starts_with(start))
    })
}

/// For a model server: a closed list, so that no credential from the sandbox leaves.
pub fn for_model(api: Api, from_sandbox: &HeaderMap) -> HeaderMap {
    end_to_end(from_sandbox, |name| {
        bulkhead_model::forwards_request_header(api, name)
    })
}

/// For the sandbox, from a server's reply.
pub fn for_sandbox(from_server: &HeaderMap) -> HeaderMap {
    let chunked = from_server.contains_key(TRANSFER_ENCODING);
    end_to_end(from_server, |name| {
        name != "alt-svc" && !(chunked && name == CONTENT_LENGTH)
    })
}

/// Removes whatever asks for part of a reply, vendors' own headers included. `Content-Range` stays,
/// as it describes an upload.
pub fn remove_ranges(headers: &mut HeaderMap) {
    let asks_for_part = |name: &&HeaderName| {
        let last_word = name.as_str().rsplit(['-', '_']).next();
        last_word == Some("range") && name.as_str() != "content-range"
    };
    let names: Vec<_> = headers.keys().filter(asks_for_part).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

pub fn names_websocket(headers: &HeaderMap) -> bool {
    tokens(headers, UPGRADE).any(|protocol| protocol.eq_ignore_ascii_case(b"websocket"))
}

pub fn add_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// The items of a comma-separated header.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    let items = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    items
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

/// A value that is kept out of logs and of HTTP/2's compression tables.
pub fn sensitive(prefix: &str, secret: &[u8]) -> Option<HeaderValue> {
    let text = Zeroizing::new([prefix.as_bytes(), secret].concat());
    let mut value = HeaderValue::from_bytes(&text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub fn basic_token(user: &[u8], password: &[u8]) -> Zeroizing<String> {
    let pair = Zeroizing::new([user, b":", password].concat());
    Zeroizing::new(BASE64.encode(&*pair))
}

fn end_to_end(headers: &HeaderMap, keep: impl Fn(&str) -> bool) -> HeaderMap {
    let named: Vec<_> = tokens(headers, CONNECTION).collect();
    let mut kept = HeaderMap::with_capacity(headers.len());
    for (name, value) in headers {
        let text = name.as_str();
        let is_hop = name == UPGRADE
            || HOP_BY_HOP.contains(&text)
            || named
                .iter()
                .any(|hop| hop.eq_ignore_ascii_case(text.as_bytes()));
        if !is_hop && keep(text) {
            kept.append(name, value.clone());
        }
    }
    kept
}
