//! How a model is spread over the mesh: process groups, pipeline stages and ZeRO's buckets.

mod groups;
pub mod pipeline;
mod topology;
pub mod zero;

pub use groups::Groups;
pub use topology::Topology;
