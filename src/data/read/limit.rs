//! How large a row of a data file may be. The limit keeps a missing bracket or quote from drawing a whole file into
//! memory, and grows with `data.max_length`, so that it refuses no row that could be trained whole.

const MIN_BYTES: usize = 16 << 20;
const MIN_TOKENS: usize = 1 << 22;
/// This leaves room for a token's id, its label and its masks, as indented JSON.
const BYTES_PER_TOKEN: usize = 64;

#[derive(Clone, Copy, Default)]
pub struct RowLimit {
    /// `data.max_length`, or 0 where that is not set.
    pub max_length: usize,
}

impl RowLimit {
    pub fn bytes(self) -> usize {
        MIN_BYTES.max(self.max_length.saturating_mul(BYTES_PER_TOKEN))
    }

    pub fn tokens(self) -> usize {
        MIN_TOKENS.max(self.max_length)
    }

    pub fn too_many_bytes(self) -> String {
        format!("the row is larger than the limit of {} MiB", self.bytes() >> 20)
    }

    pub fn too_many_tokens(self) -> String {
        format!("the row is longer than the limit of {} tokens", self.tokens())
    }
}
