//! Why the guest refuses a call from the gateway.

use std::io;

use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Seal(#[from] bulkhead_seal::Error),
    #[error("the sandbox has not been configured")]
    NotConfigured,
    #[error("the sandbox belongs to another session")]
    OtherSession,
    #[error("the session already has a main command; join it with `bulkhead attach`")]
    MainExists,
    #[error("the session has no main command; run a command in it with `bulkhead exec`")]
    NoMain,
    #[error("cannot write {path} in the sandbox: {source}")]
    Write {
        path: &'static str,
        source: io::Error,
    },
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Malformed(_) | Error::Seal(_) => Code::InvalidArgument,
            Error::NotConfigured | Error::OtherSession | Error::NoMain => Code::FailedPrecondition,
            Error::MainExists => Code::AlreadyExists,
            Error::Write { .. } => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
