//! Communication between ranks.
//!
//! [`World`] starts the job and carries small control messages over MPI. Tensors go through a [`Group`], which is
//! the same code on every back end.

mod assignment;
mod binding;
pub mod failure;
mod mpi;
pub mod nccl;
pub mod network;
mod peers;
#[cfg(test)]
pub mod recording;
pub mod watchdog;
mod world;

use std::rc::Rc;

use tch::Tensor;

pub use self::mpi::MpiBackend;
use crate::device::Stopwatch;
use crate::error::Result;
pub use binding::{Binding, bind, host_name};
pub use world::World;

/// The name of the group whose members exchange messages, each with the one before and the one after it, in a ring.
pub const PIPELINE_GROUP: &str = "pipeline";

/// A tensor and the member of the group that it goes to or comes from.
pub type Message = (usize, Tensor);

/// Completes a call. After it, work queued on the device sees the call's result.
pub type Completion = Box<dyn FnOnce()>;

/// The collectives of one group of two or more ranks, in place on contiguous tensors.
///
/// Callers keep to NCCL's rules, the strictest: all members make the same calls in the same order, and a send may
/// block until it is received. Sums are of fp32 or fp64. A failure ends the job, so no call returns an error.
pub trait Transport {
    fn all_reduce(&self, buffer: &Tensor) -> Completion;
    /// `buffer` is flat, one equal part for each member. This member's part gets the sum; the rest is left undefined.
    fn reduce_scatter(&self, buffer: &Tensor) -> Completion;
    /// `buffer` is flat, one equal part for each member, and each member supplies its own.
    fn all_gather(&self, buffer: &Tensor) -> Completion;
    /// Sends and receives that progress together.
    fn exchange(&self, sends: &[Message], receives: &[Message]) -> Completion;
}

pub trait Backend {
    /// Joins `members`, which are ranks of the world. Each of them makes the same call.
    fn connect(&self, name: &'static str, members: &[usize]) -> Result<Box<dyn Transport>>;
}

/// Some ranks and their transport. In a group of one, every collective is already done.
pub struct Group {
    pub size: usize,
    /// This rank's place among the members.
    pub index: usize,
    transport: Option<Box<dyn Transport>>,
    /// Times all that the device spends on communication rather than beside it.
    exposed: Rc<Stopwatch>,
}

/// A call in flight. Its tensors are not to be touched until it has been waited for.
#[must_use]
#[derive(Default)]
pub struct Pending(Option<(Completion, Rc<Stopwatch>)>);

impl Pending {
    pub fn wait(self) {
        if let Some((complete, exposed)) = self.0 {
            exposed.time(complete);
        }
    }
}

impl Group {
    pub fn new(
        backend: &dyn Backend,
        name: &'static str,
        members: &[usize],
        rank: usize,
        exposed: Rc<Stopwatch>,
    ) -> Result<Self> {
        let index = members.iter().position(|&member| member == rank).expect("a rank is in its own groups");
        let transport = (members.len() > 1).then(|| backend.connect(name, members)).transpose()?;
        Ok(Self { size: members.len(), index, transport, exposed })
    }

    fn start(&self, call: impl FnOnce(&dyn Transport) -> Completion) -> Pending {
        Pending(
            self.transport.as_deref().map(|transport| (self.exposed.time(|| call(transport)), self.exposed.clone())),
        )
    }

    pub fn all_reduce(&self, buffer: &Tensor) -> Pending {
        self.start(|transport| transport.all_reduce(buffer))
    }

    pub fn reduce_scatter(&self, buffer: &Tensor) -> Pending {
        self.start(|transport| transport.reduce_scatter(buffer))
    }

    pub fn all_gather(&self, buffer: &Tensor) -> Pending {
        self.start(|transport| transport.all_gather(buffer))
    }

    pub fn exchange(&self, sends: &[Message], receives: &[Message]) -> Pending {
        self.start(|transport| transport.exchange(sends, receives))
    }
}
