//! Which checkpoint a job goes on from, and whether its settings allow that.

use std::path::Path;

use super::inputs::Pinned;
use crate::checkpoint::{Checkpoint, Checkpoints, Provenance, agree_on_damage};
use crate::comm::World;
use crate::config::{Config, Precision};
use crate::data::RULES_VERSION;
use crate::error::{Error, Result};

/// The keys that a resume may change, beside the `parallel` table. A change of any other is refused, so a new key is
/// safe until it is listed.
const FREE_KEYS: [&str; 23] = [
    // It matters only through the base's weights, and these are compared.
    "model.revision",
    "data.validation",
    "data.cache_dir",
    "train.micro_batch_tokens",
    "train.device",
    "train.kernels",
    "train.loss_scale",
    "train.deterministic",
    "train.recompute",
    "train.share_prefix",
    "train.validate_first",
    "train.validate_every_steps",
    "train.time_limit",
    "optimizer.offload",
    "checkpoint.every",
    "checkpoint.every_steps",
    "checkpoint.keep",
    "checkpoint.export",
    "output.dir",
    "output.dtype",
    "remote.fetch",
    "remote.upload",
    "remote.dir",
];
/// Keys that may change as long as they lead to the same base weights.
const MODEL_KEYS: [&str; 1] = ["model.path"];
/// Keys that may change as long as they lead to the same training rows.
const ROW_KEYS: [&str; 12] = [
    "data.train",
    "data.messages",
    "data.system",
    "data.prompt",
    "data.response",
    "data.text",
    "data.tokens",
    "data.raw",
    "data.chat_template",
    "data.template_args",
    "data.max_length",
    "data.truncation",
];
const RULES_CORRECTED: &str = "the rules for reading rows were corrected since this run began";

/// What a job may do with the run that it finds.
#[derive(Clone, Copy)]
pub struct Terms {
    pub accept_changes: bool,
    pub finished: bool,
    pub read_only: bool,
}

pub struct Resumed {
    pub checkpoint: Checkpoint,
    /// Of the job that wrote it.
    pub config: Config,
}

/// Goes through a run's checkpoints from the newest, until one proves good. All ranks make the same calls.
pub struct Search<'a> {
    world: &'a World,
    run: &'a Path,
    /// Newest first.
    steps: Vec<u64>,
    /// What is wrong with each of the first `steps`.
    faults: Vec<String>,
}

impl<'a> Search<'a> {
    pub fn start(world: &'a World, run: &'a Path) -> Result<Self> {
        let steps = world.on_rank_zero("listing the checkpoints", || Checkpoints::of_run(run).steps())?;
        Ok(Self { world, run, steps, faults: Vec::new() })
    }

    /// The newest checkpoint that is good so far: its boxes are checked as they are loaded. Of one that is not
    /// `to_load`, only the manifest is checked. `None` for a run that has no checkpoints.
    pub fn candidate(&mut self, to_load: bool) -> Result<Option<Resumed>> {
        let world = self.world;
        while let Some(&step) = self.steps.get(self.faults.len()) {
            let folder = Checkpoints::of_run(self.run).folder(step);
            let opened = world.patiently("checking a checkpoint", || {
                let checkpoint = Checkpoint::open(&folder)?;
                if to_load { checkpoint.verify_files(world.rank, world.size) } else { Ok(()) }.map(|()| checkpoint)
            });
            if let Some(fault) = agree_on_damage(world, &folder, opened.as_ref().err())? {
                world.on_rank_zero("reading a checkpoint's version", || Checkpoint::refuse_if_newer(&folder))?;
                self.pass_over(fault);
                continue;
            }
            let checkpoint = opened?;
            let config = world.together("reading a checkpoint's config", || checkpoint.config())?;
            return Ok(Some(Resumed { checkpoint, config }));
        }
        world.together("checking the checkpoints", || match self.faults.is_empty() {
            true => Ok(None),
            false => Err(Error::input(
                self.run.display(),
                format!(
                    "no checkpoint is good; to start again, use another output.dir\n  {}",
                    self.faults.join("\n  ")
                ),
            )),
        })
    }

    /// Rejects the last candidate.
    pub fn pass_over(&mut self, fault: String) {
        self.faults.push(fault);
    }

    pub fn name_faults(&self) {
        self.faults.iter().for_each(|fault| log::warn!("passing over a damaged checkpoint: {fault}"));
    }

    /// Accepts the last candidate. Names the checkpoints that were passed over, and returns their steps.
    pub fn settle(mut self) -> Vec<u64> {
        self.name_faults();
        self.steps.truncate(self.faults.len());
        self.steps
    }
}

/// The keys whose change would alter the run's numbers, each with its old and new value.
pub fn changed_keys(old: &Config, new: &Config) -> Vec<(String, String)> {
    let [old, new] = [old, new].map(|config| {
        let mut config = config.clone();
        config.train.epochs = config.train.epoch_limit();
        if config.train.precision == Precision::Auto {
            config.train.precision = old.train.precision;
        }
        config
    });
    old.differences(&new).into_iter().filter(|(key, _)| !is_free(key)).collect()
}

fn is_free(key: &str) -> bool {
    key.starts_with("parallel.") || FREE_KEYS.contains(&key)
}

pub fn list_changes(changes: &[(String, String)]) -> String {
    changes.iter().map(|(key, change)| format!("\n  {key} {change}")).collect()
}

impl Resumed {
    fn setting(&self) -> &Provenance {
        &self.checkpoint.progress().setting
    }

    pub fn pinned(&self, config: &Config) -> Pinned {
        let (old, setting) = (&self.config, self.setting());
        let same_base = old.model.path == config.model.path && setting.base.requested_revision == config.model.revision;
        Pinned {
            revision: old.model.revision.clone().filter(|_| same_base),
            today: Some(setting.today.clone()),
            lora: setting.lora.clone().filter(|_| old.lora == config.lora),
            template_folder: (old.lora == config.lora && old.data.chat_template.is_none())
                .then(|| self.checkpoint.side_files()),
        }
    }

    /// An automatic precision stays what the first job chose.
    pub fn precision(&self, config: &Config) -> Precision {
        if config.train.precision == Precision::Auto { self.config.train.precision } else { config.train.precision }
    }

    /// The earlier job's micro-batch size, if this job has its layout.
    pub fn micro_batch_tokens(&self, config: &Config, setting: &Provenance) -> Option<usize> {
        let layout = |config: &Config, setting: &Provenance| {
            (setting.mesh, setting.on_gpu, config.parallel.zero, config.train.recompute)
        };
        self.config.train.micro_batch_tokens.filter(|_| layout(&self.config, self.setting()) == layout(config, setting))
    }

    fn has_older_rules(&self) -> bool {
        self.setting().data_rules < RULES_VERSION
    }

    /// Decides on data that cannot be prepared. A finished run does not need it, so where the fault need not be the
    /// user's, it is excused.
    pub fn excuse_data(&self, error: Error, config: &Config, terms: Terms) -> Result<()> {
        let rules_may_be_why = self.has_older_rules() && matches!(error, Error::Refused(_));
        if terms.finished
            && (self.has_older_rules() || terms.read_only)
            && changed_keys(&self.config, config).is_empty()
        {
            let why = if rules_may_be_why { format!(", and {RULES_CORRECTED}") } else { String::new() };
            log::warn!("the finished run's data cannot be checked{why}: {error}");
            return Ok(());
        }
        if rules_may_be_why {
            return Err(Error::Refused(format!(
                "{error}\nThis may be because {RULES_CORRECTED}. To go on, mend that and pass --accept-changes."
            )));
        }
        Err(error)
    }

    /// Refuses to go on with settings that give other results, unless the changes are accepted. Moving the same files
    /// is no change.
    pub fn check_settings(&self, config: &Config, setting: &Provenance, terms: Terms) -> Result<()> {
        let (mut changes, was) = (changed_keys(&self.config, config), self.setting());
        let names_any =
            |changes: &[(String, String)], keys: &[&str]| changes.iter().any(|(key, _)| keys.contains(&&**key));
        if was.base.hash == setting.base.hash {
            changes.retain(|(key, _)| !MODEL_KEYS.contains(&key.as_str()));
        } else if !names_any(&changes, &MODEL_KEYS) {
            changes.push(("model.path".into(), "has other weights or another config.json".into()));
        }

        let (mut remedy, folder) =
            ("restore them, use another output.dir, or pass --accept-changes", self.checkpoint.folder.display());
        if was.data_fingerprint == setting.data_fingerprint {
            changes.retain(|(key, _)| !ROW_KEYS.contains(&key.as_str()));
        } else if self.has_older_rules() {
            let other_tokens = format!("gives other tokens or labels: {RULES_CORRECTED} (or else the files changed)");
            if changes.is_empty() && terms.finished {
                log::warn!(
                    "data.train {other_tokens}; to train on the rows as they are read now, use another output.dir"
                );
                return Ok(());
            }
            if changes.is_empty() {
                remedy =
                    "--accept-changes goes on with the rows as they are read now, and another output.dir starts again";
            }
            changes.push(("data.train".into(), other_tokens));
        } else if !names_any(&changes, &ROW_KEYS) {
            let other_tokens = "gives other tokens: the files, the tokenizer or the template changed";
            changes.push(("data.train".into(), other_tokens.into()));
        }

        let list = list_changes(&changes);
        match (changes.is_empty(), terms.accept_changes) {
            (true, _) => {}
            (false, true) => log::warn!("going on from {folder} with other settings:{list}"),
            (false, false) => {
                return Err(Error::input(folder, format!("was trained with other settings; {remedy}:{list}")));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_name_real_keys_once_each() {
        let (known, mut listed) = (Config::keys(), [&FREE_KEYS[..], &MODEL_KEYS, &ROW_KEYS].concat());
        assert_eq!(listed.iter().find(|key| !known.contains(&key.to_string())), None);
        listed.sort_unstable();
        assert_eq!(listed.windows(2).find(|pair| pair[0] == pair[1]), None);
    }

    #[test]
    fn a_key_counts_as_a_change_unless_it_is_listed() {
        let changed = |assignment: &str| {
            let config = |overrides: &[&str]| {
                Config::from_table(toml::Table::new(), &Vec::from_iter(overrides.iter().map(|&text| text.into())))
                    .unwrap()
            };
            let changes = changed_keys(&config(&["model.path=toy"]), &config(&["model.path=toy", assignment]));
            Vec::from_iter(changes.into_iter().map(|(key, _)| key))
        };
        for key in ["train.seed", "train.global_batch_size", "optimizer.lr", "data.max_length"] {
            assert_eq!(changed(&format!("{key}=7")), [key]);
        }
        for free in ["parallel.tensor=2", "train.recompute=full", "optimizer.offload=true", "train.epochs=1"] {
            assert!(changed(free).is_empty(), "{free}");
        }
        for table in ["model", "data", "train", "optimizer", "lora", "checkpoint", "output", "remote", "new_table"] {
            assert!(!is_free(&format!("{table}.new_key")));
        }
    }
}
