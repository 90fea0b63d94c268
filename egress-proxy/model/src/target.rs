//! The path and query of a model request.

use bulkhead_grants::{Api, BaseUrl, Extra, RequestPath, wildcard_matches};

use crate::Malformed;
use crate::lists::{ENDPOINTS, Endpoint, QUERY_KEYS};
use crate::needs::Needs;

const MAX_TARGET_BYTES: usize = 2048;
const VERSION: &str = "/v1";

/// Sent upstream exactly as it was judged.
#[derive(Clone, Debug)]
pub struct Target {
    path: RequestPath,
    query: Option<String>,
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, Malformed> {
        if text.len() > MAX_TARGET_BYTES {
            return Err(Malformed::new(format!(
                "the path and query are longer than {MAX_TARGET_BYTES} bytes"
            )));
        }
        let (path, query) = match text.split_once('?') {
            Some((path, query)) => (path, Some(query)),
            None => (text, None),
        };
        // No `;`, which some servers take for `&`.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"&=%+,-./:_~".contains(&byte);
        if let Some(query) = query.filter(|query| !query.bytes().all(is_plain)) {
            return Err(Malformed::about(
                query,
                "is a query that must be percent-encoded",
            ));
        }
        Ok(Self {
            path: path
                .parse()
                .map_err(|why| Malformed::new(format!("{why}")))?,
            query: query.map(str::to_owned),
        })
    }

    pub fn path(&self) -> &str {
        self.path.as_str()
    }

    pub fn endpoint(&self, api: Api, method: &str) -> Option<&'static Endpoint> {
        ENDPOINTS.iter().find(|endpoint| {
            (endpoint.api, endpoint.method) == (api, method)
                && wildcard_matches(endpoint.path, self.path())
        })
    }

    pub fn is_in_api(&self) -> bool {
        let rest = self.path().strip_prefix(VERSION);
        rest.is_some_and(|rest| rest.starts_with('/'))
    }

    /// An unlisted key needs `field:?KEY`.
    pub fn inspect_query(&self, needs: &mut Needs) -> Result<(), Malformed> {
        let pairs = self.query.iter().flat_map(|query| query.split('&'));
        pairs
            .filter(|pair| !pair.is_empty())
            .map(|pair| pair.split_once('=').map_or(pair, |(key, _)| key))
            .filter(|key| !QUERY_KEYS.contains(key))
            .try_for_each(|key| needs.add(Extra::Field, &format!("?{key}")))
    }

    /// By custom, a base URL for OpenAI's API includes the version, and one for Anthropic's does not.
    pub fn under(&self, api: Api, base: &BaseUrl) -> String {
        let base = base.path();
        let (prefix, version) = match api {
            Api::Anthropic => (base.strip_suffix(VERSION).unwrap_or(base), VERSION),
            Api::OpenAi if base.is_empty() => (base, VERSION),
            Api::OpenAi => (base, ""),
        };
        let rest = self.path().strip_prefix(VERSION).unwrap_or(self.path());
        match &self.query {
            Some(query) => format!("{prefix}{version}{rest}?{query}"),
            None => format!("{prefix}{version}{rest}"),
        }
    }
}
