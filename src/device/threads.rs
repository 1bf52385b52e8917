//! How many threads a rank gets, and how CPU kernels run on them.

use std::ffi::c_void;
use std::sync::Mutex;

use super::shim;

/// Runs `work` on each item. The threads are libtorch's, so kernels and matmuls never compete for a core.
///
/// Callers cut their work into items of a fixed size, which makes sums independent of the thread count.
pub fn for_each<T: Send>(items: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
    extern "C" fn call(context: *const c_void, index: i64) {
        // SAFETY: `context` is the `task` below, which outlives the parallel loop.
        let task = unsafe { &*context.cast::<&(dyn Fn(usize) + Sync)>() };
        task(index as usize);
    }

    let items: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
    let task: &(dyn Fn(usize) + Sync) = &|index| {
        let item = items[index].lock().expect("only one thread takes an item").take();
        work(item.expect("each index comes once"));
    };
    // SAFETY: the call returns only when every task has.
    unsafe { shim::meshtune_parallel_for(items.len() as i64, call, (&raw const task).cast()) }
}

/// Yields the results of `work` in order. They are computed in batches of a few for each thread, so that they are
/// never all in memory at once.
pub fn map_in_batches<T: Send, R: Send>(
    mut items: impl Iterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> impl Iterator<Item = R> {
    const ITEMS_PER_THREAD: usize = 8;
    let next_batch = move || {
        let batch: Vec<T> = items.by_ref().take(ITEMS_PER_THREAD * count()).collect();
        let mut results: Vec<Option<R>> = batch.iter().map(|_| None).collect();
        for_each(batch.into_iter().zip(&mut results), |(item, result)| *result = Some(work(item)));
        (!results.is_empty()).then_some(results)
    };
    std::iter::from_fn(next_batch).flatten().map(|result| result.expect("every item has been worked on"))
}

pub fn count() -> usize {
    tch::get_num_threads() as usize
}

/// The CPUs that this process may run on.
pub fn allowed_cpus() -> Vec<usize> {
    // SAFETY: a `cpu_set_t` is plain bits, and the call is told its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

/// Sets libtorch's thread count to this rank's part of the CPUs that it may share with other ranks. `host_cpus` has
/// the allowed CPUs of each rank on this host.
pub fn set_count_for_rank(own_cpus: &[usize], host_cpus: &[&[usize]]) {
    // A container's quota can be far below the CPUs that it sees. It covers all the host's ranks.
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    let limit = if quota < own_cpus.len() { quota / host_cpus.len() } else { usize::MAX };
    // libtorch's own choice follows OMP_NUM_THREADS and leaves hyper-threads out.
    let threads = fair_cpu_count(own_cpus, host_cpus).min(limit).min(count());
    tch::set_num_threads(threads.max(1) as i32);
}

/// A CPU that `n` ranks may use counts as `1 / n` for each of them.
fn fair_cpu_count(own_cpus: &[usize], host_cpus: &[&[usize]]) -> usize {
    let ranks_on = |cpu: &usize| host_cpus.iter().filter(|cpus| cpus.contains(cpu)).count();
    let cpu_count: f64 = own_cpus.iter().map(|cpu| 1.0 / ranks_on(cpu) as f64).sum();
    (cpu_count + 1e-6) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_keep_the_order_and_are_computed_on_demand() {
        let items = 100 * count();
        let done = Mutex::new(0);
        let mut results = map_in_batches(0..items, |item| {
            *done.lock().unwrap() += 1;
            2 * item
        });
        assert_eq!(results.next(), Some(0));
        assert!(*done.lock().unwrap() < items / 10);
        assert!(results.eq((1..items).map(|item| 2 * item)));
    }

    #[test]
    fn ranks_divide_the_cpus_that_they_share() {
        let six = [0, 1, 2, 3, 4, 5];
        assert_eq!(fair_cpu_count(&six, &[&six]), 6);
        assert_eq!(fair_cpu_count(&six, &[&six, &six, &six]), 2);
        assert_eq!(fair_cpu_count(&six[..3], &[&six[..3], &six[3..]]), 3);
        assert_eq!(fair_cpu_count(&six[..1], &[&six[..1], &six[..1]]), 0);
    }
}
