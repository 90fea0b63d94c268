//! The change document: immutable bytes, named by their digest.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{
    ChangeId, DeploymentId, GrantId, GroupName, Invalid, OperatorName, Rule, SessionId, random,
};

const VERSION: u32 = 1;
const MAX_GRANTS: usize = 256;

/// One rule, and how long it lasts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub rule: Rule,
    pub expires_at: Option<Timestamp>,
    /// How many requests or tunnels it is good for.
    pub uses: Option<u64>,
}

impl From<Rule> for Grant {
    fn from(rule: Rule) -> Self {
        Self {
            rule,
            expires_at: None,
            uses: None,
        }
    }
}

/// Who proposed a change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Requester {
    Operator(OperatorName),
    /// Code in this session asked.
    Agent(SessionId),
    /// The proxy refused a request of this session.
    Refusal(SessionId),
}

impl Requester {
    pub fn session(&self) -> Option<&SessionId> {
        match self {
            Self::Operator(_) => None,
            Self::Agent(session) | Self::Refusal(session) => Some(session),
        }
    }
}

/// What a change asks for, who asks, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proposal {
    pub requester: Requester,
    /// The requester's own words.
    pub reason: String,
    pub group: GroupName,
    /// Confines the grants to one session of the group.
    pub session: Option<SessionId>,
    pub grants: Vec<Grant>,
    /// Grants of the same group that end with this change.
    pub removes: Vec<GrantId>,
    /// The pending change of which this is a narrower copy.
    pub narrows: Option<ChangeId>,
}

impl Proposal {
    pub const MAX_REASON_BYTES: usize = 2048;

    /// Adds grants to a whole group, and gives no reason.
    pub fn new(requester: Requester, group: GroupName, grants: Vec<Grant>) -> Self {
        let (reason, removes) = (String::new(), Vec::new());
        Self {
            requester,
            reason,
            group,
            session: None,
            grants,
            removes,
            narrows: None,
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.reason.len() > Self::MAX_REASON_BYTES {
            return Err(invalid!(
                "a reason is at most {} bytes; shorten it",
                Self::MAX_REASON_BYTES
            ));
        }
        if self.grants.len().max(self.removes.len()) > MAX_GRANTS {
            return Err(invalid!(
                "a change adds or removes at most {MAX_GRANTS} grants; split it"
            ));
        }
        let mut settings = BTreeSet::new();
        for grant in &self.grants {
            let kind = grant.rule.kind();
            grant.rule.validate()?;
            if kind.is_setting() && !settings.insert(kind) {
                return Err(invalid!("a change can set `{kind}` only once"));
            }
            if kind.shapes_sandbox() && self.session.is_some() {
                return Err(invalid!(
                    "`{kind}` is fixed when a sandbox starts; grant it to the group"
                ));
            }
            if grant.uses.is_some() && !kind.is_way_out() {
                return Err(invalid!(
                    "`{kind}` has no uses to count; give it an expiry instead"
                ));
            }
            if grant.uses == Some(0) {
                return Err(invalid!("`uses` must be at least 1"));
            }
        }
        Ok(())
    }
}

/// How an approver cuts a change down. Nothing here can widen it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Narrowing {
    pub uses: Option<u64>,
    pub duration: Option<Duration>,
    pub session: Option<SessionId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: u32,
    deployment: DeploymentId,
    nonce: String,
    created_at: Timestamp,
    change: Proposal,
}

/// A well-formed change. It allows nothing: see [`crate::VerifiedChange`].
///
/// Its fields are always read from its bytes, so what is shown is what is signed.
#[derive(Clone, Debug)]
pub struct Change {
    id: ChangeId,
    bytes: Vec<u8>,
    document: Document,
}

impl Change {
    pub const MAX_BYTES: usize = 256 * 1024;

    pub fn new(deployment: DeploymentId, change: Proposal) -> Result<Self, Invalid> {
        let nonce = hex::encode(random::<16>());
        let document = Document {
            version: VERSION,
            deployment,
            nonce,
            created_at: Timestamp::now(),
            change,
        };
        Self::parse(write_document(&document))
    }

    pub fn parse(bytes: Vec<u8>) -> Result<Self, Invalid> {
        let document: Document = read_document("change", VERSION, Self::MAX_BYTES, &bytes)?;
        document.change.validate()?;
        Ok(Self {
            id: ChangeId::of(&bytes),
            bytes,
            document,
        })
    }

    pub fn id(&self) -> &ChangeId {
        &self.id
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn deployment(&self) -> &DeploymentId {
        &self.document.deployment
    }

    /// When it was made, which is also the revision of each setting in it.
    pub fn created_at(&self) -> Timestamp {
        self.document.created_at
    }

    pub fn proposal(&self) -> &Proposal {
        &self.document.change
    }

    pub fn grants(&self) -> impl Iterator<Item = (GrantId, &Grant)> {
        let id = |index| GrantId {
            change: self.id.clone(),
            index,
        };
        self.proposal()
            .grants
            .iter()
            .enumerate()
            .map(move |(index, grant)| (id(index), grant))
    }

    /// A new change that allows no more than this one.
    pub fn narrowed(&self, narrowing: &Narrowing) -> Result<Self, Invalid> {
        let mut proposal = self.proposal().clone();
        proposal.narrows = Some(self.id.clone());
        if let Some(session) = &narrowing.session {
            if let Some(own) = proposal.session.as_ref().filter(|own| *own != session) {
                return Err(invalid!("this change is already confined to session {own}"));
            }
            proposal.session = Some(session.clone());
        }
        let deadline = narrowing
            .duration
            .map(|duration| Timestamp::now().checked_add(duration));
        let deadline = deadline
            .transpose()
            .map_err(|_| invalid!("that duration is too long"))?;
        for grant in &mut proposal.grants {
            grant.uses = grant.uses.into_iter().chain(narrowing.uses).min();
            grant.expires_at = grant.expires_at.into_iter().chain(deadline).min();
        }
        Self::new(self.deployment().clone(), proposal)
    }
}

/// JSON in which hidden characters are escapes, so that it can be read raw before it is signed.
pub(crate) fn write_document(document: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_string_pretty(document).expect("documents have only string keys");
    let mut text = String::with_capacity(json.len() + 1);
    for c in json.chars().chain(['\n']) {
        if c != '\n' && crate::text::is_hidden(c) {
            text.extend(
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}")),
            );
        } else {
            text.push(c);
        }
    }
    text.into_bytes()
}

/// Refuses other versions, unknown fields and duplicate keys, and any document that would mislead
/// someone who reads it raw: one with hidden characters, an unwritten default or a respelt value.
pub(crate) fn read_document<T: Serialize + DeserializeOwned>(
    what: &str,
    version: u32,
    max_bytes: usize,
    bytes: &[u8],
) -> Result<T, Invalid> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    if bytes.len() > max_bytes {
        return Err(invalid!("a {what} document is at most {max_bytes} bytes"));
    }
    let malformed = |error| invalid!("this is not a {what} document: {error}");
    let found = serde_json::from_slice::<Versioned>(bytes)
        .map_err(malformed)?
        .version;
    if found != version {
        return Err(invalid!(
            "this {what} has version {found}, not {version}; upgrade Bulkhead"
        ));
    }
    let document: T = serde_json::from_slice(bytes).map_err(malformed)?;
    let hides = |c| crate::text::is_hidden(c) && !matches!(c, '\n' | '\t');
    if String::from_utf8_lossy(bytes).chars().any(hides) {
        return Err(invalid!(
            "this {what} holds hidden characters; write them as \\u escapes, and end lines with LF"
        ));
    }
    let written: serde_json::Value = serde_json::from_slice(bytes).map_err(malformed)?;
    if written != serde_json::to_value(&document).map_err(malformed)? {
        return Err(invalid!(
            "this {what} leaves out a field or respells a value; let Bulkhead write it"
        ));
    }
    Ok(document)
}
