//! Tensors over MPI.
//!
//! Each call is done when it returns: MPI libraries make progress only inside their own calls, so a call left in
//! flight would overlap nothing and hold up its peers. Tensors pass through host buffers a piece at a time, which
//! serves GPU tensors too, bounds the memory, and keeps each count below MPI's limit of 2^31.

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Group, Source};
use tch::{Device, Kind, Tensor};

use super::{Backend, Completion, Message, Transport, watchdog};
use crate::device::host::{bytes, bytes_mut, slice, slice_mut};
use crate::device::{TensorExt, staging};
use crate::error::Result;
use crate::mesh::runs;

/// Elements in a piece of a collective: small enough to stay in cache between the copy and the call.
const PIECE: usize = 1 << 20;
const MESSAGE_PIECE_BYTES: usize = 1 << 30;

pub struct MpiBackend;

impl Backend for MpiBackend {
    fn connect(&self, name: &'static str, members: &[usize]) -> Result<Box<dyn Transport>> {
        Ok(Box::new(MpiGroup { name, communicator: communicator_of(name, members) }))
    }
}

pub(super) fn communicator_of(name: &'static str, members: &[usize]) -> SimpleCommunicator {
    let _watch = watchdog::watch("connecting", name);
    let (world, ranks) = (SimpleCommunicator::world(), members.iter().map(|&rank| rank as i32).collect::<Vec<_>>());
    world.split_by_subgroup(&world.group().include(&ranks)).expect("only members connect")
}

struct MpiGroup {
    name: &'static str,
    communicator: SimpleCommunicator,
}

fn host_like(tensor: &Tensor) -> Tensor {
    staging(tensor.numel(), tensor.kind(), tensor.device()).view_as(tensor)
}

/// The tensor itself if it is contiguous host memory; else a buffer to stand in for it, filled if `outgoing`.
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
    /// `buffer` as one row for each member, in pieces of whole columns.
    fn pieces(&self, buffer: &Tensor) -> impl Iterator<Item = Tensor> {
        let members = self.communicator.size() as usize;
        let parts = buffer.view([members as i64, (buffer.numel() / members) as i64]);
        runs(parts.column_count(), PIECE.div_ceil(members)).map(move |columns| parts.columns(columns))
    }

    fn own_part(&self, piece: &Tensor) -> Tensor {
        piece.get(self.communicator.rank().into())
    }
}

impl Transport for MpiGroup {
    fn all_reduce(&self, buffer: &Tensor) -> Completion {
        let flat = buffer.view([-1]);
        for piece in runs(flat.numel(), PIECE).map(|elements| flat.rows(elements)) {
            let (input, mut sum, add) = (on_host(&piece, true), host_like(&piece), SystemOperation::sum());
            let _watch = watchdog::watch("all-reduce", self.name);
            match piece.kind() {
                Kind::Double => {
                    self.communicator.all_reduce_into(slice::<f64>(&input), slice_mut::<f64>(&mut sum), add)
                }
                _ => self.communicator.all_reduce_into(slice::<f32>(&input), slice_mut::<f32>(&mut sum), add),
            }
            piece.assign(&sum);
        }
        Box::new(|| ())
    }

    fn reduce_scatter(&self, buffer: &Tensor) -> Completion {
        for piece in self.pieces(buffer) {
            let own = self.own_part(&piece);
            let (input, mut sum) = (on_host(&piece, true), host_like(&own));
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
        for piece in self.pieces(buffer) {
            let (own, mut all) = (on_host(&self.own_part(&piece), true), host_like(&piece));
            let _watch = watchdog::watch("all-gather", self.name);
            self.communicator.all_gather_into(bytes(&own), bytes_mut(&mut all));
            piece.assign(&all);
        }
        Box::new(|| ())
    }

    fn exchange(&self, sends: &[Message], receives: &[Message]) -> Completion {
        let outgoing: Vec<_> = sends.iter().map(|(peer, tensor)| (*peer, on_host(tensor, true))).collect();
        let mut incoming: Vec<_> = receives.iter().map(|(peer, tensor)| (*peer, on_host(tensor, false))).collect();
        let peer = |index: usize| self.communicator.process_at_rank(index as i32);
        let _watch = watchdog::watch("send and receive", self.name);
        mpi::request::scope(|scope| {
            let mut requests = Vec::new();
            for (from, tensor) in &mut incoming {
                let pieces = bytes_mut(tensor).chunks_mut(MESSAGE_PIECE_BYTES);
                requests.extend(pieces.map(|piece| peer(*from).immediate_receive_into(scope, piece)));
            }
            for (to, tensor) in &outgoing {
                requests.extend(
                    bytes(tensor).chunks(MESSAGE_PIECE_BYTES).map(|piece| peer(*to).immediate_send(scope, piece)),
                );
            }
            requests.into_iter().for_each(|request| request.wait_without_status());
        });
        // Copying a tensor onto itself costs nothing.
        receives.iter().zip(incoming).for_each(|((_, tensor), (_, host))| tensor.assign(&host));
        Box::new(|| ())
    }
}
