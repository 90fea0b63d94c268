//! Why the keyvault refuses. No message holds a value or a key.

use bulkhead_enforcer::{LedgerError, OutboxError};
use bulkhead_grants::{GrantId, Invalid, Origin, SecretName, SessionId, VerifyError};
use tonic::{Code, Status};

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the keyvault is sealed; run `bulkhead unseal`")]
    Sealed,
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Untrusted(Invalid),
    #[error("the secret is refused: {0}")]
    Unverified(#[from] VerifyError),
    #[error(
        "the secret {0} was set or deleted after this document was made; check the clock, \
         and run `bulkhead secret set {0}` again"
    )]
    Stale(SecretName),
    #[error("there is no secret {0}; see `bulkhead secret list`")]
    NoSuchSecret(SecretName),
    #[error("the grant {0} is not active; see `bulkhead grant list`")]
    InactiveGrant(GrantId),
    #[error("the grant {0} sends no secret to {1}; see `bulkhead grant list`")]
    NotGranted(GrantId, Origin),
    #[error("the secret {0} is not set; run `bulkhead secret set {0} --host {1}`")]
    NotSet(SecretName, Origin),
    #[error("the secret {0} may not be sent to {1}; run `bulkhead secret set {0} --host {1}`")]
    OtherOrigin(SecretName, Origin),
    #[error("the stored secret {0} is damaged; set it again, or run `bulkhead secret rm {0}`")]
    DamagedSecret(String),
    #[error("session {0} has no key; see `bulkhead session list`")]
    NoSessionKey(SessionId),
    #[error("the key of session {0} was destroyed; start another session")]
    DestroyedSessionKey(SessionId),
    #[error("the stored key of session {0} is damaged; run `bulkhead session rm {0}`")]
    DamagedSessionKey(String),
    #[error(
        "the audit chain does not continue from the keyvault's head; run `bulkhead audit verify`"
    )]
    OtherAuditHead,
    #[error("too many recall streams are open")]
    TooManyWatchers,
    #[error("a recall was not acknowledged in time; drop every lease and watch again")]
    Unacknowledged,
    #[error("the keyvault's store cannot be used; check the free disk space")]
    Storage(#[from] sqlx::Error),
    #[error("the keyvault was interrupted; try again")]
    Interrupted(#[from] tokio::task::JoinError),
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error(transparent)]
    Outbox(#[from] OutboxError),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use Error::*;
        let code = match error {
            Ledger(error) => return error.into(),
            Outbox(error) => return error.into(),
            Invalid(_) | Unverified(VerifyError::Malformed(_)) => Code::InvalidArgument,
            Unverified(_) | InactiveGrant(_) | NotGranted(..) | OtherOrigin(..) => {
                Code::PermissionDenied
            }
            Sealed | Untrusted(_) | Stale(_) | OtherAuditHead => Code::FailedPrecondition,
            NoSuchSecret(_) | NotSet(..) | NoSessionKey(_) | DestroyedSessionKey(_) => {
                Code::NotFound
            }
            DamagedSecret(_) | DamagedSessionKey(_) => Code::DataLoss,
            TooManyWatchers => Code::ResourceExhausted,
            Unacknowledged => Code::DeadlineExceeded,
            Storage(_) | Interrupted(_) => Code::Unavailable,
        };
        if matches!(code, Code::DataLoss | Code::Unavailable) {
            tracing::error!(?error, "{error}");
        }
        Self::new(code, error.to_string())
    }
}
