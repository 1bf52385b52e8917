//! What the commands that take a config share: reading it, and opening the model and data that it names.

use std::path::{Path, PathBuf};

use super::sweep;
use crate::comm::{World, watchdog};
use crate::config::{Config, Difference};
use crate::error::{Error, Result};
use crate::files;
use crate::train::{Inputs, KeptOnResume};

#[derive(clap::Args)]
pub struct ConfigArgs {
    /// A TOML file
    config: PathBuf,
    /// Settings that replace the file's, such as optimizer.lr=1e-5
    #[arg(value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl ConfigArgs {
    /// Reads the config, for a command that one process runs.
    pub fn read(&self) -> Result<Config> {
        if self.config.to_string_lossy().contains('=') && !self.config.exists() {
            return Err(Error::input(self.config.display(), "is no file; the TOML config comes before any override"));
        }
        let mut config = Config::load(&self.config, &self.overrides)?;
        sweep::place_task(&mut config, &self.config);
        Ok(config)
    }

    /// Reads the config on every rank, starts the watchdog, and checks that all ranks have the same config.
    pub fn load(&self, world: &World) -> Result<Config> {
        let config = world.on_all_ranks("reading the config", || self.read())?;
        watchdog::start(config.parallel.timeout);
        let rank_zero_toml: String =
            world.on_rank_zero("comparing the configs", || Ok(config.to_table().to_string()))?;
        world.on_all_ranks("comparing the configs", || {
            let rank_zero_config = Config::from_table(rank_zero_toml.parse().expect("rank 0 wrote TOML"), &[])?;
            match rank_zero_config.differences(&config).first() {
                Some(Difference { key, description }) => {
                    Err(Error::config(key, format!("the ranks disagree (on rank 0 it {description} here)")))
                }
                None => Ok(()),
            }
        })?;
        Ok(config)
    }
}

/// Opens the inputs for a command that has no run folder.
pub fn with_inputs<T>(world: &World, config: &Config, command: impl FnOnce(Inputs) -> Result<T>) -> Result<T> {
    with_fetch_folder(world, |fetched| Inputs::open(world, config, fetched, KeptOnResume::default()).and_then(command))
}

/// Gives such a command a temporary folder for remote inputs.
pub fn with_fetch_folder<T>(world: &World, command: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    // The folder is in the working directory so that the other ranks can see it. Only a fetch creates it.
    let fetched = PathBuf::from(format!(".meshtune-fetched-{}", std::process::id()));
    let result = command(&fetched);
    if world.is_rank_zero() {
        files::discard(&fetched);
    }
    result
}
