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

/// The results of `work` in order, computed a few for each thread at a time, so that they are never all held at once.
pub fn in_waves<T: Send, R: Send>(
    mut items: impl Iterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> impl Iterator<Item = R> {
    const ITEMS_PER_THREAD: usize = 8;
    let next_wave = move || {
        let wave = Vec::from_iter(items.by_ref().take(ITEMS_PER_THREAD * count()));
        let mut results = Vec::from_iter(wave.iter().map(|_| None));
        for_each(wave.into_iter().zip(&mut results), |(item, result)| *result = Some(work(item)));
        (!results.is_empty()).then_some(results)
    };
    std::iter::from_fn(next_wave).flatten().flatten()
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

/// Gives libtorch this rank's share of its CPUs. `host_cpus` has the allowed CPUs of each rank on this host.
pub fn take_share(own_cpus: &[usize], host_cpus: &[&[usize]]) {
    // A container's quota can be far below the CPUs that it sees. It covers all the host's ranks.
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    let limit = if quota < own_cpus.len() { quota / host_cpus.len() } else { usize::MAX };
    // libtorch's own choice follows OMP_NUM_THREADS and leaves hyper-threads out.
    let threads = fair_share(own_cpus, host_cpus).min(limit).min(count());
    tch::set_num_threads(threads.max(1) as i32);
}

fn fair_share(own_cpus: &[usize], host_cpus: &[&[usize]]) -> usize {
    let sharers = |cpu: &usize| host_cpus.iter().filter(|cpus| cpus.contains(cpu)).count();
    let share: f64 = own_cpus.iter().map(|cpu| 1.0 / sharers(cpu) as f64).sum();
    (share + 1e-6) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waves_keep_the_order_and_wait_to_be_asked_for() {
        let (items, done) = (100 * count(), Mutex::new(0));
        let mut results = in_waves(0..items, |item| {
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
        assert_eq!(fair_share(&six, &[&six]), 6);
        assert_eq!(fair_share(&six, &[&six, &six, &six]), 2);
        assert_eq!(fair_share(&six[..3], &[&six[..3], &six[3..]]), 3);
        assert_eq!(fair_share(&six[..1], &[&six[..1], &six[..1]]), 0);
    }
}
