//! Predicts a layout's memory and time from what the modules state, and searches for layouts that fit. It needs no
//! running job.

mod memory;
mod rows;
mod search;
mod time;

pub use rows::RowLengths;
pub use search::{Estimate, Planner, checkpoint_bytes, packer};
