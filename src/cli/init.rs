//! `meshtune init`.

use super::inputs::with_fetch_folder;
use super::plan::MAX_RANKS;
use super::print;
use crate::comm::World;
use crate::error::Result;
use crate::init::{self, Request};
use crate::plan::ClusterShape;

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder or hub id
    model: String,
    /// Files, a folder, a glob or hf://datasets/OWNER/NAME
    #[arg(required = true)]
    data: Vec<String>,
    /// The ranks that the job will have, over all nodes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS))]
    ranks: u32,
    #[command(flatten)]
    cluster: ClusterShape,
}

pub fn run(Arguments { model, data, ranks, cluster }: &Arguments) -> Result<()> {
    with_fetch_folder(&World::alone(), |fetched| {
        print(init::write_config(&Request { model, data, ranks: *ranks as usize, cluster, fetched })?)
    })
}
