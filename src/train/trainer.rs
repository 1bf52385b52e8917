//! One step, and one pass of evaluation, on this rank.

use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use crate::comm::Backend;
use crate::config::{Config, Precision};
use crate::data::PackedStep;
use crate::device::{Stopwatch, TensorExt, zeros};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::ops::Kernels;
use crate::optim::{LossScale, Optimizer};
use crate::parallel::pipeline::{Goal, Pipeline};
use crate::parallel::zero::{Store, lay_out};
use crate::parallel::{Groups, Topology};
use crate::random::Key;

pub struct Trainer {
    pub store: Store,
    /// Under fp16.
    pub loss_scale: Option<LossScale>,
    pub device: Device,
    pipeline: Pipeline,
    optimizer: Optimizer,
    /// The root of all dropout masks, if the model has any.
    dropout: Option<Key>,
    updating: Stopwatch,
}

/// The same on every rank, but for the times.
pub struct StepResult {
    pub loss: f64,
    pub accuracy: f64,
    pub grad_norm: f64,
    pub communication_seconds: f64,
    pub optimizer_seconds: f64,
}

impl Trainer {
    /// Connects this rank's groups and allocates its state, all zero. `config` has its automatic choices made.
    pub fn new(
        config: &Config,
        model: &Model,
        topology: Topology,
        backend: &dyn Backend,
        kernels: Kernels,
        device: Device,
        trains: bool,
    ) -> Result<Self> {
        let options = (config.train.precision.dtype().expect("a precision was chosen").kind(), device);
        let groups = Rc::new(Groups::connect(backend, &topology, model, device)?);
        let (sections, layouts) = lay_out(model, &topology, trains);
        Ok(Self {
            store: Store::new(layouts, topology, groups.clone(), options, config.optimizer.offload),
            loss_scale: (config.train.precision == Precision::Fp16).then(|| LossScale::new(config.train.loss_scale)),
            device,
            optimizer: Optimizer { settings: config.optimizer.clone(), kernels: kernels.clone(), device },
            pipeline: Pipeline {
                architecture: model.architecture.clone(),
                topology,
                groups,
                sections,
                kernels,
                options,
                recompute: config.train.recompute,
            },
            dropout: model.has_dropout().then(|| Key::new(config.train.seed, "dropout")),
            updating: Stopwatch::new(device),
        })
    }

    /// Trains on a step's rows. `before_update` is called before the weights or moments change.
    ///
    /// It fails on all ranks or on none, and then has changed no weight.
    pub fn step(
        &mut self,
        step: u64,
        lr: f64,
        packed: &PackedStep,
        mut before_update: impl FnMut(),
    ) -> Result<StepResult> {
        loop {
            let [loss_sum, right, grad_norm] = self.attempt(step, lr, packed, &mut before_update);
            let (loss, accuracy) = (loss_sum / packed.label_tokens as f64, right / packed.label_tokens as f64);
            if loss.is_finite() && grad_norm.is_finite() {
                self.loss_scale = self.loss_scale.map(LossScale::after_good_step);
                let (communication_seconds, optimizer_seconds) =
                    (self.pipeline.groups.exposed.take(), self.updating.take());
                return Ok(StepResult { loss, accuracy, grad_norm, communication_seconds, optimizer_seconds });
            }
            let Some(lower) = self.loss_scale.filter(|_| loss.is_finite()).and_then(LossScale::after_overflow) else {
                let remedy = if self.loss_scale.is_some() {
                    "fp16's range may be too small for this model: try bf16"
                } else {
                    "try a lower optimizer.lr"
                };
                return Err(Error::Failed(format!(
                    "step {step} is not finite (loss {loss}, gradient norm {grad_norm}), \
                     so it was not applied; {remedy}"
                )));
            };
            log::info!("step {step} overflowed fp16; doing it again at a loss scale of {}", lower.value);
            self.loss_scale = Some(lower);
        }
    }

    /// Returns the summed loss, the right predictions and the gradient's norm. Updates only if those are finite.
    pub(super) fn attempt(
        &mut self,
        step: u64,
        lr: f64,
        packed: &PackedStep,
        before_update: &mut dyn FnMut(),
    ) -> [f64; 3] {
        let loss_scale = self.loss_scale.map_or(1.0, |scale| scale.value);
        let goal = Goal::Train {
            scale: loss_scale / packed.label_tokens as f64,
            dropout: self.dropout.map(|key| key.with(step)),
        };
        let sums = self.pipeline.run(&mut self.store, &packed.micro_batches, goal);
        self.store.finish_gradients();
        let totals =
            Tensor::cat(&[self.counted_once(sums), self.updating.time(|| self.optimizer.square_sum(&self.store))], 0);
        self.pipeline.groups.world.all_reduce(&totals).wait();
        let norm = totals.get(2).sqrt().g_div_scalar_(loss_scale);
        let grad_scale = self.optimizer.grad_scale(&norm, &totals.isfinite().all(), loss_scale);
        before_update();
        self.updating.time(|| self.optimizer.update(&self.store, step, lr, &grad_scale));
        self.store.publish();
        totals.get(2).assign(&norm);
        read(&totals)
    }

    /// The summed loss and the right predictions over all ranks.
    pub fn evaluate(&mut self, packed: &PackedStep) -> [f64; 2] {
        let sums = self.pipeline.run(&mut self.store, &packed.micro_batches, Goal::Evaluate);
        let totals = self.counted_once(sums);
        self.pipeline.groups.world.all_reduce(&totals).wait();
        let totals = read(&totals);
        // This time is no step's.
        self.pipeline.groups.exposed.take();
        totals
    }

    /// All the tensor ranks of the last stage have the same sums.
    fn counted_once(&self, sums: Tensor) -> Tensor {
        if self.pipeline.groups.tensor.index == 0 { sums } else { zeros([2], (Kind::Double, self.device)) }
    }
}

/// The one place in a step where the host waits for the device, apart from an offloaded update.
fn read<const N: usize>(totals: &Tensor) -> [f64; N] {
    let values = Vec::<f64>::try_from(totals.to_device(Device::Cpu)).expect("the totals are a vector");
    values.try_into().expect("the caller knows their count")
}
