//! Which rows each step takes. It depends on the seed and the epoch, never on the mesh.

mod passes;
mod weighted;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Mix;
use crate::config::{Config, Epochs, Train};
use crate::error::{Error, Result};
use crate::random::Key;
use passes::Passes;
use weighted::Weighted;

/// How far a run has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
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
    draw: Draw,
}

#[derive(Clone)]
enum Draw {
    /// An epoch is a pass over all the rows.
    Once(Passes),
    /// `next` is the position that `sources` have reached.
    ByWeight { sources: Weighted, next: Position },
}

impl Order {
    pub fn new(config: &Config, mix: &Mix) -> Result<Self> {
        let rows = Vec::from_iter(mix.parts.iter().map(|part| part.prepared.rows));
        Self::of_sources(config, &rows, mix.is_weighted().then(|| mix.shares()).as_deref())
    }

    fn of_sources(config: &Config, rows_by_source: &[usize], shares: Option<&[f64]>) -> Result<Self> {
        let rows = rows_by_source.iter().sum();
        let batch_size = config.train.global_batch_size;
        let drop_last = config.data.drop_last;
        if drop_last && rows < batch_size {
            let problem =
                format!("leaves no steps: the data has {rows} rows, and train.global_batch_size is {batch_size}");
            return Err(Error::config("data.drop_last", problem));
        }
        let shuffle = |purpose| config.data.shuffle.then(|| Key::new(config.train.seed, purpose));
        let draw = match shares {
            None => Draw::Once(Passes::new(rows, shuffle("order"))),
            Some(shares) => Draw::ByWeight {
                sources: Weighted::new(rows_by_source, shares, shuffle("order of a source")),
                next: Position::default(),
            },
        };
        Ok(Self { rows, batch_size, drop_last, draw })
    }

    /// Every row, unshuffled.
    pub fn unshuffled(rows: usize, batch_size: usize) -> Self {
        Self { rows, batch_size, drop_last: false, draw: Draw::Once(Passes::new(rows, None)) }
    }

    /// How many rows a run's first `steps` take.
    pub fn rows_in(&self, steps: u64) -> f64 {
        let per_epoch = self.steps_in(self.rows);
        let in_epoch = self.rows.min(per_epoch as usize * self.batch_size);
        (steps / per_epoch) as f64 * in_epoch as f64 + (steps % per_epoch) as f64 * self.batch_size as f64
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

    /// The steps from `position` to the end of `epochs` epochs. As in transformers, part of an epoch is rounded up.
    pub fn steps_left(&self, position: Position, Epochs(epochs): Epochs) -> u64 {
        // This keeps 1.1 epochs of 10 steps from being 12 steps.
        const ROUNDING: f64 = 1.0 - 1e-12;
        let per_epoch = self.steps_in(self.rows);
        let in_all = (epochs * per_epoch as f64 * ROUNDING).ceil() as u64;
        let done_in_this_epoch = per_epoch - self.steps_in(self.rows.saturating_sub(position.rows));
        in_all.saturating_sub(position.epochs.saturating_mul(per_epoch).saturating_add(done_in_this_epoch))
    }

    /// Moves a position that has no step left in its epoch to the start of the next.
    fn normalized(&self, position: Position) -> Position {
        let exhausted = self.steps_in(self.rows.saturating_sub(position.rows)) == 0;
        if exhausted { Position { epochs: position.epochs + 1, rows: 0 } } else { position }
    }

    /// How many rows the step at a normalized `position` has, and the position after it.
    fn step_at(&self, position: Position) -> (usize, Position) {
        let end = self.rows.min(position.rows.saturating_add(self.batch_size));
        (end - position.rows, self.normalized(Position { rows: end, ..position }))
    }

    /// The rows of the step at `position`, and the position after it.
    pub fn take(&mut self, position: Position) -> (Vec<usize>, Position) {
        let position = self.normalized(position);
        let (count, after) = self.step_at(position);
        self.replay_up_to(position);
        let rows = match &mut self.draw {
            Draw::Once(passes) => (0..count).map(|index| passes.row(position.epochs, position.rows + index)).collect(),
            Draw::ByWeight { sources, next } => {
                *next = after;
                sources.take(count)
            }
        };
        (rows, after)
    }

    /// The rows that this many `steps` from `position` take.
    pub fn rows_of_steps(mut self, mut position: Position, steps: u64) -> BTreeSet<usize> {
        let mut rows = BTreeSet::new();
        for _ in 0..steps {
            let (taken, after) = self.take(position);
            rows.extend(taken);
            position = after;
            if rows.len() == self.rows {
                break;
            }
        }
        rows
    }

    /// What each weighted source has given depends on all the steps before, so a resume counts through those.
    fn replay_up_to(&mut self, position: Position) {
        let Draw::ByWeight { sources, next } = &self.draw else { return };
        if *next == position {
            return;
        }
        let mut sources = sources.clone();
        sources.restart();
        let mut reached = Position::default();
        while reached < position {
            let (count, after) = self.step_at(reached);
            sources.skip(count);
            reached = after;
        }
        self.draw = Draw::ByWeight { sources, next: position };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_an_epoch_is_rounded_up_to_a_step() {
        let order = Order::unshuffled(98, 10);
        let steps = [0.001, 0.25, 1.1, 2.0, 2.7].map(|epochs| order.steps_left(Position::default(), Epochs(epochs)));
        assert_eq!(steps, [1, 3, 11, 20, 27]);
        assert_eq!(order.steps_left(Position { epochs: 2, rows: 30 }, Epochs(2.7)), 4);
        assert_eq!(order.rows_in(27), 266.0);
    }

    #[test]
    fn each_step_has_each_sources_share_and_no_row_repeats_early() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let mut config = Config::default();
            config.train.global_batch_size = random.usize(1..11);
            config.data.shuffle = random.bool();
            config.data.drop_last = random.bool();
            let sizes = Vec::from_iter((0..random.usize(2..6)).map(|_| random.usize(5..20)));
            let weights = Vec::from_iter(sizes.iter().map(|_| random.usize(1..9)));
            let total: usize = weights.iter().sum();
            let shares = Vec::from_iter(weights.iter().map(|&weight| weight as f64 / total as f64));
            let new = || Order::of_sources(&config, &sizes, Some(&shares)).unwrap();
            let mut order = new();
            let mut position = Position::default();
            let mut taken = vec![Vec::new(); sizes.len()];
            for step in 1..=40 {
                let (rows, after) = order.take(position);
                assert_eq!(new().take(position), (rows.clone(), after));
                position = after;
                for (source, taken) in taken.iter_mut().enumerate() {
                    let first: usize = sizes[..source].iter().sum();
                    let own = Vec::from_iter(rows.iter().filter(|row| (first..first + sizes[source]).contains(row)));
                    let exact = rows.len() * weights[source];
                    assert!((exact / total..=exact.div_ceil(total)).contains(&own.len()));
                    taken.extend(own.into_iter().copied());
                    assert!((taken.len() as f64 - shares[source] * order.rows_in(step)).abs() < 2.0);
                }
            }
            for (taken, &size) in taken.iter().zip(&sizes) {
                assert!(taken.chunks(size).all(|pass| std::collections::BTreeSet::from_iter(pass).len() == pass.len()));
            }
        }
    }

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
            let mut order = Order::of_sources(&config, &[rows], None).unwrap();
            let mut position = Position::default();
            let mut epochs = vec![Vec::new(); 3];
            let total = order.steps_left(position, Epochs(3.0));
            for step in 0..total {
                assert_eq!(order.steps_left(position, Epochs(3.0)), total - step);
                let (taken, after) = order.take(position);
                assert_eq!(Order::of_sources(&config, &[rows], None).unwrap().take(position), (taken.clone(), after));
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
