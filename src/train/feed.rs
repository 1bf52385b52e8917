//! Reads and packs the next step's rows while the current step runs.

use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;

use crate::data::{Mix, Order, PackedStep, Packer, Position};
use crate::error::Result;

pub struct Feed {
    steps: Option<Receiver<Result<(PackedStep, Position)>>>,
    reader: Option<JoinHandle<()>>,
}

impl Feed {
    /// Feeds the data-parallel rank `rank`, from `position` on.
    pub fn start(data: &Mix, mut order: Order, mut position: Position, packer: Packer, rank: usize) -> Result<Self> {
        let rows = data.open()?;
        let (sender, steps) = mpsc::sync_channel(0);
        let reader = std::thread::spawn(move || {
            let mut next = || {
                let (indices, after) = order.take(position);
                position = after;
                Ok((rows.read_step(&indices, &packer, rank)?, after))
            };
            while sender.send(next()).is_ok() {}
        });
        Ok(Self { steps: Some(steps), reader: Some(reader) })
    }

    /// A step's rows, and the position after them.
    pub fn next(&self) -> Result<(PackedStep, Position)> {
        let steps = self.steps.as_ref().expect("only dropping the feed takes this");
        steps.recv().expect("the reader runs until the feed is dropped")
    }
}

impl Drop for Feed {
    /// HDF5 must not be in use on another thread when the process exits.
    fn drop(&mut self) {
        // This makes the reader's next send fail, which ends its loop.
        self.steps = None;
        if let Some(reader) = self.reader.take() {
            drop(reader.join());
        }
    }
}
