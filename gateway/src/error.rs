//! Why a call failed, in words for the person who made it.

use bulkhead_grants::{Invalid, text};
use bulkhead_mesh::Service;
use tonic::{Code, Status};

const MAX_PEER_MESSAGE_BYTES: usize = 4096;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    NotFound(String),
    /// The request is sound, but not in the present state.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Exhausted(String),
    /// Trying again may work.
    #[error("{0}")]
    Unavailable(String),
    /// The sandbox ended under the call.
    #[error("{0}")]
    Ended(String),
    #[error("the {0} does not answer; run `bulkhead doctor`")]
    Down(Service),
    /// The refusal of another service or of a guest, already escaped.
    #[error("{1}")]
    Refused(Code, String),
    #[error("the gateway cannot use its database; check the free disk space")]
    Storage(#[from] sqlx::Error),
    #[error("the gateway's record of {0} is damaged; restore a backup with `bulkhead restore`")]
    Damaged(&'static str),
}

impl Error {
    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::Invalid(Invalid::new(message))
    }

    pub fn from_peer(service: Service, status: &Status) -> Self {
        // A status has a source only when it was made here, from a failed connection.
        if std::error::Error::source(status).is_some() {
            tracing::debug!(%service, ?status, "a mesh call failed");
            return Self::Down(service);
        }
        let message = text::escape_prose(cut(status.message(), MAX_PEER_MESSAGE_BYTES));
        Self::Refused(status.code(), message.into_owned())
    }

    pub fn code(&self) -> Code {
        match self {
            Self::Invalid(_) => Code::InvalidArgument,
            Self::NotFound(_) => Code::NotFound,
            Self::Conflict(_) => Code::FailedPrecondition,
            Self::Denied(_) => Code::PermissionDenied,
            Self::Exhausted(_) => Code::ResourceExhausted,
            Self::Unavailable(_) | Self::Down(_) | Self::Storage(_) => Code::Unavailable,
            Self::Ended(_) => Code::Aborted,
            Self::Refused(code, _) => *code,
            Self::Damaged(_) => Code::DataLoss,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        if matches!(error, Error::Storage(_) | Error::Damaged(_)) {
            tracing::error!(?error, "{error}");
        }
        Self::new(error.code(), error.to_string())
    }
}

/// The longest start of `text` that fits.
pub fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
