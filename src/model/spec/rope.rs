//! The spec of a rotary embedding.

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    /// Radians per position, for each rotated pair of a head's elements. Under partial RoPE they cover only its start.
    pub frequencies: Vec<f32>,
    /// What the cosines and sines are multiplied by. It is 1 except under YaRN and LongRoPE.
    pub attention_factor: f64,
    pub long: Option<LongFrequencies>,
    pub query_scaling: Option<QueryScaling>,
}

/// LongRoPE's other frequencies, for every token of a row that has more than `max_short_tokens`.
#[derive(Clone, Debug, PartialEq)]
pub struct LongFrequencies {
    pub max_short_tokens: usize,
    pub frequencies: Vec<f32>,
}

/// Sharpens attention in long rows, as Llama 4 and Ministral 3 do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    pub beta: f64,
    pub period: usize,
}

impl QueryScaling {
    /// What the query at this position is multiplied by.
    pub fn factor(self, position: usize) -> f32 {
        (1.0 + self.beta * ((position / self.period) as f64).ln_1p()) as f32
    }
}
