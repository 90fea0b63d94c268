//! Names and ids. Each is safe as a file name, in a header and on a terminal.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::{Invalid, random};

macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $what:literal, $is_valid:expr, $form:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                if !$is_valid(text) {
                    let text = crate::text::excerpt(text, 80);
                    return Err(invalid!("\"{text}\" is not {}: {}", $what, $form));
                }
                Ok(Self(text.to_owned()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        serde_as_text!($name);
    };
}

const NAME_FORM: &str =
    "use 1 to 63 lower-case letters, digits, '-', '_' or '.', starting with a letter or digit";

fn is_name(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.len() <= 63
        && text.bytes().next().is_some_and(plain)
        && text
            .bytes()
            .all(|byte| plain(byte) || b"-_.".contains(&byte))
}

fn is_hex<const DIGITS: usize>(text: &str) -> bool {
    text.len() == DIGITS
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

checked_string! {
    /// A named agent configuration.
    GroupName, "a group name", is_name, NAME_FORM
}
checked_string! {
    /// A person with a token, a signing key, or both.
    OperatorName, "an operator name", is_name, NAME_FORM
}
checked_string! {
    /// The name by which grants refer to a secret.
    SecretName, "a secret name", is_name, NAME_FORM
}
checked_string! {
    /// One sandbox of a group.
    SessionId, "a session id", is_hex::<16>, "it has 16 hex digits"
}
checked_string! {
    /// One installation. A document signed for one means nothing to another.
    DeploymentId, "a deployment id", is_hex::<32>, "it has 32 hex digits"
}
checked_string! {
    /// The SHA-256 of a change's bytes.
    ChangeId, "a change id", is_hex::<64>, "it has 64 hex digits"
}

impl GroupName {
    const DOCTOR: &str = "bulkhead-doctor";

    /// The group of `bulkhead doctor`'s sandbox. It exists with no approval, and has no grants.
    pub fn doctor() -> Self {
        Self(Self::DOCTOR.to_owned())
    }

    pub fn is_doctor(&self) -> bool {
        self.0 == Self::DOCTOR
    }
}

impl SessionId {
    pub fn generate() -> Self {
        Self(hex::encode(random::<8>()))
    }
}

impl DeploymentId {
    pub fn generate() -> Self {
        Self(hex::encode(random::<16>()))
    }
}

impl ChangeId {
    pub fn of(document: &[u8]) -> Self {
        Self(hex::encode(Sha256::digest(document)))
    }
}

/// A grant, named by its change and its place in it: `CHANGE.N`, from 0.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GrantId {
    pub change: ChangeId,
    pub index: usize,
}

impl FromStr for GrantId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (change, index) = text.split_once('.')?;
            Some(Self {
                change: change.parse().ok()?,
                index: index.parse().ok()?,
            })
        };
        parse().filter(|id| id.to_string() == text).ok_or_else(|| {
            invalid!("{text:?} is not a grant id: it is a change id, a dot and a number")
        })
    }
}

impl fmt::Display for GrantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.change, self.index)
    }
}

serde_as_text!(GrantId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_be_paths_or_flags() {
        for bad in ["", "..", "a/b", "-rf", "A", "a b", "a\n", &"a".repeat(64)] {
            assert!(bad.parse::<GroupName>().is_err(), "{bad:?}");
        }
        assert!("dev-agent.2".parse::<GroupName>().is_ok());
        assert!("../../../../etc/x".parse::<SessionId>().is_err());
    }

    #[test]
    fn a_grant_id_has_one_spelling() {
        let change = ChangeId::of(b"x");
        assert!(format!("{change}.1").parse::<GrantId>().is_ok());
        for index in ["01", "+1", ""] {
            assert!(format!("{change}.{index}").parse::<GrantId>().is_err());
        }
    }
}
