//! From a router's logits to each token's experts and their weights. Everything is fp32.
//!
//! ```text
//! scores  = softmax(logits), or sigmoid(logits)    [tokens, experts]
//! chosen  = top_k(scores + bias)                   [tokens, top_k]
//! weights = weight_scale * scores[chosen]          [tokens, top_k], divided by their sum if it normalises
//! ```
//!
//! These tensors are small, so this is a few libtorch calls on every device.

use tch::{Kind, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub scoring: Scoring,
    pub top_k: usize,
    pub group_limit: Option<GroupLimit>,
    /// Whether a token's weights are divided by their sum.
    pub normalises: bool,
    pub weight_scale: f64,
}

/// The experts lie in equal groups, and a token chooses only within the groups whose two best scores sum highest.
#[derive(Clone, Copy, Debug)]
pub struct GroupLimit {
    pub groups: usize,
    pub kept: usize,
}

impl Routing {
    /// A softmax, whose `top_k` best probabilities are scaled to sum to 1.
    pub fn softmax(top_k: usize) -> Self {
        Self { scoring: Scoring::Softmax, top_k, group_limit: None, normalises: true, weight_scale: 1.0 }
    }

    pub fn scores(&self, logits: &Tensor) -> Tensor {
        match self.scoring {
            Scoring::Softmax => logits.softmax(1, Kind::Float),
            Scoring::Sigmoid => logits.sigmoid(),
        }
    }

    /// Each token's experts. `bias` has a term for each expert, which changes the choice and not the weights.
    pub fn choose(&self, scores: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let mut ranked = bias.map_or_else(|| scores.shallow_clone(), |bias| scores + bias);
        if let Some(GroupLimit { groups, kept }) = self.group_limit {
            let by_group = ranked.unflatten(1, [groups as i64, -1]);
            let (best_two, _) = by_group.topk(2, 2, true, false);
            let (_, left_out) = sum_last(&best_two).topk((groups - kept) as i64, 1, false, false);
            let left_out = left_out.expand([-1, -1, by_group.size()[2]], false);
            ranked = by_group.scatter_value(1, &left_out, f64::NEG_INFINITY).flatten(1, 2);
        }
        let (_, chosen) = ranked.topk(self.top_k as i64, 1, true, false);
        chosen
    }

    pub fn weights(&self, scores: &Tensor, chosen: &Tensor) -> Tensor {
        self.unscaled_weights(scores, chosen) * self.weight_scale
    }

    fn unscaled_weights(&self, scores: &Tensor, chosen: &Tensor) -> Tensor {
        // Sigmoids may all be zero.
        const MIN_SUM: f64 = 1e-20;
        let picked = scores.gather(1, chosen, false);
        if self.normalises { &picked / (sum_last(&picked) + MIN_SUM) } else { picked }
    }

    /// The logits' gradient, from that of the weights.
    pub fn backward(&self, scores: &Tensor, chosen: &Tensor, grad_weights: &Tensor) -> Tensor {
        let weights = self.unscaled_weights(scores, chosen);
        let mut grad_log_scores = grad_weights * &weights * self.weight_scale;
        if self.normalises {
            grad_log_scores = &grad_log_scores - weights * sum_last(&grad_log_scores);
        }
        let grad_log_scores = spread(&grad_log_scores, chosen, scores);
        match self.scoring {
            Scoring::Sigmoid => &grad_log_scores - &grad_log_scores * scores,
            // Normalising cancels the softmax's denominator, so the experts that were not chosen get exactly nothing.
            Scoring::Softmax if self.normalises => grad_log_scores,
            Scoring::Softmax => &grad_log_scores - scores * sum_last(&grad_log_scores),
        }
    }
}

/// A matrix shaped `like` the scores, with each of `values` at the expert that was `chosen`, and zero elsewhere.
pub fn spread(values: &Tensor, chosen: &Tensor, like: &Tensor) -> Tensor {
    like.zeros_like().scatter_(1, chosen, values)
}

fn sum_last(values: &Tensor) -> Tensor {
    values.sum_dim_intlist(-1, true, Kind::Float)
}
