//! meshtune fine-tunes Hugging Face language models on HPC clusters.
//!
//! The product is the `meshtune` binary. `docs/architecture.md` describes the modules.

mod config;
mod data;
mod error;
mod hub;
