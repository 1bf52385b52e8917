//! Pipeline schedules, as pure functions to each rank's list of actions.
//!
//! All ranks are played forward in ticks. In a tick a rank does the most urgent task whose input it has, and after
//! the tick the results move, each rank's sends and receives as one exchange. Both ends of a transfer list it after
//! the same tick, so no list can deadlock, even where a send blocks.

use std::collections::HashSet;

use crate::mesh::runs;

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub ranks: usize,
    /// Stages on each rank. More than one interleaves them.
    pub chunks: usize,
    /// Weight gradients are a task of their own, which fills the time that a rank would wait.
    pub splits_backward: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Forward,
    Backward,
    Weights,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub phase: Phase,
    pub stage: usize,
    pub micro_batch: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Run(Task),
    /// Each transfer is a peer, and the task whose input moves.
    Exchange {
        sends: Vec<(usize, Task)>,
        receives: Vec<(usize, Task)>,
    },
}

/// How far one rank has come through each phase's tasks.
#[derive(Clone, Copy, Default)]
struct Done {
    forward: usize,
    backward: usize,
    weights: usize,
}

impl Schedule {
    pub fn stages(&self) -> usize {
        self.ranks * self.chunks
    }

    /// The task on the next stage, or on the one before, that takes this one's result.
    pub fn consumer(&self, task: Task) -> Option<Task> {
        let stage = match task.phase {
            Phase::Forward => Some(task.stage + 1).filter(|&next| next < self.stages()),
            Phase::Backward => task.stage.checked_sub(1),
            Phase::Weights => None,
        };
        stage.map(|stage| Task { stage, ..task })
    }

    /// The most forward passes of one stage each that a rank holds activations for, waiting for their backward.
    pub fn max_in_flight(&self, rank: usize) -> usize {
        let later_ranks = self.ranks - 1 - rank;
        if self.chunks == 1 { later_ranks + 1 } else { 2 * later_ranks + (self.chunks - 1) * self.ranks + 1 }
    }

    /// A rank's tasks of one phase, in order: as many micro-batches as there are ranks go through each chunk in turn.
    fn tasks(&self, rank: usize, phase: Phase, micro_batches: usize) -> Vec<Task> {
        let chunk = |turn: usize| if phase == Phase::Forward { turn } else { self.chunks - 1 - turn };
        let rounds =
            runs(micro_batches, self.ranks).flat_map(|round| (0..self.chunks).map(move |turn| (round.clone(), turn)));
        rounds
            .flat_map(|(round, turn)| {
                round.map(move |micro_batch| Task { phase, stage: chunk(turn) * self.ranks + rank, micro_batch })
            })
            .collect()
    }

    /// Every rank's actions. Without `backward`, only forward passes.
    pub fn actions(&self, micro_batches: usize, backward: bool) -> Vec<Vec<Action>> {
        let queue = |rank, phase, wanted| self.tasks(rank, phase, if wanted { micro_batches } else { 0 });
        let phases =
            [(Phase::Forward, true), (Phase::Backward, backward), (Phase::Weights, backward && self.splits_backward)];
        let queues: Vec<_> =
            (0..self.ranks).map(|rank| phases.map(|(phase, wanted)| queue(rank, phase, wanted))).collect();
        let first_tasks = (0..micro_batches).map(|micro_batch| Task { phase: Phase::Forward, stage: 0, micro_batch });
        let mut ready: HashSet<_> = first_tasks.collect();
        let (mut done, mut actions) = (vec![Done::default(); self.ranks], vec![Vec::new(); self.ranks]);
        loop {
            let tick: Vec<_> = (0..self.ranks)
                .filter_map(|rank| Some((rank, self.pick(rank, &queues[rank], &mut done[rank], &ready)?)))
                .collect();
            if tick.is_empty() {
                let is_complete = |(done, queues): (&Done, &[Vec<Task>; 3])| {
                    [done.forward, done.backward, done.weights] == queues.each_ref().map(Vec::len)
                };
                assert!(
                    done.iter().zip(&queues).all(is_complete),
                    "{self:?} is stuck with {micro_batches} micro-batches"
                );
                return actions;
            }
            let mut transfers = vec![(Vec::new(), Vec::new()); self.ranks];
            for (rank, task) in tick {
                actions[rank].push(Action::Run(task));
                match self.consumer(task) {
                    Some(consumer) => {
                        ready.insert(consumer);
                        let peer = consumer.stage % self.ranks;
                        if peer != rank {
                            transfers[rank].0.push((peer, consumer));
                            transfers[peer].1.push((rank, consumer));
                        }
                    }
                    None if task.phase == Phase::Forward => drop(ready.insert(Task { phase: Phase::Backward, ..task })),
                    None => {}
                }
            }
            for (list, (sends, receives)) in actions.iter_mut().zip(transfers) {
                if !sends.is_empty() || !receives.is_empty() {
                    list.push(Action::Exchange { sends, receives });
                }
            }
        }
    }

    /// A rank runs as far ahead as its memory allows, to keep the later stages fed. Then backward passes make room,
    /// and weight gradients take what time is left.
    fn pick(
        &self,
        rank: usize,
        [forward, backward, weights]: &[Vec<Task>; 3],
        done: &mut Done,
        ready: &HashSet<Task>,
    ) -> Option<Task> {
        let next = |queue: &[Task], done: usize| queue.get(done).copied().filter(|task| ready.contains(task));
        let has_room = backward.is_empty() || done.forward - done.backward < self.max_in_flight(rank);
        // Putting weight gradients off may cost a rank as much memory as the first rank needs anyway.
        let may_put_off = weights.is_empty() || done.forward - done.weights < self.max_in_flight(0);
        let (task, count) = match (next(forward, done.forward), next(backward, done.backward)) {
            (Some(task), _) if has_room && may_put_off => (task, &mut done.forward),
            (_, Some(task)) => (task, &mut done.backward),
            _ if done.weights < done.backward => (*weights.get(done.weights)?, &mut done.weights),
            _ => return None,
        };
        *count += 1;
        Some(task)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    /// Plays the lists with blocking sends, a unit of time for each task and none for a transfer. Checks that each
    /// task has its input, and returns the tasks that ran and the share of the time that the ranks were idle.
    fn play(schedule: Schedule, mut lists: Vec<Vec<Action>>) -> (Vec<Task>, f64) {
        lists.iter_mut().for_each(|list| list.reverse());
        let (mut clocks, mut ran) = (vec![0; schedule.ranks], Vec::new());
        let mut holder = HashMap::new();
        let mut progressed = true;
        while std::mem::take(&mut progressed) {
            for rank in 0..schedule.ranks {
                match lists[rank].last().cloned() {
                    Some(Action::Run(task)) => {
                        let earlier = match task.phase {
                            Phase::Forward => true,
                            Phase::Backward => ran.contains(&Task { phase: Phase::Forward, ..task }),
                            Phase::Weights => ran.contains(&Task { phase: Phase::Backward, ..task }),
                        };
                        let has_producer = task.phase != Phase::Weights
                            && task.stage != if task.phase == Phase::Forward { 0 } else { schedule.stages() - 1 };
                        assert!(
                            earlier && task.stage % schedule.ranks == rank && (!has_producer || holder[&task] == rank),
                            "{task:?}"
                        );
                        holder.extend(schedule.consumer(task).map(|consumer| (consumer, rank)));
                        ran.push(task);
                        clocks[rank] += 1;
                    }
                    Some(Action::Exchange { sends, receives }) if sends.is_empty() && receives.is_empty() => {}
                    Some(Action::Exchange { sends, .. }) => {
                        for (peer, task) in sends {
                            let Some(Action::Exchange { receives, .. }) = lists[peer].last_mut() else { continue };
                            let Some(place) = receives.iter().position(|receive| *receive == (rank, task)) else {
                                continue;
                            };
                            receives.remove(place);
                            if let Some(Action::Exchange { sends, .. }) = lists[rank].last_mut() {
                                sends.retain(|send| *send != (peer, task));
                            }
                            assert_eq!(holder.insert(task, peer), Some(rank));
                            let met = std::cmp::max(clocks[rank], clocks[peer]);
                            (clocks[rank], clocks[peer], progressed) = (met, met, true);
                        }
                        continue;
                    }
                    None => continue,
                }
                lists[rank].pop();
                progressed = true;
            }
        }
        assert!(lists.iter().all(Vec::is_empty), "deadlock in {schedule:?}");
        let idle = 1.0 - ran.len() as f64 / (schedule.ranks * clocks.iter().max().unwrap()) as f64;
        (ran, idle)
    }

    #[test]
    fn every_schedule_runs_each_task_once_within_its_memory() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..600 {
            let (chunks, splits_backward) =
                [(1, false), (1, true), (2, false), (3, false), (4, false)][random.usize(..5)];
            let schedule = Schedule { ranks: random.usize(1..9), chunks, splits_backward };
            let (micro_batches, backward) = (random.usize(1..20), random.u8(..4) > 0);
            let (ran, _) = play(schedule, schedule.actions(micro_batches, backward));
            let phases = if backward { 2 + usize::from(splits_backward) } else { 1 };
            assert_eq!(ran.len(), phases * micro_batches * schedule.stages(), "{schedule:?} with {micro_batches}");
            assert_eq!(ran.iter().collect::<HashSet<_>>().len(), ran.len());

            let mut held = vec![0; schedule.ranks];
            for task in ran.iter().filter(|task| backward && task.phase != Phase::Weights) {
                let rank = task.stage % schedule.ranks;
                held[rank] = if task.phase == Phase::Forward { held[rank] + 1 } else { held[rank] - 1 };
                assert!(held[rank] <= schedule.max_in_flight(rank));
            }
        }
    }

    #[test]
    fn four_stages_and_sixteen_micro_batches_idle_no_more_than_theory_says() {
        for (chunks, splits_backward, idle) in [(1, false, 3.0 / 19.0), (2, false, 3.0 / 35.0), (1, true, 3.0 / 51.0)] {
            let schedule = Schedule { ranks: 4, chunks, splits_backward };
            let (_, got) = play(schedule, schedule.actions(16, true));
            assert!((got - idle).abs() < 1e-9, "{schedule:?} idles {got}");
        }
    }
}
