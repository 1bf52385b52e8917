//! From a step's gradients to its update: the norm, clipping, loss scaling, the learning rate and AdamW.

mod learning_rate;
mod loss_scale;

use tch::{Device, Kind, Tensor};

use crate::config;
use crate::device::{TensorExt, start_copy, synchronize, zeros};
use crate::ops::adamw::{AdamW, Buffers};
use crate::ops::{Kernels, square_sum};
use crate::parallel::zero::{Bucket, HostCopies, Store, join_experts};
pub use learning_rate::learning_rate;
pub use loss_scale::LossScale;

pub struct Optimizer {
    pub settings: config::Optimizer,
    pub kernels: Kernels,
    pub device: Device,
}

impl Optimizer {
    /// This rank's term of the gradient's squared norm: `[1]` in fp64.
    pub fn square_sum(&self, store: &Store) -> Tensor {
        let total = zeros([1], (Kind::Double, self.device));
        for bucket in store.trained_buckets() {
            for run in join_experts(bucket.owned_spans()) {
                let grad = bucket.view_in_shard(&bucket.training().grad, &run.bucket_range);
                square_sum::add_squares(&self.kernels, &total, &grad);
            }
        }
        total
    }

    /// The factor that undoes the loss scale and clips the gradients as PyTorch does. Unless `finite` it is NaN, which
    /// makes AdamW skip the update. It stays on the device, so that the host need not wait.
    pub fn unscale_and_clip_factor(&self, norm: &Tensor, finite: &Tensor, loss_scale: f64) -> Tensor {
        let clip = self.settings.clip_norm;
        let clipped = if clip > 0.0 { ((norm + 1e-6).reciprocal() * clip).clamp_max(1.0) } else { norm.ones_like() };
        (clipped / loss_scale).masked_fill(&finite.logical_not(), f64::NAN).fp32()
    }

    /// `step` counts from 1.
    pub fn update(&self, store: &Store, step: u64, lr: f64, grad_factor: &Tensor) {
        let config::Optimizer { eps, weight_decay, offload, ref betas, .. } = self.settings;
        let adamw = AdamW { lr, beta1: betas[0], beta2: betas[1], eps, weight_decay, step };
        if offload {
            self.update_on_host(store, adamw, grad_factor);
        } else {
            for bucket in store.trained_buckets() {
                // Weights in fp32 are the master weights themselves, and need no copy.
                let shard = bucket.weights_shard();
                let weights = (shard.kind() != Kind::Float).then_some(shard);
                update_shard(&self.kernels, adamw, bucket, &bucket.training().grad, weights.as_ref(), grad_factor);
            }
        }
    }

    fn update_on_host(&self, store: &Store, adamw: AdamW, grad_factor: &Tensor) {
        let offloaded =
            || store.trained_buckets().filter_map(|bucket| Some((bucket, bucket.training().offloaded.as_ref()?)));
        for (bucket, HostCopies { grad, .. }) in offloaded() {
            start_copy(grad, &bucket.training().grad);
        }
        synchronize(self.device);
        let grad_factor = grad_factor.to_device(Device::Cpu);
        // A skipped update fills no host copy of the weights, so there is nothing to send back.
        if grad_factor.double_value(&[]).is_finite() {
            for (bucket, HostCopies { grad, weights }) in offloaded() {
                update_shard(&self.kernels.on_host(), adamw, bucket, grad, Some(weights), &grad_factor);
                start_copy(&bucket.weights_shard(), weights);
            }
        }
    }
}

fn update_shard(
    kernels: &Kernels,
    adamw: AdamW,
    bucket: &Bucket,
    grad: &Tensor,
    weights: Option<&Tensor>,
    grad_factor: &Tensor,
) {
    let training = bucket.training();
    for run in join_experts(bucket.layout.spans(bucket.shard.clone())) {
        let part_of = |shard: &Tensor| bucket.view_in_shard(shard, &run.bucket_range);
        let state = Buffers {
            master: part_of(&training.master),
            grad: part_of(grad),
            exp_avg: part_of(&training.exp_avg),
            exp_avg_sq: part_of(&training.exp_avg_sq),
            copy: weights.map(part_of),
        };
        let weight_decay = if run.parameter.role.has_weight_decay() { adamw.weight_decay } else { 0.0 };
        AdamW { weight_decay, ..adamw }.update(kernels, state, grad_factor);
    }
}
