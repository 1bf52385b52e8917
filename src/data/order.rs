//! Which rows each step takes. It depends on the seed and the epoch, never on the mesh.

use serde::{Deserialize, Serialize};

use crate::config::{Config, Train};
use crate::error::{Error, Result};
use crate::random::Key;

/// How far a run has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Whole epochs done.
    pub epochs: u64,
    /// Rows taken in the current epoch.
    pub rows: usize,
}

#[derive(Clone)]
pub struct Order {
    rows: usize,
    batch_size: usize,
    drop_last: bool,
    shuffle: Option<Key>,
    /// Kept so that the rows are shuffled once for each epoch, and not for each step.
    current: Option<ShuffledEpoch>,
}

#[derive(Clone)]
struct ShuffledEpoch {
    epoch: u64,
    rows: Vec<usize>,
}

impl Order {
    pub fn new(config: &Config, rows: usize) -> Result<Self> {
        let batch_size = config.train.global_batch_size;
        let drop_last = config.data.drop_last;
        if drop_last && rows < batch_size {
            let problem =
                format!("leaves no steps: the data has {rows} rows, and train.global_batch_size is {batch_size}");
            return Err(Error::config("data.drop_last", problem));
        }
        Ok(Self {
            rows,
            batch_size,
            drop_last,
            shuffle: config.data.shuffle.then(|| Key::new(config.train.seed, "order")),
            current: None,
        })
    }

    /// Every row, unshuffled.
    pub fn unshuffled(rows: usize, batch_size: usize) -> Self {
        Self { rows, batch_size, drop_last: false, shuffle: None, current: None }
    }

    /// The run's last step, for a run that has done `step` steps and reached `position`.
    pub fn total_steps(&self, train: &Train, step: u64, position: Position) -> u64 {
        let by_epochs = train.epoch_limit().map(|epochs| step.saturating_add(self.steps_left(position, epochs)));
        match (by_epochs, train.max_steps) {
            (Some(by_epochs), Some(max_steps)) => by_epochs.min(max_steps),
            (Some(limit), None) | (None, Some(limit)) => limit,
            (None, None) => unreachable!("a run has a limit on its epochs or its steps"),
        }
    }

    fn steps_in(&self, rows: usize) -> u64 {
        (if self.drop_last { rows / self.batch_size } else { rows.div_ceil(self.batch_size) }) as u64
    }

    /// The steps from `position` to the end of `epochs` epochs.
    pub fn steps_left(&self, position: Position, epochs: u64) -> u64 {
        let Some(later_epochs) = epochs.checked_sub(position.epochs + 1) else { return 0 };
        let in_this_epoch = self.steps_in(self.rows.saturating_sub(position.rows));
        later_epochs.saturating_mul(self.steps_in(self.rows)).saturating_add(in_this_epoch)
    }

    /// Moves a position that has no step left in its epoch to the start of the next.
    fn normalized(&self, position: Position) -> Position {
        let exhausted = self.steps_in(self.rows.saturating_sub(position.rows)) == 0;
        if exhausted { Position { epochs: position.epochs + 1, rows: 0 } } else { position }
    }

    /// The rows of the step at `position`, and the position after it.
    pub fn take(&mut self, position: Position) -> (Vec<usize>, Position) {
        let Position { epochs, rows: start } = self.normalized(position);
        let end = self.rows.min(start.saturating_add(self.batch_size));
        let after = self.normalized(Position { epochs, rows: end });
        let Some(key) = self.shuffle else { return ((start..end).collect(), after) };
        if self.current.as_ref().is_some_and(|current| current.epoch != epochs) {
            self.current = None;
        }
        let shuffle = || ShuffledEpoch { epoch: epochs, rows: permutation(self.rows, key.with(epochs)) };
        let current = self.current.get_or_insert_with(shuffle);
        (current.rows[start..end].to_vec(), after)
    }
}

/// The Fisher-Yates shuffle. It is written out here because a library's order could change between releases, and a
/// resumed run must see the same order.
fn permutation(length: usize, key: Key) -> Vec<usize> {
    let mut order: Vec<_> = (0..length).collect();
    for last in (1..length).rev() {
        order.swap(last, key.with(last as u64).below(last + 1));
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_takes_each_row_once_from_any_restart() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let mut config = Config::default();
            let rows = random.usize(9..40);
            let batch_size = random.usize(1..10);
            config.train.global_batch_size = batch_size;
            config.data.shuffle = random.bool();
            config.data.drop_last = random.bool();
            let mut order = Order::new(&config, rows).unwrap();
            let mut position = Position::default();
            let mut epochs = vec![Vec::new(); 3];
            let total = order.steps_left(position, 3);
            for step in 0..total {
                assert_eq!(order.steps_left(position, 3), total - step);
                let (taken, after) = order.take(position);
                assert_eq!(Order::new(&config, rows).unwrap().take(position), (taken.clone(), after));
                epochs[position.epochs as usize].extend(taken);
                position = after;
            }
            assert_eq!(position, Position { epochs: 3, rows: 0 });
            assert_eq!(epochs[0] != epochs[1], config.data.shuffle);
            for mut taken in epochs {
                taken.sort_unstable();
                taken.dedup();
                assert_eq!(taken.len(), if config.data.drop_last { rows - rows % batch_size } else { rows });
            }
        }
    }
}
