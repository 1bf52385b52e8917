//! A run: its start, its steps, its stops, and what it records. Also the planner that predicts its memory.

mod allocation;
mod feed;
mod inputs;
mod job;
mod lock;
mod metrics;
mod output;
pub mod plan;
mod resume;
mod run;
mod same_files;
mod start;
pub mod status;
mod stop;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trainer;
mod validate;
mod warnings;

pub use inputs::{Inputs, Pinned};
pub use job::Job;
pub use run::Outcome;
pub use start::{Options, train};
pub use stop::StopConditions;
pub use validate::validate;
