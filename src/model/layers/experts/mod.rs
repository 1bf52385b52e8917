//! The routed experts of a mixture: `routed` takes the rows to them and back, and `local` computes one rank's.

mod local;
mod routed;

pub use routed::{OverlappedWork, RoutedExperts, RoutedGradients, RoutedSaved};
