//! `run.json`: how long a run is, and how its last job left it.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::error::{Error, FileContext, Result};
use crate::files::Staged;

pub const FILE: &str = "run.json";
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunState {
    /// A killed job leaves this state behind too. Only the lock's heartbeat tells it from a live one.
    Running,
    Stopped,
    Finished,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunStatus {
    version: u32,
    pub total_steps: u64,
    pub state: RunState,
}

impl RunStatus {
    pub fn new(total_steps: u64, state: RunState) -> Self {
        Self { version: VERSION, total_steps, state }
    }

    /// Replaces the file in one step. Only the holder of the run's lock may call this.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let text = serde_json::to_string(self).expect("a status is plain data");
        Staged::write(&dir.join(FILE), format!("{text}\n").as_bytes())
    }

    /// Returns `None` if no job has come far enough to write one.
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let path = dir.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.in_file(&path)?,
        };
        let Versioned { version } = serde_json::from_slice(&bytes).in_file(&path)?;
        if version > VERSION {
            return Err(Error::input(path.display(), format!("version {version} needs a newer meshtune")));
        }
        serde_json::from_slice(&bytes).map(Some).in_file(&path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_has_its_documented_form() {
        let folder = tempfile::tempdir().unwrap();
        let dir = folder.path();
        assert_eq!(RunStatus::read(dir).unwrap(), None);
        RunStatus::new(7, RunState::Running).write(dir).unwrap();
        RunStatus::new(9, RunState::Stopped).write(dir).unwrap();
        let text = fs::read_to_string(dir.join(FILE)).unwrap();
        assert_eq!(text, "{\"version\":1,\"total_steps\":9,\"state\":\"stopped\"}\n");
        assert_eq!(RunStatus::read(dir).unwrap(), Some(RunStatus::new(9, RunState::Stopped)));
        assert_eq!(fs::read_dir(dir).unwrap().count(), 1);

        fs::write(dir.join(FILE), r#"{"version": 2, "state": "paused"}"#).unwrap();
        assert!(RunStatus::read(dir).unwrap_err().to_string().contains("needs a newer meshtune"));
    }
}
