//! Finds the reference model, and tells it from any other.

use std::path::Path;

use crate::config::{self, Config, Init};
use crate::error::{Error, Result};
use crate::hub::{ADAPTER_CONFIG, CONFIG, Tokenizer};
use crate::model::{InitialWeights, starting_hash};
use crate::train::{Inputs, KeptOnResume};

pub const KEY: &str = "dpo.reference";

/// Where a job's reference model comes from. It is opened like the job's own model, from a config of its own.
pub struct Reference {
    pub(super) config: Config,
    /// Whether `dpo.reference` names it.
    is_named: bool,
}

pub(super) struct OpenReference<'a> {
    pub inputs: Inputs<'a>,
    pub source: InitialWeights,
    pub hash: String,
}

impl Reference {
    /// By default it is the model as the run starts. `None` without DPO.
    pub fn for_training(inputs: &Inputs) -> Result<Option<Self>> {
        let adapter = inputs.config.lora.as_ref().and_then(|lora| lora.init_from.as_deref());
        inputs.config.dpo.as_ref().map(|dpo| Self::new(inputs, dpo, adapter)).transpose()
    }

    /// By default it is the base of the adapter that is evaluated.
    pub fn for_evaluation(inputs: &Inputs) -> Result<Option<Self>> {
        let Some(dpo) = &inputs.config.dpo else { return Ok(None) };
        if dpo.reference.is_none() && inputs.config.lora.as_ref().is_none_or(|lora| lora.init_from.is_none()) {
            let problem = "is required, or the model would be compared with itself; name the model that its training \
                           started from";
            return inputs.world.report_once(Err(Error::config(KEY, problem)));
        }
        Self::new(inputs, dpo, None).map(Some)
    }

    fn new(inputs: &Inputs, dpo: &config::Dpo, default_adapter: Option<&Path>) -> Result<Self> {
        let mut config = inputs.config.clone();
        let mut adapter = default_adapter;
        config.model.revision.clone_from(&inputs.folder.revision);
        config.train.freeze = None;
        config.train.balance_loss = 0.0;
        if let Some(path) = &dpo.reference {
            let folder = Path::new(path);
            let is_adapter = || Ok(folder.join(ADAPTER_CONFIG).is_file() && !folder.join(CONFIG).is_file());
            adapter = inputs.world.on_rank_zero("finding the reference model", is_adapter)?.then_some(folder);
            if adapter.is_none() && *path != config.model.path {
                let own = config.model;
                let path = path.clone();
                config.model = config::Model { path, revision: None, init: Init::Pretrained, add_tokens: None, ..own };
            }
        }
        // A new adapter changes no score. It is there only because a base without one cannot be held in NF4.
        let base = &inputs.model.spec.base;
        let needs_lora = adapter.is_some() || base.quantizes || base.skipped_by_bitsandbytes.is_some();
        config.lora =
            needs_lora.then(|| config::Lora { init_from: adapter.map(Into::into), ..config::Lora::default() });
        Ok(Self { config, is_named: dpo.reference.is_some() })
    }

    /// Downloads and checks the model, and returns its hash. `policy` is the job's own model.
    pub fn identify(&self, policy: &Inputs) -> Result<String> {
        Ok(self.open(policy)?.hash)
    }

    pub(super) fn open<'a>(&'a self, policy: &Inputs<'a>) -> Result<OpenReference<'a>> {
        let world = policy.world;
        let open = || {
            let inputs = Inputs::open(world, &self.config, &policy.fetched, KeptOnResume::default())?;
            world.on_rank_zero("comparing the tokenizers", || require_same_tokens(policy, &inputs))?;
            let source = inputs.source(true)?;
            let hash = starting_hash(world, &inputs.folder, &inputs.model, &source)?;
            Ok(OpenReference { inputs, source, hash })
        };
        open().inspect_err(|_| self.explain_failure())
    }

    /// An error about the reference speaks of `model.path` or `lora.init_from`, and has been printed by now.
    pub(super) fn explain_failure(&self) {
        if self.is_named {
            log::warn!("the error is about the model that {KEY} names");
        } else {
            log::warn!("the error is about the reference model, which {KEY} can name if it has moved");
        }
    }
}

/// The reference scores the very tokens that the policy is trained on.
fn require_same_tokens(policy: &Inputs, reference: &Inputs) -> Result<()> {
    if policy.folder.dir == reference.folder.dir {
        return Ok(());
    }
    // Rows of token ids need no tokenizer, so either model may lack one.
    let [own, other] = [policy, reference].map(|inputs| Tokenizer::load(inputs.target()?.model));
    let [own_size, other_size] = [policy, reference].map(|inputs| inputs.model.spec.limits().vocab_size);
    let problem = match own.ok().zip(other.ok()) {
        Some((own, other)) => own.first_difference_from(&other).map(|token| format!("it differs at {token:?}")),
        None => (other_size < own_size).then(|| format!("it has {other_size} tokens, and the model {own_size}")),
    };
    problem
        .map_or(Ok(()), |problem| Err(Error::config(KEY, format!("must have the model's vocabulary, but {problem}"))))
}
