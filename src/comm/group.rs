//! A process group: the handle through which the rest of the program calls collectives.

use std::rc::Rc;

use tch::Tensor;

use super::transport::{Backend, Completion, Message, Transport};
use crate::device::{Stopwatch, TensorExt};
use crate::error::Result;

/// Some ranks and their transport. A group of one has no transport, as it has nothing to communicate.
pub struct Group {
    pub size: usize,
    /// This rank's index among the members.
    pub index: usize,
    transport: Option<Box<dyn Transport>>,
    /// Measures exposed communication: the time that the device spends on it with no computation to overlap it.
    exposed: Rc<Stopwatch>,
}

/// A call in flight. Its tensors must not be touched until it has been waited for. The default is already complete.
#[must_use]
#[derive(Default)]
pub struct Pending {
    call: Option<StartedCall>,
}

struct StartedCall {
    complete: Completion,
    exposed: Rc<Stopwatch>,
}

impl Pending {
    pub fn wait(self) {
        if let Some(StartedCall { complete, exposed }) = self.call {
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
        let transport = if members.len() > 1 { Some(backend.connect(name, members, index)?) } else { None };
        Ok(Self { size: members.len(), index, transport, exposed })
    }

    fn start(&self, call: impl FnOnce(&dyn Transport) -> Completion) -> Pending {
        let Some(transport) = self.transport.as_deref() else { return Pending::default() };
        let complete = self.exposed.time(|| call(transport));
        Pending { call: Some(StartedCall { complete, exposed: self.exposed.clone() }) }
    }

    /// All members' buffers have one size, so where that is 0, all know that there is nothing to do.
    fn start_on(&self, buffer: &Tensor, call: impl FnOnce(&dyn Transport) -> Completion) -> Pending {
        if buffer.numel() == 0 { Pending::default() } else { self.start(call) }
    }

    pub fn all_reduce(&self, buffer: &Tensor) -> Pending {
        self.start_on(buffer, |transport| transport.all_reduce(buffer))
    }

    pub fn reduce_scatter(&self, buffer: &Tensor) -> Pending {
        self.start_on(buffer, |transport| transport.reduce_scatter(buffer))
    }

    pub fn all_gather(&self, buffer: &Tensor) -> Pending {
        self.start_on(buffer, |transport| transport.all_gather(buffer))
    }

    pub fn exchange(&self, sends: &[Message], receives: &[Message]) -> Pending {
        self.start(|transport| transport.exchange(sends, receives))
    }

    /// See [`Transport::all_to_all`]. A group of one copies `send` to `receive`.
    pub fn all_to_all(
        &self,
        send: &Tensor,
        send_counts: &[usize],
        receive: &Tensor,
        receive_counts: &[usize],
    ) -> Pending {
        self.check_counts(send, send_counts);
        self.check_counts(receive, receive_counts);
        assert_eq!(send_counts[self.index], receive_counts[self.index], "a rank receives what it sends to itself");
        assert!(
            send.options() == receive.options() && send.size()[1..] == receive.size()[1..],
            "an all-to-all needs rows of one shape, type and device"
        );
        if self.transport.is_none() {
            receive.assign(send);
        }
        self.start(|transport| transport.all_to_all(send, send_counts, receive, receive_counts))
    }

    fn check_counts(&self, tensor: &Tensor, counts: &[usize]) {
        assert!(tensor.is_contiguous(), "an all-to-all needs contiguous tensors");
        assert_eq!(counts.len(), self.size, "an all-to-all needs a count for each member");
        assert_eq!(counts.iter().sum::<usize>(), tensor.row_count(), "an all-to-all's counts must add up to the rows");
    }
}
