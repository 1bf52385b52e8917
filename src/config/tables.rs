//! Every key, with its type and default. `docs/config.md` explains them, and a test checks that the two agree.

use std::path::PathBuf;

use super::table::table;
use super::values::*;

table!(Model {
    path: String = String::new(),
    revision: Option<String> = None,
    init: Init = Init::Pretrained,
    dropout: Option<f64> = None,
    config: Option<toml::Table> = None,
    add_tokens: Option<OneOrMany> = None,
    quantize: Option<Quantization> = None,
});

table!(Data {
    train: Option<OneOrMany> = None,
    validation: Option<OneOrMany> = None,
    validation_split: Option<HeldOut> = None,
    /// [`Data::sources`] reads these.
    sources: Option<Vec<toml::Table>> = None,
    messages: Option<String> = None,
    system: Option<String> = None,
    prompt: Option<String> = None,
    response: Option<String> = None,
    chosen: Option<String> = None,
    rejected: Option<String> = None,
    text: Option<String> = None,
    tokens: Option<String> = None,
    raw: bool = false,
    chat_template: Option<String> = None,
    template_args: Option<toml::Table> = None,
    max_length: Option<usize> = None,
    truncation: Truncation = Truncation::Right,
    shuffle: bool = true,
    drop_last: bool = false,
    cache_dir: Option<PathBuf> = None,
});

table!(Train {
    global_batch_size: usize = 32,
    micro_batch_tokens: Option<usize> = None,
    epochs: Option<Epochs> = None,
    max_steps: Option<u64> = None,
    seed: u64 = 42,
    freeze: Option<OneOrMany> = None,
    balance_loss: f64 = 0.0,
    device: DeviceChoice = DeviceChoice::Auto,
    precision: Precision = Precision::Auto,
    kernels: KernelChoice = KernelChoice::Fused,
    loss_scale: Option<f64> = None,
    deterministic: bool = false,
    recompute: Recompute = Recompute::None,
    share_prefix: Switch = Switch::Auto(Auto::Auto),
    validate_first: bool = false,
    validate_every_steps: Option<u64> = None,
    validate_every_epoch: bool = true,
    patience: Option<u64> = None,
    time_limit: Option<Period> = None,
});

impl Train {
    /// A run with no length set trains for one epoch. One with only `max_steps` has no limit on its epochs.
    pub fn epoch_limit(&self) -> Option<Epochs> {
        if self.epochs.is_none() && self.max_steps.is_none() { Some(Epochs(1.0)) } else { self.epochs }
    }
}

table!(Optimizer {
    lr: f64 = 2e-5,
    betas: Vec<f64> = vec![0.9, 0.999],
    eps: f64 = 1e-8,
    weight_decay: f64 = 0.0,
    clip_norm: f64 = 1.0,
    schedule: LrSchedule = LrSchedule::Cosine,
    min_lr: f64 = 0.0,
    warmup_steps: Option<u64> = None,
    warmup_ratio: Option<f64> = None,
    offload: bool = false,
});

table!(Parallel {
    /// A run's own config has the choices in its place.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    auto: bool = false,
    tensor: usize = 1,
    context: usize = 1,
    pipeline: usize = 1,
    expert: usize = 1,
    zero: u8 = 1,
    zero_group: Option<usize> = None,
    keep_gradients: Switch = Switch::Auto(Auto::Auto),
    reduce_precision: ReducePrecision = ReducePrecision::Fp32,
    schedule: PipelineSchedule = PipelineSchedule::OneForwardOneBackward,
    chunks: Option<usize> = None,
    sequence: bool = false,
    backend: BackendChoice = BackendChoice::Auto,
    timeout: Period = Period::minutes(10),
});

impl Parallel {
    /// How many model chunks (virtual pipeline stages) each pipeline rank holds.
    pub fn chunks_per_rank(&self) -> usize {
        if self.schedule == PipelineSchedule::Interleaved { self.chunks.unwrap_or(2) } else { 1 }
    }
}

table!(
    /// The keys have no defaults here, since an adapter in `init_from` may supply them.
    Lora {
        rank: Option<usize> = None,
        alpha: Option<f64> = None,
        dropout: f64 = 0.0,
        targets: Option<OneOrMany> = None,
        modules_to_save: Option<OneOrMany> = None,
        train_tokens: Option<OneOrMany> = None,
        init_from: Option<PathBuf> = None,
    }
);

table!(Dpo {
    beta: f64 = 0.1,
    loss: PreferenceLoss = PreferenceLoss::Sigmoid,
    sft_weight: f64 = 0.0,
    reference: Option<String> = None,
});

table!(Checkpoint {
    every: Period = Period::minutes(30),
    every_steps: Option<u64> = None,
    every_epoch: bool = true,
    keep: usize = 2,
    keep_best: bool = false,
    export: bool = false,
});

table!(Output {
    dir: Option<PathBuf> = None,
    dtype: Option<Dtype> = None,
});

table!(Remote {
    fetch: Option<Vec<String>> = None,
    upload: Option<Vec<String>> = None,
    dir: Option<String> = None,
});
