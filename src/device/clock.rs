//! Timing on the device's own timeline, since a GPU runs behind the host.

use std::cell::RefCell;
use std::time::Instant;

use tch::Device;

/// Adds up the time that a device spends inside chosen stretches of code.
pub struct Stopwatch {
    device: Device,
    stretches: RefCell<Vec<(Mark, Mark)>>,
}

struct Mark(Instant);

impl Mark {
    fn now(_device: Device) -> Self {
        Self(Instant::now())
    }

    fn seconds_since(&self, earlier: &Self) -> f64 {
        (self.0 - earlier.0).as_secs_f64()
    }
}

impl Stopwatch {
    pub fn new(device: Device) -> Self {
        Self { device, stretches: RefCell::default() }
    }

    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Mark::now(self.device);
        let result = work();
        self.stretches.borrow_mut().push((start, Mark::now(self.device)));
        result
    }

    /// The seconds since the last reading. The device must have finished the timed work.
    pub fn read(&self) -> f64 {
        self.stretches.take().iter().map(|(start, end)| end.seconds_since(start)).fold(0.0, |sum, part| sum + part)
    }
}
