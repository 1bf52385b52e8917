//! Checkpoints: a shard from each rank, and a manifest of the global boxes in them. `docs/formats.md` has the format.

mod audit;
mod damage;
mod export;
mod folder;
mod manifest;
mod saver;
mod shard;
mod writer;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use tch::Kind;

use crate::config::Config;
use crate::error::{Error, FileContext, Result};
use crate::files::retrying;
use crate::hub::ModelFolder;
use crate::hub::weights::{Part, StoredTensor};
use crate::mesh::Slice;
use crate::model::Model;
use crate::parallel::zero::State;
use audit::Audit;
pub use damage::{agree_on_damage, is_still_whole};
pub use export::{export, remove_unfinished_export};
pub use folder::{Checkpoints, set_aside};
use manifest::Manifest;
pub use manifest::{Base, FILE as MANIFEST_FILE, Progress, Provenance};
pub use saver::{Hooks, SaveTimes, Saver};

pub const CONFIG_FILE: &str = "config.toml";
/// The base's config, tokenizer and other small files.
const BASE_FOLDER: &str = "base";
/// Where `checkpoint.export` puts a loadable model.
pub const MODEL_FOLDER: &str = "model";

pub struct Checkpoint {
    pub folder: PathBuf,
    manifest: Manifest,
    audit: RefCell<Audit>,
}

impl Checkpoint {
    /// Reads and checks the manifest, but none of the files that it lists.
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { folder: folder.into(), manifest: Manifest::read(folder)?, audit: RefCell::default() })
    }

    /// Fails for a whole checkpoint of a later format, which must not be passed over as damaged.
    pub fn refuse_if_newer(folder: &Path) -> Result<()> {
        Manifest::refuse_if_newer(folder)
    }

    pub fn progress(&self) -> &Progress {
        &self.manifest.progress
    }

    /// Has the base's small files, with the chat template that the run trains with.
    pub fn side_files(&self) -> ModelFolder {
        ModelFolder { dir: self.folder.join(BASE_FOLDER), revision: None }
    }

    /// The resolved config of the job that wrote it.
    pub fn config(&self) -> Result<Config> {
        let path = self.folder.join(CONFIG_FILE);
        Config::from_table(damage::read_stored(&path, std::io::read_to_string)?.parse().in_file(&path)?, &[])
    }

    /// Checks one of `parts` disjoint shares of the files: their sizes, and all that is in them but the boxes.
    pub fn verify_files(&self, part: usize, parts: usize) -> Result<()> {
        self.manifest.files.iter().skip(part).step_by(parts).try_for_each(|file| file.verify(&self.folder))
    }

    /// Checks the whole checkpoint against its checksums.
    pub fn verify(&self) -> Result<()> {
        self.verify_files(0, 1)?;
        self.manifest.boxes().try_for_each(|(name, stored)| stored.verify(&self.folder, name))
    }

    /// Checks that it holds exactly what `model` trains.
    pub fn check_fits(&self, model: &Model) -> Result<()> {
        let (wanted, tensors) = (Vec::from_iter(model.parameters.trained()), &self.manifest.tensors);
        let misfit =
            wanted.iter().find(|piece| tensors.get(&piece.name).is_none_or(|tensor| tensor.shape != piece.shape));
        let extra = || tensors.keys().find(|name| wanted.iter().all(|piece| piece.name != **name));
        match misfit.map(|piece| &piece.name).or_else(extra) {
            Some(name) => Err(Error::input(
                self.folder.display(),
                format!("is of another model or adapter, as tensor {name} shows; use a new output.dir"),
            )),
            None => Ok(()),
        }
    }

    /// For files that have been verified, so an error here is the file system's and no damage.
    fn read_unchecked(&self, name: &str, state: State, slice: &Slice) -> Result<tch::Tensor> {
        let tensor = &self.manifest.tensors[name];
        let parts = tensor.boxes.iter().filter(|stored| !stored.slice.overlap(slice).is_empty());
        let parts = parts.map(|stored| Part {
            file: self.folder.join(shard::file_name(stored.rank)),
            offset: stored.offset_of(state),
            slice: stored.slice.clone(),
        });
        let stored = StoredTensor { kind: Kind::Float, shape: tensor.shape.clone(), parts: parts.collect() };
        retrying(|| stored.read(slice)).map_err(|error| Error::Failed(format!("cannot read {error}")))
    }
}
