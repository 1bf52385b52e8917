//! `meshtune export`.

use std::path::PathBuf;

use crate::checkpoint::{self, Checkpoint, Checkpoints};
use crate::config::Dtype;
use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// A checkpoint's folder, or a run's for its newest checkpoint
    checkpoint: PathBuf,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Fold a LoRA adapter into its base, and write a whole model
    #[arg(long)]
    merge: bool,
    /// fp32, bf16 or fp16 [default: the run's output.dtype, or else the base's]
    #[arg(long, value_parser = |word: &str| serde_json::from_value::<Dtype>(word.into()))]
    dtype: Option<Dtype>,
}

pub fn run(Arguments { checkpoint: folder, to, merge, dtype }: Arguments) -> Result<()> {
    if to.exists() && !std::fs::read_dir(&to).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::input(to.display(), "exists and is not an empty folder"));
    }
    let of_run = Checkpoints::of_run(&folder);
    let checkpoint = Checkpoint::open(&of_run.steps()?.first().map_or(folder, |&step| of_run.folder(step)))?;
    checkpoint.verify()?;
    checkpoint::export(&checkpoint, &to, merge, dtype.or(checkpoint.config()?.output.dtype))?;
    log::info!("exported {} to {}", checkpoint.folder.display(), to.display());
    Ok(())
}
