//! Tensors over MPI.
//!
//! Each call is done when it returns: MPI libraries make progress only inside their own calls, so a call left in
//! flight would overlap nothing and hold up its peers. Tensors pass through host buffers a chunk at a time, which
//! serves GPU tensors too, bounds the memory, and keeps each count below MPI's limit of 2^31.
//!
//! Large collectives are made of sends and receives. MPI's own need all their parts side by side, which would take two
//! more copies of each chunk, and they cannot add in half precision.

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Group, Source};
use tch::{Device, Kind, Tensor};

use super::transport::{Backend, Completion, Message, Transport};
use super::watchdog;
use crate::device::host::{bytes, bytes_mut, slice, slice_mut};
use crate::device::{TensorExt, empty, staging};
use crate::error::Result;
use crate::mesh::{runs, split};

/// The elements in one chunk of a collective. A chunk is small enough to stay in cache between the copy and the call.
const CHUNK_ELEMENTS: usize = 1 << 19;
/// Up to this size, an all-reduce is left to MPI, which takes fewer rounds of messages.
const MAX_SMALL_ELEMENTS: usize = 1 << 15;
const MESSAGE_CHUNK_BYTES: usize = 1 << 30;

pub struct MpiBackend;

impl Backend for MpiBackend {
    fn connect(&self, name: &'static str, members: &[usize], index: usize) -> Result<Box<dyn Transport>> {
        Ok(Box::new(MpiGroup { name, index, communicator: communicator_of(name, members) }))
    }
}

pub(super) fn communicator_of(name: &'static str, members: &[usize]) -> SimpleCommunicator {
    let _watch = watchdog::watch("connecting", name);
    let world = SimpleCommunicator::world();
    let ranks: Vec<_> = members.iter().map(|&rank| rank as i32).collect();
    world.split_by_subgroup(&world.group().include(&ranks)).expect("only members connect")
}

struct MpiGroup {
    name: &'static str,
    index: usize,
    communicator: SimpleCommunicator,
}

fn host_like(tensor: &Tensor) -> Tensor {
    staging(tensor.numel(), tensor.kind(), tensor.device()).view_as(tensor)
}

/// Returns the tensor itself if it is contiguous host memory, or else a staging buffer, which is filled if `outgoing`.
fn on_host(tensor: &Tensor, outgoing: bool) -> Tensor {
    if tensor.device() == Device::Cpu && tensor.is_contiguous() {
        return tensor.shallow_clone();
    }
    let host = host_like(tensor);
    if outgoing {
        host.assign(tensor);
    }
    host
}

impl MpiGroup {
    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.communicator.size() as usize).filter(|&member| member != self.index)
    }

    /// Divides `buffer` among the members, and calls `work` with one chunk of each member's part at a time.
    fn for_each_chunk(&self, buffer: &Tensor, mut work: impl FnMut(&[Tensor])) {
        let members = self.communicator.size() as usize;
        let flat = buffer.view([-1]);
        let parts = Vec::from_iter((0..members).map(|member| flat.rows(split(flat.numel(), members, member))));
        for chunk in runs(flat.numel().div_ceil(members), CHUNK_ELEMENTS.div_ceil(members)) {
            work(&Vec::from_iter(parts.iter().map(|part| part.slice(0, chunk.start as i64, chunk.end as i64, 1))));
        }
    }

    /// Sums the members' terms of this member's chunk, in a fixed order and in at least fp32.
    fn sum_own(&self, operation: &'static str, chunks: &[Tensor]) {
        let own = &chunks[self.index];
        let terms =
            Vec::from_iter(self.peers().map(|peer| Message { peer, tensor: empty([own.numel()], own.options()) }));
        let sends = Vec::from_iter(self.peers().map(|peer| Message { peer, tensor: chunks[peer].shallow_clone() }));
        self.send_and_receive(operation, &sends, &terms);
        let sum = widened(own);
        for term in terms {
            sum.accumulate(&term.tensor);
        }
        own.assign(&sum);
    }

    /// Sends this member's chunk to the others, and receives theirs.
    fn share_own(&self, operation: &'static str, chunks: &[Tensor]) {
        let message = |peer: usize, member: usize| Message { peer, tensor: chunks[member].shallow_clone() };
        let sends = Vec::from_iter(self.peers().map(|peer| message(peer, self.index)));
        self.send_and_receive(operation, &sends, &Vec::from_iter(self.peers().map(|peer| message(peer, peer))));
    }

    fn all_reduce_small(&self, buffer: &Tensor) {
        let input = on_host(&widened(buffer), true);
        let mut sum = input.empty_like();
        let add = SystemOperation::sum();
        let _watch = watchdog::watch("all-reduce", self.name);
        match input.kind() {
            Kind::Double => self.communicator.all_reduce_into(slice::<f64>(&input), slice_mut::<f64>(&mut sum), add),
            _ => self.communicator.all_reduce_into(slice::<f32>(&input), slice_mut::<f32>(&mut sum), add),
        }
        buffer.assign(&sum);
    }

    fn send_and_receive(&self, operation: &'static str, sends: &[Message], receives: &[Message]) {
        let outgoing: Vec<_> = sends.iter().map(|Message { peer, tensor }| (*peer, on_host(tensor, true))).collect();
        let mut incoming: Vec<_> =
            receives.iter().map(|Message { peer, tensor }| (*peer, on_host(tensor, false))).collect();
        let peer = |index: usize| self.communicator.process_at_rank(index as i32);
        let _watch = watchdog::watch(operation, self.name);
        mpi::request::scope(|scope| {
            let mut requests = Vec::new();
            for (from, tensor) in &mut incoming {
                for chunk in bytes_mut(tensor).chunks_mut(MESSAGE_CHUNK_BYTES) {
                    requests.push(peer(*from).immediate_receive_into(scope, chunk));
                }
            }
            for (to, tensor) in &outgoing {
                for chunk in bytes(tensor).chunks(MESSAGE_CHUNK_BYTES) {
                    requests.push(peer(*to).immediate_send(scope, chunk));
                }
            }
            for request in requests {
                request.wait_without_status();
            }
        });
        // Where no staging buffer was needed this copies a tensor onto itself, which costs nothing.
        for (Message { tensor, .. }, (_, host)) in receives.iter().zip(incoming) {
            tensor.assign(&host);
        }
    }
}

/// The tensor itself if it is fp32 or fp64, and otherwise a copy in fp32.
fn widened(tensor: &Tensor) -> Tensor {
    if tensor.kind() == Kind::Double { tensor.shallow_clone() } else { tensor.fp32() }
}

impl Transport for MpiGroup {
    fn index(&self) -> usize {
        self.index
    }

    fn all_reduce(&self, buffer: &Tensor) -> Completion {
        if buffer.numel() <= MAX_SMALL_ELEMENTS {
            self.all_reduce_small(buffer);
        } else {
            self.for_each_chunk(buffer, |chunks| {
                self.sum_own("all-reduce", chunks);
                self.share_own("all-reduce", chunks);
            });
        }
        Box::new(|| ())
    }

    fn reduce_scatter(&self, buffer: &Tensor) -> Completion {
        self.for_each_chunk(buffer, |chunks| self.sum_own("reduce-scatter", chunks));
        Box::new(|| ())
    }

    fn all_gather(&self, buffer: &Tensor) -> Completion {
        self.for_each_chunk(buffer, |chunks| self.share_own("all-gather", chunks));
        Box::new(|| ())
    }

    fn exchange(&self, sends: &[Message], receives: &[Message]) -> Completion {
        self.send_and_receive("send and receive", sends, receives);
        Box::new(|| ())
    }
}
