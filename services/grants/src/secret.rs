//! The secret document: a value sealed to the keyvault, and where it may be sent.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::change::{read_document, write_document};
use crate::{DeploymentId, Invalid, Origin, SecretName, Trust};

const VERSION: u32 = 1;
const MAX_DOCUMENT_BYTES: usize = 64 * 1024;
const MAX_ORIGINS: usize = 32;
pub const MAX_VALUE_BYTES: usize = 8192;

/// What a secret is called and where it may go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Terms {
    deployment: DeploymentId,
    name: SecretName,
    /// Also the revision: the keyvault takes only a later one than it has seen.
    created_at: Timestamp,
    origins: Vec<Origin>,
}

/// A secret on its way to the keyvault.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SealedSecret {
    version: u32,
    secret: Terms,
    /// An age file, in base64. It holds the terms again, a line feed and the value, so that not
    /// even an approver can sign the same ciphertext over to another origin.
    ciphertext: String,
}

impl SealedSecret {
    /// Seals a value to the recipient in the host's trust directory.
    pub fn seal(
        trust_dir: &Path,
        name: SecretName,
        origins: Vec<Origin>,
        value: &SecretString,
    ) -> Result<Self, Invalid> {
        let recipient: age::pq::Recipient =
            crate::trust::load(&trust_dir.join(Trust::RECIPIENT_FILE), |text| {
                text.trim()
                    .parse()
                    .map_err(|why| invalid!("it is not an age recipient: {why}"))
            })?;
        let deployment = crate::Deployment::load(trust_dir)?.id;
        let secret = Terms {
            deployment,
            name,
            created_at: Timestamp::now(),
            origins,
        };
        secret.validate()?;
        check_value(value.expose_secret())?;

        let plaintext = Zeroizing::new([&secret.header(), value.expose_secret()].concat());
        let ciphertext = age::encrypt(&recipient, plaintext.as_bytes())
            .map_err(|error| invalid!("cannot seal the secret: {error}"))?;
        Ok(Self {
            version: VERSION,
            secret,
            ciphertext: BASE64.encode(ciphertext),
        })
    }

    /// The bytes to sign.
    pub fn to_bytes(&self) -> Vec<u8> {
        write_document(self)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let sealed: Self = read_document("secret", VERSION, MAX_DOCUMENT_BYTES, bytes)?;
        sealed.secret.validate()?;
        Ok(sealed)
    }

    /// The value, if it was sealed to this key under these very terms.
    pub fn open(&self, master_key: &age::pq::Identity) -> Result<SecretString, Invalid> {
        let ciphertext = BASE64.decode(&self.ciphertext).ok();
        let plaintext = ciphertext.and_then(|sealed| age::decrypt(master_key, &sealed).ok());
        let plaintext = plaintext.map(Zeroizing::new).ok_or_else(|| {
            invalid!("the secret is not sealed to this keyvault; check the recipient file and set it again")
        })?;
        let value = plaintext.strip_prefix(self.secret.header().as_bytes());
        let value = value.and_then(|value| str::from_utf8(value).ok());
        let value =
            value.ok_or_else(|| invalid!("the secret was sealed for another name or origin"))?;
        check_value(value)?;
        Ok(value.into())
    }

    pub fn deployment(&self) -> &DeploymentId {
        &self.secret.deployment
    }

    pub fn name(&self) -> &SecretName {
        &self.secret.name
    }

    pub fn created_at(&self) -> Timestamp {
        self.secret.created_at
    }

    pub fn origins(&self) -> &[Origin] {
        &self.secret.origins
    }
}

impl Terms {
    fn header(&self) -> String {
        serde_json::to_string(self).expect("terms have only string keys") + "\n"
    }

    fn validate(&self) -> Result<(), Invalid> {
        if !(1..=MAX_ORIGINS).contains(&self.origins.len()) {
            return Err(invalid!(
                "a secret names 1 to {MAX_ORIGINS} hosts that it may be sent to"
            ));
        }
        Ok(())
    }
}

/// A value goes into an HTTP header, so it must be one that cannot end the header.
fn check_value(value: &str) -> Result<(), Invalid> {
    if !(1..=MAX_VALUE_BYTES).contains(&value.len()) {
        return Err(invalid!(
            "a secret has 1 to {MAX_VALUE_BYTES} bytes; this has {}",
            value.len()
        ));
    }
    if value != value.trim()
        || !value
            .bytes()
            .all(|byte| byte.is_ascii_graphic() || byte == b' ')
    {
        return Err(invalid!(
            "a secret is one line of printable ASCII; check what was pasted"
        ));
    }
    Ok(())
}
