//! Splits examples into partitions of about equal load. A partition is a rank's examples, or a micro-batch's.
//!
//! Examples of one prefix group that land in the same partition count their prefix only once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Balancing stops once the heaviest and the lightest partition differ by at most the mean load over this number.
const TOLERANCE_DIVISOR: u128 = 200;

/// An example and its load, which is measured either in tokens or in multiply-adds.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub example: usize,
    /// Examples of the same group share a prefix.
    pub group: usize,
    /// The load of the group's prefix.
    pub prefix: u128,
    /// The load of the rest of the example.
    pub suffix: u128,
}

impl Item {
    /// The load of the example if it shared its prefix with no other.
    pub fn unshared_load(&self) -> u128 {
        self.prefix + self.suffix
    }
}

/// The load of these items in one partition.
pub fn load(items: &[Item]) -> u128 {
    let mut partition = Partition::default();
    for &item in items {
        partition.add(item);
    }
    partition.load
}

/// Splits `items` into `count` partitions, of which some may be empty.
pub fn balance(items: &[Item], count: usize) -> Vec<Vec<Item>> {
    let mut groups = BTreeMap::<usize, Vec<Item>>::new();
    for &item in items {
        groups.entry(item.group).or_default().push(item);
    }
    let mean_load = (load(items) / count as u128).max(1);

    // Each group is first cut into as few chunks as its load needs, so that its prefix lands in few partitions.
    let mut chunks = Vec::new();
    for group in groups.into_values() {
        let max_chunks = group.len().min(count) as u128;
        let chunk_count = ((load(&group) + mean_load / 2) / mean_load).clamp(1, max_chunks);
        for chunk in assign_heaviest_first(one_per_partition(&group), chunk_count as usize) {
            chunks.push(chunk.items);
        }
    }

    let mut partitions = assign_heaviest_first(chunks, count);
    while improve_balance(&mut partitions, mean_load) {}
    partitions.into_iter().map(|partition| partition.items).collect()
}

pub fn one_per_partition(items: &[Item]) -> Vec<Vec<Item>> {
    items.iter().map(|&item| vec![item]).collect()
}

#[derive(Clone, Default)]
struct Partition {
    items: Vec<Item>,
    items_by_group: BTreeMap<usize, usize>,
    load: u128,
}

impl Partition {
    fn items_in_group(&self, group: usize) -> usize {
        self.items_by_group.get(&group).copied().unwrap_or(0)
    }

    /// What the load would be with one item removed and another added.
    fn load_after(&self, removed: Option<&Item>, added: Option<&Item>) -> u128 {
        // A prefix arrives with its group's first item and leaves with its last, so a swap within a group keeps it.
        let is_same_group = matches!((removed, added), (Some(removed), Some(added)) if removed.group == added.group);
        let mut load = self.load;
        if let Some(item) = added {
            let is_first = !is_same_group && self.items_in_group(item.group) == 0;
            load += if is_first { item.unshared_load() } else { item.suffix };
        }
        if let Some(item) = removed {
            let is_last = !is_same_group && self.items_in_group(item.group) == 1;
            load -= if is_last { item.unshared_load() } else { item.suffix };
        }
        load
    }

    fn add(&mut self, item: Item) {
        self.load = self.load_after(None, Some(&item));
        *self.items_by_group.entry(item.group).or_default() += 1;
        self.items.push(item);
    }

    fn remove(&mut self, index: usize) -> Item {
        let item = self.items.swap_remove(index);
        self.load = self.load_after(Some(&item), None);
        *self.items_by_group.entry(item.group).or_default() -= 1;
        item
    }
}

/// Assigns each chunk, the heaviest first, to the partition that is the lightest so far.
fn assign_heaviest_first(mut chunks: Vec<Vec<Item>>, count: usize) -> Vec<Partition> {
    chunks.sort_by_cached_key(|chunk| Reverse(load(chunk)));
    let mut partitions = vec![Partition::default(); count];
    let mut lightest_first: BinaryHeap<_> = (0..count).map(|index| Reverse((0, index))).collect();
    for chunk in chunks {
        let Reverse((_, index)) = lightest_first.pop().expect("there is at least one partition");
        for item in chunk {
            partitions[index].add(item);
        }
        lightest_first.push(Reverse((partitions[index].load, index)));
    }
    partitions
}

/// A move of one item from the heaviest partition to the lightest, or a swap of two. The best one compares lowest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Transfer {
    /// The larger of the two partitions' loads afterwards.
    max_load: u128,
    /// The index of the item that leaves the heaviest partition.
    from_heaviest: usize,
    /// In a swap, the index of the item that leaves the lightest partition.
    from_lightest: Option<usize>,
}

/// Moves or swaps one item between the heaviest partition and the lightest. Returns false if none needs to or can help.
fn improve_balance(partitions: &mut [Partition], mean_load: u128) -> bool {
    let by_load = |&index: &usize| (partitions[index].load, index);
    let Some(heaviest) = (0..partitions.len()).max_by_key(by_load) else { return false };
    let Some(lightest) = (0..partitions.len()).min_by_key(by_load) else { return false };
    if partitions[heaviest].load - partitions[lightest].load <= mean_load / TOLERANCE_DIVISOR {
        return false;
    }
    let Some(transfer) = best_transfer(&partitions[heaviest], &partitions[lightest]) else { return false };
    let from_heaviest = partitions[heaviest].remove(transfer.from_heaviest);
    if let Some(index) = transfer.from_lightest {
        let from_lightest = partitions[lightest].remove(index);
        partitions[heaviest].add(from_lightest);
    }
    partitions[lightest].add(from_heaviest);
    true
}

/// The best move that lowers the larger load, or else the best such swap.
fn best_transfer(heaviest: &Partition, lightest: &Partition) -> Option<Transfer> {
    let transfer = |from_heaviest: usize, from_lightest: Option<usize>| {
        let sent = Some(&heaviest.items[from_heaviest]);
        let returned = from_lightest.map(|index| &lightest.items[index]);
        let max_load = heaviest.load_after(sent, returned).max(lightest.load_after(returned, sent));
        Transfer { max_load, from_heaviest, from_lightest }
    };
    let best_move = (0..heaviest.items.len()).map(|index| transfer(index, None)).min()?;
    if best_move.max_load < heaviest.load {
        return Some(best_move);
    }
    let swaps_of = |index| (0..lightest.items.len()).map(move |other| transfer(index, Some(other)));
    let best_swap = (0..heaviest.items.len()).flat_map(swaps_of).min()?;
    (best_swap.max_load < heaviest.load).then_some(best_swap)
}
