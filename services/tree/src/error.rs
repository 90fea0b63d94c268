//! Why work on a tree failed. The messages quote untrusted names, so escape them to show them.

use std::io;

use crate::TreePath;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path}: {cause}")]
    Io { path: TreePath, cause: io::Error },
    #[error("{0} is a link or a file where a folder is needed; links are never followed")]
    NotAFolder(TreePath),
    #[error("the path `{0}` {1}")]
    BadPath(String, &'static str),
    #[error("the stream of files is malformed: {0}")]
    Malformed(String),
    #[error("there are more than {0}; ignore some in .gitignore, or copy less at a time")]
    TooMuch(String),
    #[error("{0} changed while it was being used; try again")]
    Unsteady(TreePath),
    #[error("the transfer broke off: {0}")]
    Transfer(io::Error),
    #[error("cannot use the record of what was copied in: {0}")]
    Record(io::Error),
    #[error(
        "an unfinished apply could not be undone, as {path} has changed since; take what you \
         need from {stage}, delete that folder and try again"
    )]
    Stranded { path: TreePath, stage: String },
}

impl Error {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// Names the path at which a call failed.
pub(crate) trait At<T> {
    fn at(self, path: &TreePath) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &TreePath) -> Result<T> {
        self.map_err(|cause| Error::Io {
            path: path.clone(),
            cause: cause.into(),
        })
    }
}
