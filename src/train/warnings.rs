//! Signs that a run will work, and still not give what the user wants.

use crate::config::{Config, Init};
use crate::model::ModelSpec;

/// Warns if a pretrained model starts no better than a uniform guess.
pub fn loss_of_random_weights(config: &Config, spec: &ModelSpec, first_loss: f64) {
    let uniform_loss = (spec.embedding.tokens.vocab_size as f64).ln();
    if config.model.init == Init::Pretrained && first_loss > 0.95 * uniform_loss {
        log::warn!(
            "the first loss, {first_loss:.2}, is that of random weights ({uniform_loss:.2} or more); \
             check that the tokens are from this model's tokenizer and that its weights are trained"
        );
    }
}
