//! Finding the model and the data. Rank 0 fetches and tokenizes, and the other ranks open what it found.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::model::{check_against_files, read_model};
use super::same_files::SameFiles;
use crate::comm::{World, host_name};
use crate::config::{self, Config, Init, OneOrMany, Source, entries};
use crate::data::{self, HubCommits, HubPath, Mix, Split, Target};
use crate::error::{Error, Result};
use crate::hub::{CONFIG, ModelFolder, Need, weights};
use crate::model::{InitialWeights, Lora, Model, edit_base, edits_need_tokenizer, require_adapters_tokens};
use crate::remote;

pub struct Inputs<'a> {
    pub(super) world: &'a World,
    pub(super) config: &'a Config,
    same_files: SameFiles<'a>,
    /// Where `scheme://` paths are fetched to.
    pub(super) fetched: PathBuf,
    /// The revision that the hub was asked for.
    revision: Option<String>,
    pub folder: ModelFolder,
    pub model: Model,
    /// A folder with the chat template of `lora.init_from`, if that has one.
    adapter: Option<ModelFolder>,
    /// The date that chat templates see.
    pub today: String,
    pub dataset_commits: RefCell<HubCommits>,
}

/// What a resumed run keeps from its first job.
#[derive(Default)]
pub struct KeptOnResume {
    pub revision: Option<String>,
    pub today: Option<String>,
    pub dataset_commits: HubCommits,
    pub lora: Option<Lora>,
    /// A folder with the template that the run took from `lora.init_from`, which may be gone by now.
    pub template_folder: Option<ModelFolder>,
}

/// Each path or glob that the config names for either split.
fn data_patterns(settings: &config::Data) -> Vec<(Split, String)> {
    let mut patterns = Vec::new();
    for source in settings.sources().expect("the config has been checked") {
        for split in [Split::Train, Split::Validation] {
            patterns.extend(split.patterns(&source.settings).into_iter().flatten().map(|path| (split, path.clone())));
        }
    }
    patterns
}

pub fn any_remote(config: &Config) -> bool {
    remote::is_remote(&config.model.path) || data_patterns(&config.data).iter().any(|(_, path)| remote::is_remote(path))
}

pub(super) fn local_path(config: &Config, path: &str, fetched: &Path) -> Result<String> {
    Ok(if remote::is_remote(path) {
        remote::fetch(&config.remote, path, fetched, config.parallel.timeout.0)?.to_string_lossy().into()
    } else {
        path.into()
    })
}

/// Only rank 0 reads the data, so other nodes may lack it. But where they have the path, it must hold the same files.
fn require_same_data(world: &World, same_files: &SameFiles, settings: &config::Data) -> Result<()> {
    for (split, pattern) in data_patterns(settings).into_iter().filter(|(_, path)| !remote::is_remote(path)) {
        let paths = Some(OneOrMany::One(pattern.clone()));
        let alone = config::Data { train: paths.clone(), validation: paths, ..config::Data::default() };
        same_files.require(split.key(), &pattern, || match data::data_files(&alone, split) {
            Ok(data_files) => Some(data_files.into_iter().map(|data_file| data_file.path).collect()),
            Err(_) => (Path::new(&pattern).is_relative() && !world.is_rank_zero()).then(Vec::new),
        })?;
    }
    Ok(())
}

/// A multimodal model's export can only take along what its `base` has.
fn warn_of_missing_parts(base: Option<&Path>) {
    const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
    match base {
        None => log::warn!("with model.init = \"random\", the export will have no weights for this model's towers"),
        Some(folder) if !PROCESSOR_FILES.iter().any(|name| folder.join(name).exists()) => log::warn!(
            "{} has no {}, so the export will have no processor for images or audio",
            folder.display(),
            PROCESSOR_FILES.join(" or ")
        ),
        Some(_) => {}
    }
}

impl<'a> Inputs<'a> {
    /// Reads the model's config, and none of its weights.
    pub fn open(world: &'a World, config: &'a Config, fetched: &Path, kept: KeptOnResume) -> Result<Self> {
        let same_files = SameFiles::new(world);
        require_same_data(world, &same_files, &config.data)?;
        let revision = kept.revision.or(config.model.revision.clone());
        let adapter =
            config.lora.as_ref().and_then(|lora| lora.init_from.clone()).map(|dir| ModelFolder::new(dir, None));
        let (folder, tokens, today) = world.on_rank_zero("fetching the model's config", || {
            let need = if edits_need_tokenizer(config) { Need::Tokenizer } else { Need::Config };
            let mut folder =
                ModelFolder::fetch(&local_path(config, &config.model.path, fetched)?, revision.as_deref(), need)?;
            let tokens = edit_base(&mut folder, config)?;
            if let Some(adapter) = adapter.as_ref().filter(|_| kept.lora.is_none()) {
                let fetch_tokenizer = || folder.fetch_more(&config.model.path, revision.as_deref(), Need::Tokenizer);
                require_adapters_tokens(&folder, adapter, fetch_tokenizer)?;
            }
            let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
            Ok((folder, tokens, kept.today.unwrap_or_else(|| now[.."YYYY-MM-DD".len()].into())))
        })?;
        same_files.require("model.path", &config.model.path, || Some(vec![folder.dir.join(CONFIG)]))?;
        let model =
            world.on_all_ranks("reading the model's config", || read_model(config, &folder, tokens, kept.lora))?;
        let adapter = adapter.map(|own| kept.template_folder.unwrap_or(own));
        let dataset_commits = kept.dataset_commits.into();
        Ok(Self {
            dataset_commits,
            world,
            config,
            same_files,
            fetched: fetched.into(),
            revision,
            folder,
            model,
            adapter,
            today,
        })
    }

    /// A hub model comes a part at a time, so that bad data is refused before gigabytes are downloaded.
    fn download(&self, need: Need) -> Result<()> {
        self.folder.fetch_more(&self.config.model.path, self.revision.as_deref(), need)
    }

    /// Fetches any of the `paths` that are remote, and names their copies instead.
    fn fetch_paths(&self, paths: &mut Option<OneOrMany>, split: Split) -> Result<()> {
        let Some(paths) = paths else { return Ok(()) };
        let mut local = Vec::new();
        for path in paths.as_slice() {
            // A site's own fetch command takes every `scheme://` path.
            match HubPath::parse(path).filter(|_| self.config.remote.fetch.is_none()) {
                Some(on_hub) => local.extend(on_hub.fetch(split, &mut self.dataset_commits.borrow_mut())?),
                None => local.push(local_path(self.config, path, &self.fetched)?),
            }
        }
        *paths = OneOrMany::Many(local);
        Ok(())
    }

    /// The sources of `settings`, with the files of `split` on this machine. Only rank 0 calls this.
    pub fn local_sources(&self, settings: &config::Data, split: Split) -> Result<Vec<Source>> {
        let mut sources = settings.sources()?;
        for source in &mut sources {
            let own = &mut source.settings;
            let mut fetch = || {
                let read = split.read_from(own);
                let is_folder = |path: &&String| Path::new(path).is_dir() || HubPath::parse(path).is_some();
                let in_both = entries(&own.train)
                    .iter()
                    .filter(is_folder)
                    .find(|path| entries(&own.validation).contains(path))
                    .cloned();
                if read == Split::Train {
                    self.fetch_paths(&mut own.train, Split::Train)?;
                }
                // Whether a setting has any effect is judged from both splits, when the training data is prepared.
                self.fetch_paths(&mut own.validation, Split::Validation)?;
                if let Some(path) = in_both.filter(|_| read == Split::Train)
                    && data::splits_share_files(own)
                {
                    let problem = format!(
                        "{path} has no splits, so these would be the training rows; set data.validation_split instead"
                    );
                    return Err(Error::config("data.validation", problem));
                }
                let is_wanted = settings.sources.is_none() || read.patterns(own).is_some();
                if is_wanted { data::data_files(own, split).map(drop) } else { Ok(()) }
            };
            fetch().map_err(|error| source.explain(error))?;
        }
        Ok(sources)
    }

    /// The model that the data is prepared for. Only rank 0 calls this.
    pub fn target(&self) -> Result<Target<'_>> {
        self.download(Need::Tokenizer)?;
        let limits = self.model.spec.limits();
        Ok(Target {
            model: &self.folder,
            adapter: self.adapter.as_ref(),
            limits,
            wants_pairs: self.config.dpo.is_some(),
            today: &self.today,
        })
    }

    pub fn prepare(&self, split: Split) -> Result<Mix> {
        Ok(self.prepare_or(split, Err)?.expect("a failure is returned as it is"))
    }

    /// `on_failure` sees the data's error before it is printed. It may reword it, or excuse it, which gives `None`.
    pub fn prepare_or(&self, split: Split, on_failure: impl FnOnce(Error) -> Result<()>) -> Result<Option<Mix>> {
        let settings = &self.config.data;
        let (mix, commits) = self.world.on_rank_zero("preparing the data", || {
            let target = self.target()?;
            // `on_failure` cannot excuse a file that is missing.
            let sources = self.local_sources(settings, split)?;
            let mix = Mix::prepare(settings, sources, split, &target);
            Ok((mix.map(Some).or_else(|error| on_failure(error).map(|()| None))?, self.dataset_commits.take()))
        })?;
        self.dataset_commits.replace(commits);
        let Some(mix) = mix else { return Ok(None) };
        self.world.on_all_ranks("looking for the prepared data", || {
            let Some(missing) = mix.parts.iter().map(|part| &part.prepared.path).find(|path| !path.exists()) else {
                return Ok(Some(mix));
            };
            let problem =
                format!("{} is missing on {}; it must be on a shared file system", missing.display(), host_name());
            Err(Error::config("data.cache_dir", problem))
        })
    }

    pub fn prepare_validation(&self) -> Result<Option<Mix>> {
        self.config.data.has_validation_data().then(|| self.prepare(Split::Validation)).transpose()
    }

    /// Whether the model's weights are on this machine, so that [`Self::source`] need not download them.
    pub fn has_weights(&self) -> bool {
        self.config.model.init == Init::Pretrained && weights::open_model(&self.folder.dir).is_ok()
    }

    /// The weights to start from. A resumed run has no more need of `lora.init_from`.
    pub fn source(&self, with_adapter: bool) -> Result<InitialWeights> {
        let base = (self.config.model.init == Init::Pretrained).then_some(self.folder.dir.as_path());
        let adapter = self.config.lora.as_ref().and_then(|lora| lora.init_from.as_deref()).filter(|_| with_adapter);
        self.world
            .on_rank_zero("fetching the model's weights", || base.map_or(Ok(()), |_| self.download(Need::Weights)))?;
        let source = self.world.on_all_ranks("opening the model's weights", || {
            let source = InitialWeights::open(&self.model, base, adapter, self.config.train.seed)?;
            check_against_files(&self.model, &source)?;
            Ok(source)
        })?;
        let table = &self.model.parameters;
        self.same_files.require("model.path", &self.config.model.path, || Some(source.files_of(table.base())))?;
        if let Some(adapter) = adapter.map(Path::to_string_lossy) {
            self.same_files.require("lora.init_from", &adapter, || Some(source.files_of(table.adapter())))?;
        }
        if self.model.spec.is_wrapped {
            warn_of_missing_parts(base);
        }
        if let Some(first) = source.unused.first() {
            log::warn!(
                "{} tensors in the model's files, such as {first}, are not part of this architecture and are left out",
                source.unused.len()
            );
        }
        Ok(source)
    }
}
