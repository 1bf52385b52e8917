//! `manifest.json`. These types are a released format: a new field needs a default, and a renamed one
//! needs `#[serde(rename)]`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::damage::read_stored;
use super::names::{MANIFEST_FILE, shard_file};
use crate::config::Dtype;
use crate::data::{HubCommits, Position};
use crate::error::{Error, FileContext, Result};
use crate::files::Staged;
use crate::mesh::{Axes, Slice};
use crate::model::{ExpertFiles, Lora};
use crate::optim::LossScale;
use crate::parallel::zero::State;

const VERSION: u32 = 1;
/// Stands in for the manifest's own checksum while that is computed.
const BLANK_CHECKSUM: &str = "0000000000000000";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    checksum: String,
    #[serde(flatten)]
    pub progress: Progress,
    /// The shards come first, by rank, and then the other files.
    pub files: Vec<StoredFile>,
    pub tensors: BTreeMap<String, TensorEntry>,
}

/// The fields that every version will have.
#[derive(Deserialize)]
struct Envelope {
    version: u32,
    checksum: String,
}

/// The text of a manifest of any version that has passed its checksum.
struct VerifiedText {
    version: u32,
    text: String,
}

/// All that a resume needs besides the tensors and the config.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub step: u64,
    pub position: Position,
    pub loss_scale: Option<LossScale>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plateau: Option<Plateau>,
    #[serde(flatten)]
    pub provenance: Provenance,
}

/// How the validations so far have gone, for `train.patience`. That of the checkpoint's own step may be still to come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plateau {
    /// The fingerprint of the rows that they were on.
    pub data_fingerprint: String,
    pub last_step: Option<u64>,
    pub lowest_loss: Option<f64>,
    /// The validations since the one with that loss.
    pub length: u64,
}

impl Progress {
    pub fn has_exhausted(&self, patience: Option<u64>) -> bool {
        self.plateau.as_ref().zip(patience).is_some_and(|(plateau, patience)| plateau.length >= patience)
    }
}

impl Plateau {
    /// Counts the validation after `step`, unless it has been counted.
    pub fn record(&mut self, step: u64, loss: f64) {
        if self.last_step.replace(step) == Some(step) {
            return;
        }
        if loss.is_finite() && self.lowest_loss.is_none_or(|lowest| loss < lowest) {
            self.lowest_loss = Some(loss);
            self.length = 0;
        } else {
            self.length += 1;
        }
    }
}

/// What the checkpoint was trained from and on. It stays the same throughout a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Provenance {
    pub mesh: Axes,
    pub on_gpu: bool,
    /// The date that chat templates see.
    pub today: String,
    pub data_fingerprint: String,
    /// The version of the rules by which rows became the tokens that the fingerprint covers.
    #[serde(default = "first_data_rules")]
    pub data_rules: u32,
    #[serde(default, skip_serializing_if = "HubCommits::is_empty")]
    pub dataset_commits: HubCommits,
    pub base: Base,
    pub lora: Option<Lora>,
    /// Under DPO, the hash of the reference model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base {
    pub folder: PathBuf,
    /// `model.revision` as the user gave it. The config beside the manifest has the commit that it resolved to.
    pub requested_revision: Option<String>,
    pub hash: String,
    pub dtype: Dtype,
    /// The size of its tensors that an export takes along, such as a vision tower's.
    #[serde(default)]
    pub carried_bytes: u64,
    #[serde(default, skip_serializing_if = "ExpertFiles::is_default")]
    pub expert_files: ExpertFiles,
    /// The ids of the tokens that the run added to it.
    #[serde(default, skip_serializing_if = "Range::is_empty")]
    pub new_tokens: Range<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFile {
    pub name: String,
    pub bytes: u64,
    /// How many bytes the checksum covers, from the start: a shard's header, or all of any other file.
    pub checked_bytes: u64,
    pub checksum: String,
}

#[derive(Serialize, Deserialize)]
pub struct TensorEntry {
    pub shape: Vec<usize>,
    #[serde(rename = "boxes")]
    pub slices: Vec<StoredSlice>,
}

/// A slice of a global tensor in a rank's shard: its weights, then its two moments, each in fp32.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredSlice {
    pub rank: usize,
    #[serde(flatten)]
    pub slice: Slice,
    pub offset: u64,
    /// There is one for each [`State`], in the order of `State::ALL`.
    pub checksums: [String; 3],
}

fn first_data_rules() -> u32 {
    1
}

pub fn hex(checksum: u64) -> String {
    format!("{checksum:016x}")
}

impl Manifest {
    pub fn new(progress: Progress) -> Self {
        Self {
            version: VERSION,
            checksum: BLANK_CHECKSUM.into(),
            progress,
            files: Vec::new(),
            tensors: BTreeMap::new(),
        }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(MANIFEST_FILE);
        self.check_coverage(&path).map_err(|error| Error::Failed(error.to_string()))?;
        let text = serde_json::to_string(self).while_trying("write", &path)?;
        let checksum = hex(xxh3_64(text.as_bytes()));
        Staged::write(&path, text.replacen(BLANK_CHECKSUM, &checksum, 1).as_bytes())
    }

    fn read_text(path: &Path) -> Result<VerifiedText> {
        let bytes = read_stored(path, |mut file| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map(|_| bytes)
        })?;
        let text = String::from_utf8(bytes).in_file(path)?;
        let Envelope { version, checksum } = serde_json::from_str(&text).in_file(path)?;
        if hex(xxh3_64(text.replacen(&checksum, BLANK_CHECKSUM, 1).as_bytes())) != checksum {
            return Err(Error::input(path.display(), "fails its checksum"));
        }
        Ok(VerifiedText { version, text })
    }

    pub fn refuse_if_newer(folder: &Path) -> Result<()> {
        match Self::read_text(&folder.join(MANIFEST_FILE)) {
            Ok(VerifiedText { version, .. }) if version > VERSION => Err(Error::input(
                folder.display(),
                format!("has format version {version}, which needs a newer meshtune"),
            )),
            Err(unreadable @ Error::Failed(_)) => Err(unreadable),
            _ => Ok(()),
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        Self::refuse_if_newer(folder)?;
        let path = folder.join(MANIFEST_FILE);
        let manifest: Self = serde_json::from_str(&Self::read_text(&path)?.text).in_file(&path)?;
        manifest.check_coverage(&path)?;
        Ok(manifest)
    }

    /// Every stored slice with its tensor's name, in the same order on every rank.
    pub fn slices(&self) -> impl Iterator<Item = (&str, &StoredSlice)> {
        self.tensors.iter().flat_map(|(name, tensor)| tensor.slices.iter().map(move |stored| (name.as_str(), stored)))
    }

    fn check_coverage(&self, path: &Path) -> Result<()> {
        for (name, tensor) in &self.tensors {
            let whole = Slice::whole(&tensor.shape);
            let covered: usize = tensor.slices.iter().map(|stored| stored.slice.overlap(&whole).len()).sum();
            if covered != whole.len() {
                return Err(Error::input(path.display(), format!("the slices of {name} do not add up to the tensor")));
            }
        }
        Ok(())
    }
}

impl StoredFile {
    pub fn of(name: String, bytes: &[u8]) -> Self {
        Self { name, bytes: bytes.len() as u64, checked_bytes: bytes.len() as u64, checksum: hex(xxh3_64(bytes)) }
    }

    pub fn verify(&self, folder: &Path) -> Result<()> {
        let path = folder.join(&self.name);
        let (bytes, checksum) = read_stored(&path, |mut file| {
            Ok((file.metadata()?.len(), checksum_of_next(&mut file, self.checked_bytes)?))
        })?;
        if bytes != self.bytes {
            return Err(Error::input(path.display(), format!("has {bytes} bytes, not {}", self.bytes)));
        }
        if checksum == self.checksum { Ok(()) } else { Err(Error::input(path.display(), "fails its checksum")) }
    }
}

impl StoredSlice {
    pub fn state_bytes(slice: &Slice) -> u64 {
        (slice.len() * size_of::<f32>()) as u64
    }

    pub fn offset_of(&self, state: State) -> u64 {
        self.offset + state as u64 * Self::state_bytes(&self.slice)
    }

    pub fn verify(&self, folder: &Path, tensor: &str) -> Result<()> {
        let path = folder.join(shard_file(self.rank));
        let checksums: Vec<String> = read_stored(&path, |mut file| {
            file.seek(SeekFrom::Start(self.offset))?;
            State::ALL.iter().map(|_| checksum_of_next(&mut file, Self::state_bytes(&self.slice))).collect()
        })?;
        if checksums != self.checksums {
            return Err(Error::input(path.display(), format!("a slice of {tensor} fails its checksum")));
        }
        Ok(())
    }
}

fn checksum_of_next(file: &mut File, bytes: u64) -> std::io::Result<String> {
    let mut hash = Xxh3::new();
    std::io::copy(&mut std::io::BufReader::with_capacity(1 << 20, file.take(bytes)), &mut hash)?;
    Ok(hex(hash.digest()))
}
