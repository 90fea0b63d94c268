//! Every way in which a call can fail, worded for the person who made it.

use std::io;
use std::path::PathBuf;

use bulkhead_enforcer::{LedgerError, OutboxError};
use bulkhead_grants::{GroupName, Invalid, SessionId};
use tonic::{Code, Status};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("that runtime is unknown; use runsc or runc")]
    UnknownRuntime,
    #[error("\"{0}\" is not an image name; `docker images` lists them")]
    BadImageName(String),
    #[error(
        "there is no group `{0}`; create it with `bulkhead change submit --kind persona --group \
         {0}`, then approve that change"
    )]
    UnknownGroup(GroupName),
    #[error("there is no session {0}; `bulkhead session list` shows them")]
    UnknownSession(SessionId),
    #[error("the engine has no image `{0}`, and Bulkhead never pulls; build or `docker pull` it")]
    UnknownImage(String),
    #[error(
        "the image that was approved as `{name}` ({id}) is no longer on the engine; load it \
         again, or approve another with `bulkhead change submit --kind image`"
    )]
    ImageGone { name: String, id: String },
    #[error("the image cannot be sealed, as {0}; rebuild it without that and approve it again")]
    UnsafeImage(String),
    #[error("the hardened posture runs only gVisor; leave out `--runtime runc`")]
    RuncForbidden,
    #[error(
        "the engine has no gVisor runtime (runsc); install it with `make gvisor`, or try Bulkhead \
         without it with `bulkhead up --demo`"
    )]
    NoGvisor,
    #[error(
        "the engine's runsc runtime lacks the argument --host-uds=open, so no sandbox could reach \
         its sockets; add it with `make gvisor`"
    )]
    NoHostSockets,
    #[error(
        "this session has a disk workspace, which `{0}` is no longer granted; submit `bulkhead \
         change submit --kind workspace --group {0} --value disk`, and approve it"
    )]
    DiskNotGranted(GroupName),
    #[error("this session's volume is gone from the engine; run `bulkhead session rm {0}`")]
    WorkspaceGone(SessionId),
    #[error("a scratch workspace has no volume to copy from")]
    NoVolume,
    #[error("a grant of this sandbox ended while it was starting; see `bulkhead grant list`")]
    GrantEnded,
    #[error("that sandbox cannot be claimed, as {0}; create another")]
    Unclaimable(&'static str),
    #[error(
        "{0} sandboxes are running, which is the most allowed; stop one with `bulkhead session \
         stop ID`, or raise BULKHEAD_MAX_SESSIONS"
    )]
    AtCapacity(usize),
    #[error(
        "{} is not a directory that the isolator controls; remove the session and start another",
        .0.display()
    )]
    ForeignDirectory(PathBuf),
    #[error("the engine has a `{0}` that is not this deployment's; remove or rename it")]
    ForeignObject(String),
    #[error(
        "the engine did not build the sandbox as asked ({0}), so it was destroyed; check the \
         engine's settings and the warnings of `docker info`"
    )]
    NotAsAsked(String),
    #[error("cannot reach the Docker engine ({0}); check that it runs, with `docker info`")]
    EngineDown(String),
    #[error("the Docker engine refused: {0}")]
    EngineRefused(String),
    #[error("the isolator is shutting down; try again when it is back")]
    Interrupted,
    #[error("the isolator cannot use its files ({0}); check the free disk space")]
    Files(#[from] io::Error),
    #[error("the isolator cannot use its database ({0}); check the free disk space")]
    Storage(#[from] sqlx::Error),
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
            Invalid(_) | UnknownRuntime | BadImageName(_) => Code::InvalidArgument,
            UnknownGroup(_) | UnknownSession(_) | UnknownImage(_) => Code::NotFound,
            RuncForbidden | DiskNotGranted(_) | GrantEnded => Code::PermissionDenied,
            AtCapacity(_) => Code::ResourceExhausted,
            ImageGone { .. }
            | UnsafeImage(_)
            | NoGvisor
            | NoHostSockets
            | WorkspaceGone(_)
            | Unclaimable(_)
            | NoVolume => Code::FailedPrecondition,
            ForeignDirectory(_) | ForeignObject(_) | NotAsAsked(_) | EngineRefused(_) => {
                tracing::error!("{error}");
                Code::FailedPrecondition
            }
            EngineDown(_) | Interrupted | Files(_) | Storage(_) => {
                tracing::error!("{error}");
                Code::Unavailable
            }
        };
        Self::new(code, error.to_string())
    }
}
