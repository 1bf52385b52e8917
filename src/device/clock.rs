//! Timing on the device's own timeline, since a GPU runs behind the host.

use std::cell::RefCell;
use std::time::Instant;

use cudarc::driver::CudaEvent;
use cudarc::driver::sys::CUevent_flags;
use tch::Device;

use super::cuda;

/// Adds up the time that a device spends inside chosen stretches of code.
pub struct Stopwatch {
    device: Device,
    stretches: RefCell<Vec<(Mark, Mark)>>,
}

enum Mark {
    Host(Instant),
    Stream(CudaEvent),
}

impl Mark {
    fn now(device: Device) -> Self {
        if !device.is_cuda() {
            return Self::Host(Instant::now());
        }
        let timed = Some(CUevent_flags::CU_EVENT_DEFAULT);
        Self::Stream(cuda::compute_stream().record_event(timed).expect("cannot record a CUDA event"))
    }

    fn seconds_since(&self, earlier: &Self) -> f64 {
        match (earlier, self) {
            (Self::Host(start), Self::Host(end)) => (*end - *start).as_secs_f64(),
            (Self::Stream(start), Self::Stream(end)) => {
                f64::from(start.elapsed_ms(end).expect("cannot read a CUDA event")) / 1e3
            }
            _ => unreachable!("a stopwatch has one device"),
        }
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
