//! Spreads rows over bins evenly, where the rows of a family that land in one bin pay for their prefix once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// A row and its weight, in tokens or in cost.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub row: usize,
    pub family: usize,
    /// The weight of the family's prefix.
    pub shared: u64,
    pub own: u64,
}

pub fn load(items: &[Item]) -> u64 {
    Bin::of(items.to_vec()).load
}

pub fn balance(items: &[Item], count: usize) -> Vec<Vec<Item>> {
    let mut families = BTreeMap::<usize, Vec<Item>>::new();
    items.iter().for_each(|&item| families.entry(item.family).or_default().push(item));
    // Each family is first cut into as few packs as its weight needs, so that its prefix lands in few bins.
    let fair = (load(items) / count as u64).max(1);
    let packs = families.into_values().flat_map(|family| {
        let pieces = ((load(&family) + fair / 2) / fair).clamp(1, family.len().min(count) as u64);
        heaviest_first(family.into_iter().map(|item| vec![item]).collect(), pieces as usize)
            .into_iter()
            .map(|bin| bin.items)
    });
    let mut bins = heaviest_first(packs.collect(), count);
    while even_out(&mut bins, fair) {}
    bins.into_iter().map(|bin| bin.items).collect()
}

#[derive(Clone, Default)]
struct Bin {
    items: Vec<Item>,
    /// How many rows of each family are here.
    members: BTreeMap<usize, usize>,
    load: u64,
}

impl Bin {
    fn of(items: Vec<Item>) -> Self {
        let mut bin = Self::default();
        items.into_iter().for_each(|item| bin.add(item));
        bin
    }

    /// What the load would be with one row gone and another come.
    fn load_after(&self, gone: Option<&Item>, come: Option<&Item>) -> u64 {
        let kin = gone.zip(come).is_some_and(|(gone, come)| gone.family == come.family);
        let weight = |item: &Item, alone_at: usize| {
            let alone = !kin && self.members.get(&item.family).copied().unwrap_or(0) == alone_at;
            item.own + if alone { item.shared } else { 0 }
        };
        self.load + come.map_or(0, |item| weight(item, 0)) - gone.map_or(0, |item| weight(item, 1))
    }

    fn add(&mut self, item: Item) {
        self.load = self.load_after(None, Some(&item));
        *self.members.entry(item.family).or_default() += 1;
        self.items.push(item);
    }

    fn remove(&mut self, index: usize) -> Item {
        let item = self.items.swap_remove(index);
        self.load = self.load_after(Some(&item), None);
        *self.members.entry(item.family).or_default() -= 1;
        item
    }
}

/// Gives each pack, the heaviest first, to the lightest bin.
fn heaviest_first(mut packs: Vec<Vec<Item>>, count: usize) -> Vec<Bin> {
    packs.sort_by_cached_key(|pack| Reverse(load(pack)));
    let mut bins = vec![Bin::default(); count];
    let mut lightest: BinaryHeap<_> = (0..count).map(|index| Reverse((0, index))).collect();
    for pack in packs {
        let Reverse((_, index)) = lightest.pop().expect("there is at least one bin");
        pack.into_iter().for_each(|item| bins[index].add(item));
        lightest.push(Reverse((bins[index].load, index)));
    }
    bins
}

/// Moves or swaps one row between the heaviest bin and the lightest, if that helps.
fn even_out(bins: &mut [Bin], fair: u64) -> bool {
    let by_load = || (0..bins.len()).map(|index| (bins[index].load, index));
    let (Some((most, heavy)), Some((least, light))) = (by_load().max(), by_load().min()) else { return false };
    if most - least <= fair / 200 {
        return false;
    }
    let (from, to) = (&bins[heavy], &bins[light]);
    let trade = |given: usize, taken: Option<usize>| {
        let (gone, come) = (Some(&from.items[given]), taken.map(|index| &to.items[index]));
        (from.load_after(gone, come).max(to.load_after(come, gone)), given, taken)
    };
    let helps = |(worse_load, ..): &(u64, usize, Option<usize>)| *worse_load < most;
    let moves = (0..from.items.len()).map(|given| trade(given, None));
    let swaps = (0..from.items.len()).flat_map(|given| (0..to.items.len()).map(move |taken| trade(given, Some(taken))));
    let Some((_, given, taken)) = moves.min().filter(helps).or_else(|| swaps.min().filter(helps)) else { return false };
    let (given, taken) = (bins[heavy].remove(given), taken.map(|index| bins[light].remove(index)));
    bins[light].add(given);
    taken.into_iter().for_each(|item| bins[heavy].add(item));
    true
}
