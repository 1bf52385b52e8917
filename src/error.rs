//! The one error type, and the exit code that each kind of error gives.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub const EXIT_FAILED: u8 = 1;
pub const EXIT_BAD_INPUT: u8 = 2;
/// `EX_TEMPFAIL`: the run has a good checkpoint, and the same command goes on from it.
pub const EXIT_STOPPED: u8 = 75;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting that is unknown, out of range or at odds with another.
    #[error("{key}: {problem}")]
    Config { key: String, problem: String },
    /// Something the user gave us that we cannot use. `place` is a file, with its line or tensor.
    #[error("{place}: {problem}")]
    Input { place: String, problem: String },
    /// The job was started in a way that cannot work.
    #[error("{0}")]
    Launch(String),
    /// A file of our own could not be read or written.
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: std::io::Error },
    /// A good job that could not go on.
    #[error("{0}")]
    Failed(String),
    /// All ranks have heard of a failure, and one of them has printed it.
    #[error("the job failed with exit code {code}")]
    Reported { code: u8 },
}

impl Error {
    pub fn config(key: impl Display, problem: impl Display) -> Self {
        Self::Config { key: key.to_string(), problem: problem.to_string() }
    }

    pub fn input(place: impl Display, problem: impl Display) -> Self {
        Self::Input { place: place.to_string(), problem: problem.to_string() }
    }

    /// What is still to be printed.
    pub fn message(&self) -> Option<String> {
        (!matches!(self, Self::Reported { .. })).then(|| self.to_string())
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Config { .. } | Self::Input { .. } | Self::Launch(_) => EXIT_BAD_INPUT,
            Self::Io { .. } | Self::Failed(_) => EXIT_FAILED,
            Self::Reported { code } => *code,
        }
    }
}

/// Names the file behind a library's error.
pub trait FileContext<T> {
    /// The file is the user's, so the failure is bad input.
    fn in_file(self, path: &Path) -> Result<T>;
    /// The file is ours, so the failure is the machine's: "cannot `action` `path`".
    fn while_trying(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Display> FileContext<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::input(path.display(), error))
    }

    fn while_trying(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io { action, path: path.into(), source: std::io::Error::other(error.to_string()) })
    }
}
