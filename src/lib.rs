//! meshtune fine-tunes Hugging Face language models on HPC clusters.
//!
//! The product is the `meshtune` binary. `docs/architecture.md` describes the modules.

mod comm;
mod config;
mod device;
mod error;
mod mesh;
mod ops;
mod random;
