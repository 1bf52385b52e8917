//! Which matrices LoRA adapts and how, from the config or from a PEFT adapter.

mod adapters;
mod beyond_factors;
mod peft;
mod resolved;
mod targets;

pub use resolved::Lora;
pub use targets::name_in_adapter;
pub(super) use targets::{adapter_spellings, table_spellings};
