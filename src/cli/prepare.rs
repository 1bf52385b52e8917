//! `meshtune prepare`.

use std::path::PathBuf;

use super::{ConfigArgs, print, with_inputs};
use crate::comm::World;
use crate::data::{self, Split};
use crate::error::{Error, Result};
use crate::remote;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigArgs,
    /// Also write DIR/train.h5 and DIR/validation.h5
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// Also download the model's weights, for compute nodes that have no network
    #[arg(long)]
    fetch_weights: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.config.read()?;
    if arguments.fetch_weights && remote::is_remote(&config.model.path) {
        return Err(Error::config(
            "--fetch-weights",
            "is for hub models; train fetches a scheme:// model into its own folder",
        ));
    }
    with_inputs(&World::alone(), &config, |inputs| {
        // With neither set, it is the training data that is missed.
        let trains = config.data.train.is_some() || config.data.validation.is_none();
        let splits = [
            ("train", trains.then(|| inputs.prepare(Split::Train)).transpose()?),
            ("validation", inputs.prepare_validation()?),
        ];
        for (name, prepared) in splits.iter().filter_map(|(name, prepared)| Some((name, prepared.as_ref()?))) {
            if let Some(folder) = &arguments.to {
                data::copy_to(prepared, &folder.join(format!("{name}.h5")))?;
            }
            print(format_args!("data.{name}\n{}", data::describe(prepared, &inputs.folder)?))?;
        }
        if arguments.fetch_weights { inputs.source(true).map(drop) } else { Ok(()) }
    })
}
