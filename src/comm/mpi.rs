//! Tensors over MPI.
//!
//! Each call is done when it returns: MPI libraries make progress only inside their own calls, so a call left in
//! flight would overlap nothing and hold up its peers. Tensors pass through host buffers a chunk at a time, which
//! serves GPU tensors too, bounds the memory, and keeps each count below MPI's limit of 2^31.

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Group, Source};
use tch::{Device, Kind, Tensor};

use super::transport::{Backend, Completion, Message, Transport};
use super::watchdog;
use crate::device::host::{bytes, bytes_mut, slice, slice_mut};
use crate::device::{TensorExt, staging};
use crate::error::Result;
use crate::mesh::runs;

/// The elements in one chunk of a collective. A chunk is small enough to stay in cache between the copy and the call.
const CHUNK_ELEMENTS: usize = 1 << 20;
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
    /// Views `buffer` as one row for each member, and cuts it into chunks of whole columns.
    fn chunks(&self, buffer: &Tensor) -> impl Iterator<Item = Tensor> {
        let members = self.communicator.size() as usize;
        let parts = buffer.view([members as i64, (buffer.numel() / members) as i64]);
        runs(parts.column_count(), CHUNK_ELEMENTS.div_ceil(members)).map(move |columns| parts.columns(columns))
    }

    fn own_part(&self, chunk: &Tensor) -> Tensor {
        chunk.get(self.index as i64)
    }
}

impl Transport for MpiGroup {
    fn index(&self) -> usize {
        self.index
    }

    fn all_reduce(&self, buffer: &Tensor) -> Completion {
        let flat = buffer.view([-1]);
        for chunk in runs(flat.numel(), CHUNK_ELEMENTS).map(|elements| flat.rows(elements)) {
            let input = on_host(&chunk, true);
            let mut sum = host_like(&chunk);
            let add = SystemOperation::sum();
            let _watch = watchdog::watch("all-reduce", self.name);
            match chunk.kind() {
                Kind::Double => {
                    self.communicator.all_reduce_into(slice::<f64>(&input), slice_mut::<f64>(&mut sum), add)
                }
                _ => self.communicator.all_reduce_into(slice::<f32>(&input), slice_mut::<f32>(&mut sum), add),
            }
            chunk.assign(&sum);
        }
        Box::new(|| ())
    }

    fn reduce_scatter(&self, buffer: &Tensor) -> Completion {
        for chunk in self.chunks(buffer) {
            let own = self.own_part(&chunk);
            let input = on_host(&chunk, true);
            let mut sum = host_like(&own);
            let _watch = watchdog::watch("reduce-scatter", self.name);
            self.communicator.reduce_scatter_block_into(
                slice::<f32>(&input),
                slice_mut::<f32>(&mut sum),
                SystemOperation::sum(),
            );
            own.assign(&sum);
        }
        Box::new(|| ())
    }

    fn all_gather(&self, buffer: &Tensor) -> Completion {
        for chunk in self.chunks(buffer) {
            let own = on_host(&self.own_part(&chunk), true);
            let mut all = host_like(&chunk);
            let _watch = watchdog::watch("all-gather", self.name);
            self.communicator.all_gather_into(bytes(&own), bytes_mut(&mut all));
            chunk.assign(&all);
        }
        Box::new(|| ())
    }

    fn exchange(&self, sends: &[Message], receives: &[Message]) -> Completion {
        let outgoing: Vec<_> = sends.iter().map(|Message { peer, tensor }| (*peer, on_host(tensor, true))).collect();
        let mut incoming: Vec<_> =
            receives.iter().map(|Message { peer, tensor }| (*peer, on_host(tensor, false))).collect();
        let peer = |index: usize| self.communicator.process_at_rank(index as i32);
        let _watch = watchdog::watch("send and receive", self.name);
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
        Box::new(|| ())
    }
}
