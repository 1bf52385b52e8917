//! A back end for tests that records each call, and a replay that checks the records for deadlock.
//!
//! It moves no data but the experts' counts, since those decide the calls that follow.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use tch::{Kind, Tensor};

use super::transport::{Backend, Completion, Message, Transport};
use crate::device::TensorExt;
use crate::error::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub group: &'static str,
    pub members: Vec<usize>,
    pub operation: &'static str,
    /// The rank at the other end of a send or a receive.
    pub peer: Option<usize>,
    pub elements: usize,
    pub kind: Kind,
}

/// One rank's calls, in order. The calls of one entry progress together.
pub type Log = Vec<Vec<Call>>;

/// Lets the ranks, each on a thread of its own, see one another's counts.
#[derive(Default)]
pub struct CountBoard {
    /// What each rank has posted so far.
    by_rank: Mutex<HashMap<usize, Vec<Vec<i32>>>>,
    posted: Condvar,
}

#[derive(Clone, Default)]
pub struct Recorder {
    pub board: Arc<CountBoard>,
    pub log: Rc<RefCell<Log>>,
    /// How many calls were started and never waited for.
    pub in_flight: Rc<RefCell<usize>>,
}

struct RecordedGroup {
    recorder: Recorder,
    name: &'static str,
    members: Vec<usize>,
    index: usize,
}

impl Backend for Recorder {
    fn connect(&self, name: &'static str, members: &[usize], index: usize) -> Result<Box<dyn Transport>> {
        let group = RecordedGroup { recorder: self.clone(), name, members: members.to_vec(), index };
        let complete = group.collective("connect", &Tensor::from(0_f32));
        complete();
        Ok(Box::new(group))
    }
}

impl RecordedGroup {
    fn call(&self, operation: &'static str, peer: Option<usize>, tensor: &Tensor) -> Call {
        assert!(tensor.is_contiguous() && tensor.numel() > 0, "{operation} of {tensor:?}");
        let members = self.members.clone();
        let peer = peer.map(|index| self.members[index]);
        Call { group: self.name, members, operation, peer, elements: tensor.numel(), kind: tensor.kind() }
    }

    fn record(&self, calls: Vec<Call>) -> Completion {
        // An empty batch waits for no other rank, so there is nothing to replay.
        if !calls.is_empty() {
            self.recorder.log.borrow_mut().push(calls);
        }
        *self.recorder.in_flight.borrow_mut() += 1;
        let in_flight = self.recorder.in_flight.clone();
        Box::new(move || *in_flight.borrow_mut() -= 1)
    }

    fn gather_counts(&self, buffer: &Tensor) {
        const PATIENCE: Duration = Duration::from_secs(100);
        let parts = buffer.view([self.members.len() as i64, -1]);
        let CountBoard { by_rank, posted } = &*self.recorder.board;
        let mut by_rank = by_rank.lock().unwrap();
        let own = by_rank.entry(self.members[self.index]).or_default();
        let turn = own.len();
        own.push(Vec::try_from(parts.get(self.index as i64)).unwrap());
        posted.notify_all();
        let lacks_some = |by_rank: &mut HashMap<usize, Vec<Vec<i32>>>| {
            self.members.iter().any(|member| by_rank.get(member).is_none_or(|posts| posts.len() <= turn))
        };
        let (by_rank, waited) = posted.wait_timeout_while(by_rank, PATIENCE, lacks_some).unwrap();
        assert!(!waited.timed_out(), "one of the ranks {:?} never gathers its counts", self.members);
        for (index, member) in (0..).zip(&self.members) {
            parts.get(index).assign(&Tensor::from_slice(&by_rank[member][turn]));
        }
    }

    fn collective(&self, operation: &'static str, buffer: &Tensor) -> Completion {
        self.record(vec![self.call(operation, None, buffer)])
    }
}

impl Transport for RecordedGroup {
    fn index(&self) -> usize {
        self.index
    }

    fn all_reduce(&self, buffer: &Tensor) -> Completion {
        assert!(buffer.is_floating_point());
        self.collective("all-reduce", buffer)
    }

    fn reduce_scatter(&self, buffer: &Tensor) -> Completion {
        assert!(buffer.is_floating_point() && buffer.numel().is_multiple_of(self.members.len()));
        self.collective("reduce-scatter", buffer)
    }

    fn all_gather(&self, buffer: &Tensor) -> Completion {
        assert!(buffer.numel().is_multiple_of(self.members.len()));
        if buffer.kind() == Kind::Int {
            self.gather_counts(buffer);
        }
        self.collective("all-gather", buffer)
    }

    fn exchange(&self, sends: &[Message], receives: &[Message]) -> Completion {
        let sends = sends.iter().map(|Message { peer, tensor }| self.call("send", Some(*peer), tensor));
        let receives = receives.iter().map(|Message { peer, tensor }| self.call("receive", Some(*peer), tensor));
        self.record(sends.chain(receives).collect())
    }
}

/// Plays the ranks' logs against each other. Every call blocks until all its partners are making the matching one,
/// with the same size and type. Returns what each rank is stuck on, if any is.
pub fn play(logs: Vec<Log>) -> Result<(), String> {
    let mut queues: Vec<VecDeque<_>> = logs.into_iter().map(VecDeque::from).collect();
    while let Some(matched) = (0..queues.len()).find_map(|rank| find_match(&queues, rank)) {
        for (rank, call) in matched {
            let current = &mut queues[rank][0];
            current.remove(current.iter().position(|made| *made == call).unwrap());
            if current.is_empty() {
                queues[rank].pop_front();
            }
        }
    }
    let mut stuck = Vec::new();
    for (rank, queue) in queues.iter().enumerate() {
        if let Some(current) = queue.front() {
            stuck.push(format!("{rank}: {current:?}"));
        }
    }
    if stuck.is_empty() { Ok(()) } else { Err(stuck.join("\n")) }
}

/// Finds a send or a collective that `rank` is making and whose partners are all ready. Returns each one's rank and
/// call.
fn find_match(queues: &[VecDeque<Vec<Call>>], rank: usize) -> Option<Vec<(usize, Call)>> {
    let is_making = |rank: usize, call: &Call| queues[rank].front().is_some_and(|current| current.contains(call));
    for call in queues[rank].front()?.iter().filter(|call| call.operation != "receive") {
        let needed = match call.peer {
            Some(peer) => {
                let receive = Call { operation: "receive", peer: Some(rank), ..call.clone() };
                vec![(rank, call.clone()), (peer, receive)]
            }
            None => call.members.iter().map(|&member| (member, call.clone())).collect(),
        };
        if needed.iter().all(|(rank, call)| is_making(*rank, call)) {
            return Some(needed);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;
    use crate::comm::group::Group;
    use crate::device::{Stopwatch, TensorExt, zeros};

    const ROW_ELEMENTS: usize = 6;

    /// Makes one member's all-to-all, checks what it left in the receive buffer, and returns the member's log.
    fn record_all_to_all(members: &[usize], index: usize, sent: &[usize], received: &[usize], kind: Kind) -> Log {
        let recorder = Recorder::default();
        let exposed = Rc::new(Stopwatch::new(Device::Cpu));
        let group = Group::new(&recorder, "experts", members, members[index], exposed).unwrap();
        let total = |counts: &[usize]| counts.iter().sum::<usize>();
        let row_numbers = Tensor::arange(total(sent) as i64, (Kind::Int64, Device::Cpu)) + 1;
        let send = row_numbers.view([-1, 1, 1]).repeat([1, 2, 3]).to_kind(kind);
        let receive = zeros([total(received), 2, 3], send.options());
        group.all_to_all(&send, sent, &receive, received).wait();
        assert_eq!(*recorder.in_flight.borrow(), 0);

        // The recorder moves nothing between ranks, so only the member's own part arrives.
        let own_rows = |counts: &[usize]| total(&counts[..index])..total(&counts[..=index]);
        let expected = receive.zeros_like();
        expected.rows(own_rows(received)).assign(&send.rows(own_rows(sent)));
        assert!(receive.equal(&expected));
        recorder.log.take()
    }

    #[test]
    fn an_uneven_all_to_all_replays_only_if_both_ends_agree_on_each_count() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let size = random.usize(1..7);
            let kind = random.choice([Kind::Float, Kind::BFloat16, Kind::Int64, Kind::Uint8, Kind::Bool]).unwrap();
            let is_idle: Vec<_> = (0..size).map(|_| random.usize(..4) == 0).collect();
            let mut count = |from: usize, to: usize| if is_idle[from] || is_idle[to] { 0 } else { random.usize(..4) };
            let sent: Vec<Vec<_>> = (0..size).map(|from| (0..size).map(|to| count(from, to)).collect()).collect();
            let mut received: Vec<Vec<_>> = (0..size).map(|to| sent.iter().map(|row| row[to]).collect()).collect();
            // The members are every other rank, so that an index in the group is not a rank.
            let members: Vec<_> = (0..size).map(|index| 2 * index + 1).collect();
            let record = |received: &[Vec<usize>]| {
                let mut logs = vec![Log::new(); 2 * size];
                for (index, &rank) in members.iter().enumerate() {
                    logs[rank] = record_all_to_all(&members, index, &sent[index], &received[index], kind);
                }
                logs
            };

            let logs = record(&received);
            for (from, &rank) in members.iter().enumerate() {
                let mut elements = vec![0; size];
                for call in logs[rank].iter().flatten().filter(|call| call.operation == "send") {
                    elements[call.peer.unwrap() / 2] += call.elements;
                }
                let expected = (0..size).map(|to| if to == from { 0 } else { sent[from][to] * ROW_ELEMENTS });
                assert_eq!(elements, Vec::from_iter(expected));
            }
            assert_eq!(play(logs), Ok(()), "{sent:?}");

            if size > 1 {
                let to = random.usize(..size);
                let from = (to + random.usize(1..size)) % size;
                received[to][from] += 1;
                assert!(play(record(&received)).is_err(), "{sent:?}");
            }
        }
    }

    #[test]
    fn crossed_sends_and_unequal_sizes_are_caught() {
        let call = |operation, peer, elements| Call {
            group: "pair",
            members: vec![0, 1],
            operation,
            peer,
            elements,
            kind: Kind::Float,
        };
        let send = |peer| call("send", Some(peer), 4);
        let receive = |peer| call("receive", Some(peer), 4);
        let batched = |peer| vec![vec![send(peer), receive(peer)]];
        assert!(play(vec![batched(1), batched(0)]).is_ok());
        let send_then_receive = |peer| vec![vec![send(peer)], vec![receive(peer)]];
        assert!(play(vec![send_then_receive(1), send_then_receive(0)]).is_err());
        let all_reduce = |elements| vec![vec![call("all-reduce", None, elements)]];
        assert!(play(vec![all_reduce(4), all_reduce(5)]).is_err());
    }
}
