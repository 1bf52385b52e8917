//! How a model is spread over the mesh: tensor seams, pipeline stages and ZeRO buckets.

mod groups;
pub mod pipeline;
mod seams;
mod topology;
pub mod zero;

pub use groups::Groups;
pub use topology::Topology;
