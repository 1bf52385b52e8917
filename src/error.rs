//! The one error type, and the exit code that each kind of error gives.

use std::fmt::Display;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub const EXIT_FAILED: u8 = 1;
pub const EXIT_BAD_INPUT: u8 = 2;
/// `EX_TEMPFAIL`: the run has a good checkpoint, and the same command resumes from it.
pub const EXIT_STOPPED: u8 = 75;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting, a file or a launch that cannot work.
    #[error("{0}")]
    Refused(String),
    /// A valid job that failed while it ran.
    #[error("{0}")]
    Failed(String),
    /// All ranks know of a failure, and one of them has printed it.
    #[error("the job failed with exit code {code}")]
    Reported { code: u8 },
}

impl Error {
    /// A setting that is unknown, out of range or at odds with another.
    pub fn config(key: impl Display, problem: impl Display) -> Self {
        Self::Refused(format!("{key}: {problem}"))
    }

    /// Something the user gave us that we cannot use. `place` is a file, with its line or tensor.
    pub fn input(place: impl Display, problem: impl Display) -> Self {
        Self::Refused(format!("{place}: {problem}"))
    }

    /// The message to print, or `None` if a rank has already printed it.
    pub fn message(&self) -> Option<String> {
        match self {
            Self::Reported { .. } => None,
            _ => Some(self.to_string()),
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Refused(_) => EXIT_BAD_INPUT,
            Self::Failed(_) => EXIT_FAILED,
            Self::Reported { code } => *code,
        }
    }
}

/// Adds the path of the file concerned to a library's error.
pub trait FileContext<T> {
    /// The file is the user's, so the failure is bad input.
    fn in_file(self, path: &Path) -> Result<T>;
    /// The file is ours, so the failure is not bad input. The message reads "cannot `action` `path`".
    fn while_trying(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Display> FileContext<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::input(path.display(), error))
    }

    fn while_trying(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Failed(format!("cannot {action} {}: {error}", path.display())))
    }
}
