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
    batch: usize,
    drop_last: bool,
    shuffle: Option<Key>,
    /// An epoch and its order.
    current: Option<(u64, Vec<usize>)>,
}

impl Order {
    pub fn new(config: &Config, rows: usize) -> Result<Self> {
        let (batch, drop_last) = (config.train.global_batch_size, config.data.drop_last);
        if drop_last && rows < batch {
            let problem = format!("leaves no steps: the data has {rows} rows, and train.global_batch_size is {batch}");
            return Err(Error::config("data.drop_last", problem));
        }
        Ok(Self {
            rows,
            batch,
            drop_last,
            shuffle: config.data.shuffle.then(|| Key::new(config.train.seed, "order")),
            current: None,
        })
    }

    /// Every row, unshuffled.
    pub fn as_in_file(rows: usize, batch: usize) -> Self {
        Self { rows, batch, drop_last: false, shuffle: None, current: None }
    }

    /// The run's last step, for a run that has done `step` steps and reached `position`.
    pub fn total_steps(&self, train: &Train, step: u64, position: Position) -> u64 {
        let by_epochs = train.epoch_limit().map(|epochs| step.saturating_add(self.steps_left(position, epochs)));
        by_epochs.into_iter().chain(train.max_steps).min().expect("a run has a limit on its epochs or its steps")
    }

    fn steps_in(&self, rows: usize) -> u64 {
        (if self.drop_last { rows / self.batch } else { rows.div_ceil(self.batch) }) as u64
    }

    /// The steps from `position` to the end of `epochs` epochs.
    pub fn steps_left(&self, position: Position, epochs: u64) -> u64 {
        let Some(later_epochs) = epochs.checked_sub(position.epochs + 1) else { return 0 };
        later_epochs
            .saturating_mul(self.steps_in(self.rows))
            .saturating_add(self.steps_in(self.rows.saturating_sub(position.rows)))
    }

    /// Moves a position that has no step left in its epoch to the start of the next.
    fn settled(&self, position: Position) -> Position {
        let exhausted = self.steps_in(self.rows.saturating_sub(position.rows)) == 0;
        if exhausted { Position { epochs: position.epochs + 1, rows: 0 } } else { position }
    }

    /// The rows of the step at `position`, and the position after it.
    pub fn take(&mut self, position: Position) -> (Vec<usize>, Position) {
        let Position { epochs, rows: start } = self.settled(position);
        let end = self.rows.min(start.saturating_add(self.batch));
        let after = self.settled(Position { epochs, rows: end });
        let Some(key) = self.shuffle else { return ((start..end).collect(), after) };
        self.current.take_if(|(epoch, _)| *epoch != epochs);
        let (_, order) = self.current.get_or_insert_with(|| (epochs, permutation(self.rows, key.with(epochs))));
        (order[start..end].to_vec(), after)
    }
}

/// Fisher and Yates's shuffle. Not a library's, whose order could change between releases, under a resumed run.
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
            let (rows, batch) = (random.usize(9..40), random.usize(1..10));
            (config.train.global_batch_size, config.data.shuffle, config.data.drop_last) =
                (batch, random.bool(), random.bool());
            let (mut order, mut position) = (Order::new(&config, rows).unwrap(), Position::default());
            let (mut epochs, total) = (vec![Vec::new(); 3], order.steps_left(position, 3));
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
                assert_eq!(taken.len(), if config.data.drop_last { rows - rows % batch } else { rows });
            }
        }
    }
}
