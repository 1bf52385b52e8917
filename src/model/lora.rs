//! Which modules LoRA adapts and how, from the config or from a PEFT adapter.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::hf_config::{HfConfig, MAX_LORA_RANK};
use super::params::{Adapter, FileLayout, FileView, Init, Parameter, ParameterTable, Role};
use super::spec::{FileNames, ModelSpec};
use crate::config;
use crate::error::{Error, Result};
use crate::hub::{ADAPTER_CONFIG, read_object, weights};

/// What PEFT puts before the names of the base's modules.
const PEFT_ROOT: &str = "base_model.model.";

/// Checkpoints store this, so its fields keep their names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// PEFT's `use_rslora`: the scale divides by the rank's square root, and not by the rank.
    pub rank_stabilised: bool,
    pub dropout: f64,
    /// Full module names.
    pub modules: BTreeSet<String>,
}

impl Lora {
    pub fn resolve(settings: &config::Lora, spec: &ModelSpec) -> Result<Self> {
        let adaptable = adaptable_modules(spec);
        let targets = match &settings.targets {
            Some(targets) => Some(targeted(targets.as_slice(), adaptable.clone())?),
            None => None,
        };
        let Some(folder) = &settings.init_from else {
            return Ok(Self {
                rank: settings.rank.unwrap_or(16),
                alpha: settings.alpha.unwrap_or(32.0),
                rank_stabilised: false,
                dropout: settings.dropout,
                modules: targets.unwrap_or(adaptable),
            });
        };
        let lora = Self::of_adapter(folder, spec, settings.dropout)?;
        let conflicts = [
            ("lora.rank", settings.rank.is_some_and(|rank| rank != lora.rank)),
            ("lora.alpha", settings.alpha.is_some_and(|alpha| alpha != lora.alpha)),
            ("lora.targets", targets.is_some_and(|modules| modules != lora.modules)),
        ];
        match conflicts.into_iter().find(|(_, conflicts)| *conflicts) {
            Some((key, _)) => {
                Err(Error::config(key, format!("differs from the adapter's in {}; leave it out", folder.display())))
            }
            None => Ok(lora),
        }
    }

    fn of_adapter(folder: &Path, spec: &ModelSpec, dropout: f64) -> Result<Self> {
        let file = &folder.join(ADAPTER_CONFIG);
        let json = &read_object(file)?.into();
        let config = HfConfig::new(file, json);
        config.only("peft_type", &[json!("LORA")])?;
        for variant in [
            "rank_pattern",
            "alpha_pattern",
            "use_dora",
            "lora_bias",
            "bias",
            "layer_replication",
            "alora_invocation_tokens",
            "use_qalora",
            "arrow_config",
        ] {
            config.only(variant, &[json!({}), json!([]), json!(false), json!("none")])?;
        }
        // Other initialisations, such as PiSSA's, also change the base's weights, which the adapter's files do not record.
        const KEEP_THE_BASE: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
        if config.json["init_lora_weights"]
            .as_str()
            .is_some_and(|method| !KEEP_THE_BASE.contains(&&*method.to_lowercase()))
        {
            return Err(config
                .refuse("init_lora_weights", "this adapter needs a changed base; convert it to plain LoRA with PEFT"));
        }
        // The tensors say what was targeted, however the config spells it.
        let mut tensors = weights::open_adapter(folder)?;
        let mut take = |name: String| {
            adapter_spellings(&spec.file_names, &name).iter().any(|spelling| tensors.remove(spelling).is_some())
        };
        let mut modules = adaptable_modules(spec);
        modules.retain(|module| {
            let has_a = take(factor_name(module, "A"));
            let has_b = take(factor_name(module, "B"));
            has_a || has_b
        });
        if let Some(name) = tensors.keys().next() {
            return Err(Error::input(
                folder.display(),
                format!("tensor {name} is no LoRA factor of one of the text model's projections"),
            ));
        }
        if modules.is_empty() {
            return Err(Error::input(folder.display(), "has no LoRA factors"));
        }
        let rank = config.size("r", 8, MAX_LORA_RANK)?;
        let alpha = config.positive("lora_alpha", 8.0)?;
        Ok(Self { rank, alpha, rank_stabilised: config.or("use_rslora", false)?, dropout, modules })
    }

    /// The table of a model whose `base` is frozen, and whose chosen projections have adapters.
    pub fn adapt(&self, mut base: Vec<Parameter>) -> ParameterTable {
        for parameter in &mut base {
            parameter.is_trained = false;
        }
        let mut table = ParameterTable::new(base.clone());
        for weight in &base {
            if weight.role.is_lora_target() && self.modules.contains(weight.module()) {
                table.add_adapter(&weight.name, self.adapter_of(weight));
            }
        }
        table
    }

    /// As in PEFT, A starts uniformly random and B at zero. Each is split as the weight is on the side that it shares.
    fn adapter_of(&self, weight: &Parameter) -> Adapter {
        let outputs = weight.shape[0];
        let inputs = weight.shape[1];
        let factor =
            |name, shape, placement, init| Parameter::new(name, shape, Role::LoraFactor, weight.unit, placement, init);
        let uniform = Init::Uniform { bound: (inputs as f32).sqrt().recip() };
        let a =
            factor(factor_name(weight.module(), "A"), vec![self.rank, inputs], weight.placement.of_lora_a(), uniform);
        // A part of a fused module has the same part of that module's B.
        let part = weight.name.strip_suffix(".weight").expect("a projection's matrix is its weight");
        let b = Parameter {
            file: FileView {
                tensor: factor_name(weight.module(), "B"),
                layout: FileLayout::Plain,
                ..weight.file.clone()
            },
            ..factor(
                factor_name(part, "B"),
                vec![outputs, self.rank],
                weight.placement.of_lora_b(),
                Init::Constant(0.0),
            )
        };
        let divisor = if self.rank_stabilised { (self.rank as f64).sqrt() } else { self.rank as f64 };
        Adapter { a: Arc::new(a), b: Arc::new(b), scale: self.alpha / divisor, dropout: self.dropout }
    }

    /// The contents of [`ADAPTER_CONFIG`].
    pub fn peft_config(&self, spec: &ModelSpec, base: &str, revision: Option<&str>) -> Value {
        let short: BTreeSet<_> = self.modules.iter().map(|module| short_name(module)).collect();
        let in_every_layer =
            adaptable_modules(spec).iter().all(|name| self.modules.contains(name) == short.contains(short_name(name)));
        // In a multimodal model, a short name would match the towers' modules too.
        let has_short_names = in_every_layer && !spec.is_wrapped;
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": revision,
            "r": self.rank,
            // Some loaders take only an integer.
            "lora_alpha": if self.alpha.fract() == 0.0 { json!(self.alpha as u64) } else { json!(self.alpha) },
            "use_rslora": self.rank_stabilised,
            "lora_dropout": self.dropout,
            "target_modules": if has_short_names { json!(short) } else { json!(self.modules) },
            "bias": "none",
            "inference_mode": true,
        });
        if spec.parameters().iter().any(|parameter| parameter.file.is_transposed()) {
            config["fan_in_fan_out"] = json!(true);
        }
        config
    }
}

/// PEFT's name for a module's factor "A" or "B".
fn factor_name(module: &str, letter: &str) -> String {
    format!("{PEFT_ROOT}{module}.lora_{letter}.weight")
}

/// Each name that an adapter's files may give to the factor `name`. They depend on how its base was loaded.
pub(super) fn adapter_spellings(names: &FileNames, name: &str) -> Vec<String> {
    let in_base = name.strip_prefix(PEFT_ROOT).expect("it is a factor's name");
    names.spellings(in_base).into_iter().map(|spelling| format!("{PEFT_ROOT}{spelling}")).collect()
}

fn adaptable_modules(spec: &ModelSpec) -> BTreeSet<String> {
    let weights = spec.parameters().into_iter().filter(|parameter| parameter.role.is_lora_target());
    weights.map(|weight| weight.module().to_owned()).collect()
}

fn short_name(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

/// As in PEFT, a target is a module's name or the end of it.
fn targeted(targets: &[String], mut modules: BTreeSet<String>) -> Result<BTreeSet<String>> {
    let matches = |target: &String, module: &String| {
        target == "all-linear" || module == target || module.ends_with(&format!(".{target}"))
    };
    let unknown = targets.iter().find(|target| !modules.iter().any(|module| matches(target, module)));
    if unknown.is_some() || targets.is_empty() {
        let known = Vec::from_iter(modules.iter().map(|module| short_name(module)).collect::<BTreeSet<_>>()).join(", ");
        let given = unknown.map_or("an empty list", String::as_str);
        return Err(Error::config(
            "lora.targets",
            format!("{given} names nothing that can be adapted; this model has {known}"),
        ));
    }
    modules.retain(|module| targets.iter().any(|target| matches(target, module)));
    Ok(modules)
}
