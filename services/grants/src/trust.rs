//! What a deployment believes, read from a directory that only the host can write.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::secret::SealedSecret;
use crate::{Approvers, Change, DeploymentId, Invalid, Namespace, OperatorName, Signers};

/// How far ahead of this clock a document's date may be. A date is also a revision, so one from
/// the future could never be superseded.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

word_enum! {
    /// How much a deployment insists on.
    Posture, "a posture" {
        Hardened = "hardened",
        Demo = "demo",
    }
}

/// The contents of `deployment.toml`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    /// The [`Self::VERSION`] of the newest build that has started this deployment.
    pub version: u32,
    pub id: DeploymentId,
    pub posture: Posture,
    /// How many distinct approvers must sign a change.
    pub quorum: std::num::NonZeroUsize,
    /// When the state was last restored from a backup. No older change counts.
    pub restored_at: Option<Timestamp>,
}

impl Deployment {
    /// Stands for every stored format: the databases, the home's files and all that is sealed. It
    /// rises when any of them changes, so that an older build can refuse before it opens one.
    pub const VERSION: u32 = 1;

    pub fn generate(posture: Posture) -> Self {
        let (id, quorum) = (DeploymentId::generate(), std::num::NonZeroUsize::MIN);
        Self {
            version: Self::VERSION,
            id,
            posture,
            quorum,
            restored_at: None,
        }
    }

    pub fn load(trust_dir: &Path) -> Result<Self, Invalid> {
        load(&trust_dir.join(Trust::DEPLOYMENT_FILE), Self::parse)
    }

    pub fn parse(text: &str) -> Result<Self, Invalid> {
        Self::refuse_newer(text)?;
        from_toml(text)
    }

    /// Reads the version alone, since a newer file may have fields that this build lacks.
    pub fn refuse_newer(text: &str) -> Result<(), Invalid> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match from_toml(text) {
            Ok(Versioned { version }) if version > Self::VERSION => Err(invalid!(
                "it is from a newer Bulkhead (state version {version}, and this build reads up to \
                 {}); upgrade",
                Self::VERSION
            )),
            _ => Ok(()),
        }
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a deployment is a flat table")
    }
}

/// Why a signed document does not count.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum VerifyError {
    #[error("it needs {needed} valid signature(s) from the approvers file, and has {found}")]
    TooFewSignatures { found: usize, needed: usize },
    #[error("it was made for another deployment")]
    OtherDeployment,
    #[error("it is dated in the future; check the clock of the machine that made it")]
    FromTheFuture,
    #[error(transparent)]
    Malformed(#[from] Invalid),
}

/// A change that enough approvers signed, for this deployment.
#[derive(Clone, Debug)]
pub struct VerifiedChange {
    change: Change,
    signers: Signers,
}

impl VerifiedChange {
    pub fn change(&self) -> &Change {
        &self.change
    }

    pub fn into_parts(self) -> (Change, Signers) {
        (self.change, self.signers)
    }
}

/// The deployment's identity and its approvers, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trust {
    pub deployment: Deployment,
    pub approvers: Approvers,
}

impl Trust {
    pub const DEPLOYMENT_FILE: &str = "deployment.toml";
    pub const APPROVERS_FILE: &str = "approvers";
    /// The keyvault's age recipient, to which secrets are sealed.
    pub const RECIPIENT_FILE: &str = "recipient";

    pub fn load(trust_dir: &Path) -> Result<Self, Invalid> {
        let approvers = load(&trust_dir.join(Self::APPROVERS_FILE), str::parse)?;
        Ok(Self {
            deployment: Deployment::load(trust_dir)?,
            approvers,
        })
    }

    /// Checks the signatures, and only then reads the document.
    pub fn verify_change(
        &self,
        document: &[u8],
        signatures: &[impl AsRef<str>],
    ) -> Result<VerifiedChange, VerifyError> {
        let signers = Signers::of(Namespace::Change, document, signatures);
        self.require(&signers, self.deployment.quorum.get())?;
        let change = Change::parse(document.to_vec())?;
        self.check_origin(change.deployment(), change.created_at())?;
        Ok(VerifiedChange { change, signers })
    }

    /// As [`Self::verify_change`], and says who signed. One approver is enough: a secret goes
    /// nowhere until a change names it.
    pub fn verify_secret(
        &self,
        document: &[u8],
        signature: &str,
    ) -> Result<(SealedSecret, OperatorName), VerifyError> {
        let signers = Signers::of(Namespace::Secret, document, &[signature]);
        let signer = self
            .require(&signers, 1)?
            .pop_first()
            .expect("one signer was required");
        let secret = SealedSecret::parse(document)?;
        self.check_origin(secret.deployment(), secret.created_at())?;
        Ok((secret, signer))
    }

    /// Whether these signers are still enough for a change.
    pub fn has_quorum(&self, signers: &Signers) -> bool {
        self.require(signers, self.deployment.quorum.get()).is_ok()
    }

    /// Whether a document was made for this deployment, and not in the future.
    pub fn check_origin(
        &self,
        deployment: &DeploymentId,
        created_at: Timestamp,
    ) -> Result<(), VerifyError> {
        if *deployment != self.deployment.id {
            return Err(VerifyError::OtherDeployment);
        }
        if created_at.duration_since(Timestamp::now()) > MAX_CLOCK_SKEW {
            return Err(VerifyError::FromTheFuture);
        }
        Ok(())
    }

    fn require(
        &self,
        signers: &Signers,
        needed: usize,
    ) -> Result<BTreeSet<OperatorName>, VerifyError> {
        let people = self.approvers.people(signers);
        if people.len() < needed {
            return Err(VerifyError::TooFewSignatures {
                found: people.len(),
                needed,
            });
        }
        Ok(people)
    }
}

/// Reads and parses a host file, naming it in any error.
pub(crate) fn load<T>(
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, Invalid>,
) -> Result<T, Invalid> {
    let text = fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => invalid!("it is not UTF-8 text; save it as UTF-8"),
        _ => invalid!("{error}"),
    });
    text.and_then(|text| parse(&text))
        .map_err(|why| invalid!("cannot use {}: {why}", path.display()))
}

pub(crate) fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, Invalid> {
    toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        invalid!("line {line}: {}", error.message())
    })
}
