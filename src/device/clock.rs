//! Timing on the device's own timeline, since a GPU runs behind the host.

use std::cell::RefCell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUevent_flags};
use cudarc::driver::{CudaEvent, CudaStream};
use tch::Device;

use super::cuda;

const SAMPLE_PERIOD: Duration = Duration::from_millis(1);

/// Adds up the time that a device spends inside chosen sections of code.
pub struct Stopwatch {
    device: Device,
    intervals: RefCell<Vec<Interval>>,
}

struct Interval {
    start: Timestamp,
    end: Timestamp,
}

enum Timestamp {
    Host(Instant),
    Stream(CudaEvent),
}

impl Timestamp {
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
        Self { device, intervals: RefCell::default() }
    }

    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Timestamp::now(self.device);
        let result = work();
        self.intervals.borrow_mut().push(Interval { start, end: Timestamp::now(self.device) });
        result
    }

    /// Returns the seconds that were timed since the last call. The device must have finished the timed work.
    pub fn take(&self) -> f64 {
        let mut seconds = 0.0;
        for Interval { start, end } in &self.intervals.take() {
            seconds += end.seconds_since(start);
        }
        seconds
    }
}

/// Runs `work`, and samples for how long a GPU had nothing queued meanwhile: the time that it waited for the host.
/// That time is None for a CPU.
pub fn idle_seconds<T>(device: Device, work: impl FnOnce() -> T) -> (T, Option<f64>) {
    if !device.is_cuda() {
        return (work(), None);
    }
    let stream = cuda::compute_stream();
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let sampler = scope.spawn(move || {
            let mut idle = Duration::ZERO;
            let mut last_sample = Instant::now();
            while finished.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                let is_idle = is_empty(&stream);
                let now = Instant::now();
                if is_idle {
                    idle += now - last_sample;
                }
                last_sample = now;
            }
            idle.as_secs_f64()
        });
        let result = work();
        drop(working);
        (result, Some(sampler.join().expect("a panic ends the job")))
    })
}

/// Whether the stream has no work queued. Errors are ignored, since the thread that queues the work will get them too.
fn is_empty(stream: &CudaStream) -> bool {
    // SAFETY: this only asks about a live stream, which any thread may do.
    stream.context().bind_to_thread().is_ok() && unsafe { sys::cuStreamQuery(stream.cu_stream()) }.result().is_ok()
}
