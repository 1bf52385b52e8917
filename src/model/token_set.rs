//! The tokens that a module works on: all those of a micro-batch, its labelled ones, or a tile of either.

use tch::Tensor;

use super::tensor_parallel::LocalTokens;

pub struct TokenSet {
    pub count: usize,
    /// The ones that this rank has outside the tensor-parallel regions.
    pub local: LocalTokens,
    /// Each token's key for dropout masks, when dropout is on. It depends on the token's row and position in the step,
    /// and so on no mesh.
    pub dropout_keys: Option<Tensor>,
    /// The index of each token's segment. Only a balance loss needs it, and only for all the tokens.
    pub segments: Option<Tensor>,
}
