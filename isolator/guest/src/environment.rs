//! What a command finds in its environment, so that common tools work with no flags.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;

use bulkhead_proto::sandbox::{
    ANTHROPIC_PREFIX, CA_BUNDLE, DUMMY_KEY, EGRESS_PORT, HOME, OPENAI_PREFIX,
};

use crate::preload;

pub type Environment = BTreeMap<OsString, OsString>;

const USER: &str = "agent";
const GIT_NAME: &str = "Bulkhead Agent";
const GIT_EMAIL: &str = "agent@bulkhead.invalid";
const LOOPBACK: &str = "127.0.0.1,localhost";

/// The image's own values replace these.
const DEFAULTS: [(&str, &str); 6] = [
    (
        "PATH",
        "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    ),
    ("LANG", "C.UTF-8"),
    ("GIT_AUTHOR_NAME", GIT_NAME),
    ("GIT_AUTHOR_EMAIL", GIT_EMAIL),
    ("GIT_COMMITTER_NAME", GIT_NAME),
    ("GIT_COMMITTER_EMAIL", GIT_EMAIL),
];

/// The image's environment, with the sandbox's settings on top.
pub fn for_session(session_id: &str) -> Environment {
    let proxy = format!("http://127.0.0.1:{EGRESS_PORT}");
    let settings = [
        ("HOME", HOME),
        ("USER", USER),
        ("LOGNAME", USER),
        ("TMPDIR", "/tmp"),
        ("BULKHEAD_SESSION", session_id),
        ("ANTHROPIC_BASE_URL", &format!("{proxy}{ANTHROPIC_PREFIX}")),
        ("ANTHROPIC_API_KEY", DUMMY_KEY),
        ("OPENAI_BASE_URL", &format!("{proxy}{OPENAI_PREFIX}/v1")),
        ("OPENAI_API_KEY", DUMMY_KEY),
        ("HTTP_PROXY", &proxy),
        ("http_proxy", &proxy),
        ("HTTPS_PROXY", &proxy),
        ("https_proxy", &proxy),
        ("NO_PROXY", LOOPBACK),
        ("no_proxy", LOOPBACK),
        ("NODE_USE_ENV_PROXY", "1"),
        // Read by OpenSSL, Go and httpx.
        ("SSL_CERT_FILE", CA_BUNDLE),
        ("CURL_CA_BUNDLE", CA_BUNDLE),
        ("GIT_SSL_CAINFO", CA_BUNDLE),
        ("PIP_CERT", CA_BUNDLE),
        ("REQUESTS_CA_BUNDLE", CA_BUNDLE),
        ("CARGO_HTTP_CAINFO", CA_BUNDLE),
        ("NODE_EXTRA_CA_CERTS", CA_BUNDLE),
    ];
    let owned = |(name, value): (&str, &str)| (name.into(), value.into());
    let mut environment = Environment::from(DEFAULTS.map(owned));
    environment.extend(preload::install().map(|library| owned(("LD_PRELOAD", library))));
    environment.extend(env::vars_os());
    environment.extend(settings.map(owned));
    environment
}
