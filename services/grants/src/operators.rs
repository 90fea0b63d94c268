//! Who may call the gateway: `operators.toml`, which holds each token's hash and no token.

use std::collections::BTreeMap;
use std::path::Path;

use secrecy::{ExposeSecret, SecretString};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use sha2::{Digest, Sha256};

use crate::trust::{from_toml, load};
use crate::{Invalid, OperatorName, random};

word_enum! {
    /// What a token allows. Approving also takes a key in the approvers file.
    Role, "a role" {
        Viewer = "viewer",
        Operator = "operator",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    role: Role,
    #[serde(deserialize_with = "read_digest")]
    token_sha256: String,
}

/// The error quotes nothing, as the value may be the token itself.
fn read_digest<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let mut digest = [0; 32];
    hex::decode_to_slice(String::deserialize(deserializer)?, &mut digest).map_err(|_| {
        D::Error::custom("token_sha256 takes the token's SHA-256, as 64 hex digits")
    })?;
    Ok(hex::encode(digest))
}

/// Every operator and viewer of a deployment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operators(BTreeMap<OperatorName, Entry>);

impl Operators {
    pub const FILE: &str = "operators.toml";

    pub fn load(trust_dir: &Path) -> Result<Self, Invalid> {
        load(&trust_dir.join(Self::FILE), from_toml)
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("operators are flat tables")
    }

    /// Makes a new token for `name`, in place of any that they had.
    pub fn issue(&mut self, name: OperatorName, role: Role) -> SecretString {
        let token = SecretString::from(format!("bkh_{}", hex::encode(random::<32>())));
        self.0.insert(
            name,
            Entry {
                role,
                token_sha256: digest(token.expose_secret()),
            },
        );
        token
    }

    /// Whether there was such an operator.
    pub fn remove(&mut self, name: &OperatorName) -> bool {
        self.0.remove(name).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OperatorName, Role)> {
        self.0.iter().map(|(name, entry)| (name, entry.role))
    }

    /// Tokens are 256 random bits and only their hashes are compared, so timing reveals nothing.
    pub fn authenticate(&self, token: &str) -> Option<(&OperatorName, Role)> {
        let digest = digest(token);
        let (name, entry) = self
            .0
            .iter()
            .find(|(_, entry)| entry.token_sha256 == digest)?;
        Some((name, entry.role))
    }
}

fn digest(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}
