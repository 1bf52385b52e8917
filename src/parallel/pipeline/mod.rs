//! A schedule is a list of actions for each rank, and one executor runs any such list. With one stage the list is
//! gradient accumulation, so there is one training loop.

mod executor;
mod gradients;
mod schedule;
mod stages;

pub use executor::{HeadWork, MAX_EXCHANGES_IN_FLIGHT, Mode, Pipeline};
pub use schedule::Schedule;
pub use stages::stage_layers;
