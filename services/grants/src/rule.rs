//! What a grant can allow, as it stands in a signed document: every default is written out.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{BaseUrl, HostPattern, Invalid, Origin, PathPattern, SecretName};

const MAX_PERSONA_BYTES: usize = 16 * 1024;
const MAX_LIST_ITEMS: usize = 256;

/// One thing that may be allowed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    /// The built-in agent's system prompt. It is no wall against code in the sandbox.
    Persona(String),
    /// Tools that the built-in agent offers its model. They are no wall either.
    EnabledTools(Vec<Tool>),
    Image(Image),
    Workspace(Workspace),
    Limits(Limits),
    Model(ModelRule),
    Egress(EgressRule),
    Tunnel(TunnelRule),
}

word_enum! {
    /// The variants of [`Rule`], by their keys in a policy file.
    Kind, "a kind of change" {
        Persona = "persona",
        EnabledTools = "enabled_tools",
        Image = "image",
        Workspace = "workspace",
        Limits = "limits",
        Model = "model",
        Egress = "egress",
        Tunnel = "tunnel",
    }
}

impl Kind {
    /// A setting has one value, that of its newest revision. Other grants add up.
    pub fn is_setting(self) -> bool {
        self == Self::Persona || self.shapes_sandbox()
    }

    /// The isolator applies these when it builds a sandbox, so only a whole group can have them.
    pub fn shapes_sandbox(self) -> bool {
        matches!(self, Self::Image | Self::Workspace | Self::Limits)
    }

    /// The egress proxy applies these to each request, so they can have a use count.
    pub fn is_way_out(self) -> bool {
        matches!(self, Self::Model | Self::Egress | Self::Tunnel)
    }
}

impl Rule {
    /// The persona of a group that has been granted none.
    pub const DEFAULT_PERSONA: &str = "You are a careful software engineer working in a sealed \
        sandbox. Use your tools to do what is asked. If you lack a permission, request it and say why.";

    pub fn kind(&self) -> Kind {
        match self {
            Self::Persona(_) => Kind::Persona,
            Self::EnabledTools(_) => Kind::EnabledTools,
            Self::Image(_) => Kind::Image,
            Self::Workspace(_) => Kind::Workspace,
            Self::Limits(_) => Kind::Limits,
            Self::Model(_) => Kind::Model,
            Self::Egress(_) => Kind::Egress,
            Self::Tunnel(_) => Kind::Tunnel,
        }
    }

    /// The secret that this rule adds to requests for `origin`, if it covers that origin.
    pub fn secret_for(&self, origin: &Origin) -> Option<&SecretName> {
        match self {
            Self::Model(rule) if rule.base_url.origin() == origin => rule.secret.as_ref(),
            Self::Egress(rule) if rule.host.matches(origin) => rule.secret.as_ref(),
            _ => None,
        }
    }

    /// Checks what the field types cannot.
    pub fn validate(&self) -> Result<(), Invalid> {
        match self {
            Self::Persona(text) if text.len() > MAX_PERSONA_BYTES => Err(invalid!(
                "a persona is at most {MAX_PERSONA_BYTES} bytes; shorten it"
            )),
            Self::Persona(_) | Self::Workspace(_) => Ok(()),
            Self::EnabledTools(tools) => check_list("enabled_tools", tools.len(), 1),
            Self::Image(image) => image.validate(),
            Self::Limits(limits) => limits.validate(),
            Self::Model(rule) => {
                check_list("models", rule.models.len(), 1)?;
                check_list("allow", rule.allow.len(), 0)?;
                check_list("addresses", rule.addresses.len(), 0)?;
                rule.models
                    .iter()
                    .try_for_each(|model| check_word("a model name", model))
            }
            Self::Egress(rule) => {
                check_list("methods", rule.methods.len(), 1)?;
                check_list("paths", rule.paths.len(), 1)?;
                check_list("addresses", rule.addresses.len(), 0)
            }
            Self::Tunnel(rule) if rule.host.port().is_none() => {
                Err(invalid!("a tunnel needs a port, as in {}:22", rule.host))
            }
            Self::Tunnel(rule) => check_list("addresses", rule.addresses.len(), 0),
        }
    }
}

fn check_list(key: &str, items: usize, least: usize) -> Result<(), Invalid> {
    if !(least..=MAX_LIST_ITEMS).contains(&items) {
        return Err(invalid!(
            "`{key}` takes {least} to {MAX_LIST_ITEMS} items, not {items}"
        ));
    }
    Ok(())
}

fn check_word(what: &str, word: &str) -> Result<(), Invalid> {
    if !(1..=255).contains(&word.len()) || !word.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid!(
            "{word:?} is not {what}: use up to 255 ASCII characters, with no spaces"
        ));
    }
    Ok(())
}

word_enum! {
    /// A tool of the built-in agent. It can always ask for a change.
    Tool, "a tool" {
        /// Read and list files.
        Read = "read",
        /// Write and edit files.
        Write = "write",
        /// Fetch a URL through the egress proxy.
        HttpFetch = "http_fetch",
    }
}

word_enum! {
    /// Where a session's files live.
    Workspace, "a workspace" {
        Scratch = "scratch",
        Disk = "disk",
    }
}

/// An image, pinned. Sandboxes are built from `id`; `name` is for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    pub name: String,
    pub id: String,
}

impl Image {
    fn validate(&self) -> Result<(), Invalid> {
        check_word("an image name", &self.name)?;
        let is_digest = |digest: &str| hex::decode(digest).is_ok_and(|bytes| bytes.len() == 32);
        if !self.id.strip_prefix("sha256:").is_some_and(is_digest) {
            return Err(invalid!(
                "{:?} is not an image id: sha256: and 64 hex digits",
                self.id
            ));
        }
        Ok(())
    }
}

/// What one sandbox may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub millicpus: u32,
    pub processes: u32,
    pub lifetime_seconds: u64,
    pub idle_seconds: u64,
}

impl Limits {
    /// What a sandbox has with no grant.
    pub const DEFAULT: Self = Self {
        memory_bytes: 512 << 20,
        disk_bytes: 256 << 20,
        millicpus: 1000,
        processes: 128,
        lifetime_seconds: 3600,
        idle_seconds: 3600,
    };

    /// The lesser of each limit.
    pub fn least(self, other: Self) -> Self {
        Self {
            memory_bytes: self.memory_bytes.min(other.memory_bytes),
            disk_bytes: self.disk_bytes.min(other.disk_bytes),
            millicpus: self.millicpus.min(other.millicpus),
            processes: self.processes.min(other.processes),
            lifetime_seconds: self.lifetime_seconds.min(other.lifetime_seconds),
            idle_seconds: self.idle_seconds.min(other.idle_seconds),
        }
    }

    /// The lower bounds matter most: to the engine, zero means no limit at all.
    fn validate(&self) -> Result<(), Invalid> {
        const YEAR: u64 = 365 * 24 * 3600;
        let ranges = [
            (
                "memory",
                self.memory_bytes,
                64 << 20..=1 << 44,
                "64MiB to 16TiB",
            ),
            ("disk", self.disk_bytes, 1 << 20..=1 << 44, "1MiB to 16TiB"),
            (
                "cpus",
                self.millicpus.into(),
                100..=1_024_000,
                "0.1 to 1024",
            ),
            (
                "processes",
                self.processes.into(),
                16..=65_536,
                "16 to 65536",
            ),
            ("lifetime", self.lifetime_seconds, 1..=YEAR, "1s to 365d"),
            ("idle", self.idle_seconds, 1..=YEAR, "1s to 365d"),
        ];
        match ranges
            .iter()
            .find(|(_, value, range, _)| !range.contains(value))
        {
            Some((key, _, _, range)) => Err(invalid!("`{key}` is out of range; use {range}")),
            None => Ok(()),
        }
    }
}

word_enum! {
    /// The wire format of a model server.
    Api, "a model API" {
        Anthropic = "anthropic",
        OpenAi = "openai",
    }
}

/// Calls to a model server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelRule {
    pub api: Api,
    pub base_url: BaseUrl,
    pub secret: Option<SecretName>,
    /// Names, in which `*` matches any run of characters.
    pub models: Vec<String>,
    /// Input and output tokens, for one session.
    pub token_budget: u64,
    /// The same for the whole group, each UTC day.
    pub daily_token_budget: u64,
    /// For one session.
    pub requests_per_minute: u32,
    /// Additions to the proxy's closed lists.
    pub allow: Vec<Extra>,
    /// Private addresses that the server's name may resolve to.
    pub addresses: Vec<IpNet>,
}

impl ModelRule {
    pub const DEFAULT_TOKEN_BUDGET: u64 = 1_000_000;
    pub const DEFAULT_DAILY_TOKEN_BUDGET: u64 = 10_000_000;
    pub const DEFAULT_REQUESTS_PER_MINUTE: u32 = 600;

    /// Any model on this server, with no secret and the default budgets.
    pub fn new(api: Api, base_url: BaseUrl) -> Self {
        Self {
            api,
            base_url,
            secret: None,
            models: vec!["*".to_owned()],
            token_budget: Self::DEFAULT_TOKEN_BUDGET,
            daily_token_budget: Self::DEFAULT_DAILY_TOKEN_BUDGET,
            requests_per_minute: Self::DEFAULT_REQUESTS_PER_MINUTE,
            allow: Vec::new(),
            addresses: Vec::new(),
        }
    }
}

/// One addition to the closed lists that model requests are held to. In each name, `*` matches
/// any run of characters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extra {
    /// `path:/v1/embeddings`: another path to POST to.
    Path(String),
    /// `field:mcp_servers`: another top-level field.
    Field(String),
    /// `tool:web_search*`: another type of tool.
    Tool(String),
    /// `source:url`: another way to name content.
    Source(String),
}

impl FromStr for Extra {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        check_word("an entry of `allow`", text)?;
        match text.split_once(':').filter(|(_, name)| !name.is_empty()) {
            Some(("path", path)) if path.starts_with('/') => Ok(Self::Path(path.to_owned())),
            Some(("field", name)) => Ok(Self::Field(name.to_owned())),
            Some(("tool", name)) => Ok(Self::Tool(name.to_owned())),
            Some(("source", name)) => Ok(Self::Source(name.to_owned())),
            _ => Err(invalid!(
                "{text:?} is not path:/PATH, field:NAME, tool:TYPE or source:TYPE"
            )),
        }
    }
}

impl fmt::Display for Extra {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => write!(f, "path:{path}"),
            Self::Field(name) => write!(f, "field:{name}"),
            Self::Tool(name) => write!(f, "tool:{name}"),
            Self::Source(name) => write!(f, "source:{name}"),
        }
    }
}

/// HTTP and HTTPS requests to a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EgressRule {
    pub host: HostPattern,
    pub methods: Vec<Method>,
    pub paths: Vec<PathPattern>,
    pub secret: Option<SecretName>,
    /// How the secret is added.
    pub auth: Auth,
    /// Whether a GET may become a WebSocket, whose frames are not inspected.
    pub websocket: bool,
    /// Private addresses that the host's name may resolve to.
    pub addresses: Vec<IpNet>,
}

impl EgressRule {
    /// GET and HEAD of any path, with no secret.
    pub fn new(host: HostPattern) -> Self {
        Self {
            host,
            methods: vec![Method::Get, Method::Head],
            paths: vec![PathPattern::all()],
            secret: None,
            auth: Auth::Bearer,
            websocket: false,
            addresses: Vec::new(),
        }
    }
}

word_enum! {
    /// The methods that a grant can name. TRACE is not among them, as it echoes secrets.
    Method, "an HTTP method" {
        Get = "GET",
        Head = "HEAD",
        Post = "POST",
        Put = "PUT",
        Patch = "PATCH",
        Delete = "DELETE",
        Options = "OPTIONS",
    }
}

/// How a secret is added to a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Auth {
    /// `bearer`
    Bearer,
    /// `header:NAME`, with the name in lower case.
    Header(String),
    /// `basic:USER`, with the secret as the password.
    Basic(String),
}

impl FromStr for Auth {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        /// Headers that steer or frame a request.
        const RESERVED: [&str; 8] = [
            "accept-encoding",
            "connection",
            "content-length",
            "host",
            "range",
            "te",
            "transfer-encoding",
            "upgrade",
        ];
        check_word("a way to add a secret", text)?;
        let is_header = |name: &str| {
            name.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
                && !RESERVED
                    .iter()
                    .any(|reserved| reserved.eq_ignore_ascii_case(name))
        };
        match text.split_once(':').filter(|(_, name)| !name.is_empty()) {
            None if text.eq_ignore_ascii_case("bearer") => Ok(Self::Bearer),
            Some(("header", name)) if is_header(name) => {
                Ok(Self::Header(name.to_ascii_lowercase()))
            }
            Some(("basic", user)) if !user.contains(':') => Ok(Self::Basic(user.to_owned())),
            _ => Err(invalid!(
                "{text:?} is not a way to add a secret; use bearer, header:NAME or basic:USER"
            )),
        }
    }
}

impl fmt::Display for Auth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bearer => f.write_str("bearer"),
            Self::Header(name) => write!(f, "header:{}", name.to_ascii_lowercase()),
            Self::Basic(user) => write!(f, "basic:{user}"),
        }
    }
}

/// Opaque TCP to a host and port. Nothing in it is inspected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TunnelRule {
    pub host: HostPattern,
    /// Private addresses that the host's name may resolve to.
    pub addresses: Vec<IpNet>,
}

serde_as_text!(Extra, Auth);
