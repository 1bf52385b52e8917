//! How a model is spread over the mesh: tensor parallelism, pipeline stages and ZeRO's buckets.

mod groups;
pub mod pipeline;
mod tensor;
mod topology;
pub mod zero;

pub use groups::Groups;
pub use topology::Topology;
