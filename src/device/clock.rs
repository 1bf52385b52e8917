//! Timing on the device's own timeline, since a GPU runs behind the host.

use std::cell::RefCell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUevent_flags};
use cudarc::driver::{CudaEvent, CudaStream};
use tch::Device;

use super::cuda;

const SAMPLE_PERIOD: Duration = Duration::from_millis(1);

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
    pub fn take(&self) -> f64 {
        self.stretches.take().iter().map(|(start, end)| end.seconds_since(start)).fold(0.0, |sum, part| sum + part)
    }
}

/// Runs `work`, and samples for how long a GPU had nothing queued meanwhile: the time that it waited for the host.
/// None for a CPU.
pub fn idle_seconds<T>(device: Device, work: impl FnOnce() -> T) -> (T, Option<f64>) {
    if !device.is_cuda() {
        return (work(), None);
    }
    let (stream, (working, finished)) = (cuda::compute_stream(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let sampler = scope.spawn(move || {
            let (mut idle, mut last) = (Duration::ZERO, Instant::now());
            while finished.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                let (is_idle, since) = (is_empty(&stream), std::mem::replace(&mut last, Instant::now()));
                idle += if is_idle { last - since } else { Duration::ZERO };
            }
            idle.as_secs_f64()
        });
        let result = work();
        drop(working);
        (result, Some(sampler.join().expect("a panic ends the job")))
    })
}

/// A failure is left for the thread that queues the work to meet.
fn is_empty(stream: &CudaStream) -> bool {
    // SAFETY: only asks about a live stream, which any thread may do.
    stream.context().bind_to_thread().is_ok() && unsafe { sys::cuStreamQuery(stream.cu_stream()) }.result().is_ok()
}
