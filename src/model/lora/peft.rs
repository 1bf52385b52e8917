//! Reading and writing PEFT's `adapter_config.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;
use serde_json::{Map, Value, json};

use super::adapters::Lora;
use super::targets::{
    TargetKind, Targets, adapter_spellings, experts_wrapper, factor_name, means, split_last, targets_of,
};
use crate::error::{Error, Result};
use crate::hub::{ADAPTER_CONFIG, read_object, weights};
use crate::model::hf_config::{HfConfig, MAX_LORA_RANK};
use crate::model::spec::ModelSpec;

impl Lora {
    pub(super) fn of_adapter(folder: &Path, spec: &ModelSpec, dropout: f64) -> Result<Self> {
        let file = &folder.join(ADAPTER_CONFIG);
        let json = &read_object(file)?.into();
        let config = HfConfig::new(file, json);
        refuse_variants(config)?;
        let adapted = adapted_targets(folder, config, spec)?;
        Ok(Self {
            rank: config.size("r", 8, MAX_LORA_RANK)?,
            alpha: config.positive("lora_alpha", 8.0)?,
            rank_stabilised: config.or("use_rslora", false)?,
            dropout,
            ranks: by_pattern(config, "rank_pattern", &adapted, |table, key| table.size(key, 0, MAX_LORA_RANK))?,
            alphas: by_pattern(config, "alpha_pattern", &adapted, |table, key| table.positive(key, 0.0))?,
            modules: adapted.into_keys().collect(),
        })
    }

    /// The contents of [`ADAPTER_CONFIG`].
    pub fn peft_config(&self, spec: &ModelSpec, base: &str, revision: Option<&str>) -> Value {
        let targets = targets_of(spec);
        let peft_key = |target: &String| targets[target].peft_key(target);
        let (modules, parameters): (Vec<_>, Vec<_>) =
            self.modules.iter().partition(|&name| targets[name].is_linear_module());
        let short: BTreeSet<_> = modules.iter().map(|module| split_last(module).1).collect();
        let in_every_layer =
            targets.keys().all(|name| self.modules.contains(name) == short.contains(split_last(name).1));
        // A short name would match a multimodal model's towers too. And PEFT takes an MLP's to mean the experts as well.
        let may_mean_experts = spec.mixture().is_some() && modules.iter().any(|module| module.contains(".mlp."));
        let has_short_names = in_every_layer && !spec.is_wrapped && !may_mean_experts;
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self.rank,
            "lora_alpha": as_written(self.alpha),
            "use_rslora": self.rank_stabilised,
            "lora_dropout": self.dropout,
            "target_modules": if has_short_names { json!(short) } else { json!(modules) },
            "bias": "none",
            "inference_mode": true,
        });
        if !parameters.is_empty() {
            config["target_parameters"] = parameters.into_iter().map(peft_key).collect();
        }
        let ranks =
            Map::from_iter(self.ranks.iter().map(|(target, rank)| (regex::escape(&peft_key(target)), json!(rank))));
        let alphas = Map::from_iter(
            self.alphas.iter().map(|(target, &alpha)| (regex::escape(&peft_key(target)), as_written(alpha))),
        );
        for (key, patterns) in [("rank_pattern", ranks), ("alpha_pattern", alphas)] {
            if !patterns.is_empty() {
                config[key] = patterns.into();
            }
        }
        if spec.parameters().iter().any(|parameter| parameter.file.is_transposed() && parameter.expert.is_none()) {
            config["fan_in_fan_out"] = json!(true);
        }
        config
    }
}

/// Some loaders take only an integer.
fn as_written(alpha: f64) -> Value {
    if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) }
}

fn refuse_variants(config: HfConfig) -> Result<()> {
    config.only("peft_type", &[json!("LORA")])?;
    for variant in
        ["use_dora", "lora_bias", "bias", "layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config"]
    {
        config.only(variant, &[json!({}), json!([]), json!(false), json!("none")])?;
    }
    // Other initialisations, such as PiSSA's, also change the base's weights, which the adapter's files do not record.
    const KEEP_THE_BASE: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
    if config.json["init_lora_weights"].as_str().is_some_and(|method| !KEEP_THE_BASE.contains(&&*method.to_lowercase()))
    {
        return Err(
            config.refuse("init_lora_weights", "this adapter needs a changed base; convert it to plain LoRA with PEFT")
        );
    }
    Ok(())
}

/// The tensors say what was targeted, however the config spells it. Only the names of the experts' factors do not say
/// which of their two tensors they belong to.
fn adapted_targets(folder: &Path, config: HfConfig, spec: &ModelSpec) -> Result<Targets> {
    let mut tensors = weights::open_adapter(folder)?;
    let listed: Vec<String> = config.or("target_parameters", Vec::new())?;
    let is_listed = |target: &str| listed.iter().any(|word| means(word, target));
    let mut take = |name: String| {
        adapter_spellings(&spec.file_names, &name).iter().any(|spelling| tensors.remove(spelling).is_some())
    };
    let mut targets = targets_of(spec);
    targets.retain(|target, kind| {
        let module = match kind {
            TargetKind::Experts if !is_listed(target) => return false,
            TargetKind::Experts => experts_wrapper(target, is_listed),
            _ => target.clone(),
        };
        let has_a = take(factor_name(&module, "A"));
        let has_b = take(factor_name(&module, "B"));
        has_a || has_b
    });
    if let Some(name) = tensors.keys().next() {
        let problem = if name.contains(".experts.0.") {
            "adapts a single expert, as PEFT did under transformers 4. To convert the adapter, load it with PEFT under \
             transformers 5 and save it again"
        } else {
            "is no LoRA factor of one of the text model's projections"
        };
        return Err(Error::input(folder.display(), format!("tensor {name} {problem}")));
    }
    if targets.is_empty() {
        return Err(Error::input(folder.display(), "has no LoRA factors"));
    }
    Ok(targets)
}

/// Reads a table from regular expressions to values. As in PEFT, a target takes the first that matches its name's end.
fn by_pattern<T: Copy>(
    config: HfConfig,
    key: &str,
    targets: &Targets,
    read: impl Fn(HfConfig, &str) -> Result<T>,
) -> Result<BTreeMap<String, T>> {
    let mut values = BTreeMap::new();
    let Some(table) = config.table(key)? else { return Ok(values) };
    for pattern in table.json.as_object().expect("it is a table").keys() {
        let value = read(table, pattern)?;
        let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| config.refuse(key, error))?;
        for (target, _) in targets.iter().filter(|(target, kind)| regex.is_match(&kind.peft_key(target))) {
            values.entry(target.clone()).or_insert(value);
        }
    }
    Ok(values)
}
