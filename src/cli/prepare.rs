//! `meshtune prepare`.

use std::path::PathBuf;

use super::{ConfigArgs, print, with_inputs};
use crate::comm::World;
use crate::data::{self, Split};
use crate::error::{Error, Result};
use crate::remote;
use crate::train::frozen_head;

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
        // If neither split is set, preparing the training data gives the error that `data.train` is missing.
        let wants_train = config.data.train.is_some() || config.data.validation.is_none();
        let train = if wants_train { Some(inputs.prepare(Split::Train)?) } else { None };
        let validation = inputs.prepare_validation()?;
        for (name, prepared) in [("train", &train), ("validation", &validation)] {
            let Some(prepared) = prepared else { continue };
            if let Some(folder) = &arguments.to {
                data::copy_to(prepared, &folder.join(format!("{name}.h5")))?;
            }
            print(format_args!("data.{name}\n{}", data::describe(prepared, &inputs.folder)?))?;
        }
        if arguments.fetch_weights || (frozen_head::is_frozen(&inputs.model) && inputs.has_weights()) {
            let source = inputs.source(true)?;
            if let Some(train) = &train {
                frozen_head::check(&inputs, &source, train)?;
            }
        }
        Ok(())
    })
}
