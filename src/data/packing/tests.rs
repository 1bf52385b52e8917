use super::*;

const BY_TOKENS: Cost = Cost { per_token: 1, per_token_pair: 0, per_label: 0 };

fn packer(ranks: usize, token_budget: usize) -> Packer {
    Packer { ranks, token_budget, min_micro_batches: 1, share_prefixes: true, cost: BY_TOKENS }
}

/// `prefix` unlabelled copies of `family`, then random tokens of which some are labels.
fn row(random: &mut fastrand::Rng, family: u32, prefix: usize, rest: usize) -> Row {
    let tokens = std::iter::repeat_n(family, prefix).chain((0..rest).map(|_| random.u32(10..1000))).collect();
    let mut mask: Vec<_> = (0..prefix + rest).map(|at| u8::from(at > prefix && random.bool())).collect();
    mask[prefix + random.usize(1..rest)] = 1;
    Row { tokens, mask }
}

fn computed(deal: &PackedStep) -> usize {
    deal.micro_batches.iter().map(|batch| batch.tokens.len()).sum()
}

/// Each label with all that its predicting token sees.
fn predictions(batch: &MicroBatch) -> impl Iterator<Item = Vec<u32>> {
    batch.labelled.iter().zip(&batch.targets).map(|(&at, &target)| {
        let segment = batch.segments.iter().find(|segment| segment.tokens.contains(&at)).unwrap();
        let seen: Vec<_> = segment.prefix.clone().chain(segment.tokens.start..=at).collect();
        assert!(seen.iter().map(|&token| batch.positions[token]).eq(0..seen.len()));
        seen.into_iter().map(|token| batch.tokens[token]).chain([target]).collect()
    })
}

#[test]
fn any_deal_predicts_each_label_once_from_its_own_row() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..400 {
        let shapes: Vec<_> =
            (0..random.usize(1..25)).map(|_| (random.u32(..3), 10 * random.usize(..4), random.usize(2..40))).collect();
        let rows: Vec<_> =
            shapes.into_iter().map(|(family, prefix, rest)| row(&mut random, family, prefix, rest)).collect();
        let packer = Packer {
            min_micro_batches: random.usize(1..5),
            share_prefixes: random.bool(),
            ..packer(random.usize(1..6), random.usize(1..200))
        };
        let deals: Vec<_> = (0..packer.ranks).map(|rank| packer.pack(&rows, rank)).collect();

        let count = deals[0].micro_batches.len();
        assert!(count >= packer.min_micro_batches.min(rows.len().div_ceil(packer.ranks)));
        assert!(deals.iter().all(|deal| deal.micro_batches.len() == count));
        let batches = || deals.iter().flat_map(|deal| &deal.micro_batches);
        assert!(batches().all(|batch| batch.tokens.len() <= packer.token_budget || batch.segments.len() == 1));
        assert!(
            packer.share_prefixes
                || batches().flat_map(|batch| &batch.segments).all(|segment| segment.prefix.is_empty())
        );

        let mut got: Vec<_> = batches().flat_map(predictions).collect();
        let labels = |row: &Row| {
            (0..row.mask.len()).filter(|&at| row.mask[at] == 1).map(|at| row.tokens[..=at].to_vec()).collect::<Vec<_>>()
        };
        let mut want: Vec<_> = rows.iter().flat_map(labels).collect();
        got.sort();
        want.sort();
        assert_eq!((deals[0].label_tokens, got), (want.len(), want));
    }
}

#[test]
fn ranks_get_even_shares() {
    let mut random = fastrand::Rng::with_seed(5);
    let rows: Vec<_> = (0..64).map(|index| row(&mut random, 0, 0, 20 + 7 * index)).collect();
    let loads: Vec<_> = (0..4).map(|rank| computed(&packer(4, 1000).pack(&rows, rank))).collect();
    assert!(*loads.iter().max().unwrap() as f64 <= 1.01 * *loads.iter().min().unwrap() as f64, "{loads:?}");
}

#[test]
fn the_copies_of_a_long_prefix_are_bounded() {
    let mut random = fastrand::Rng::with_seed(10);
    let rows: Vec<_> = (0..100).map(|_| row(&mut random, 0, 500, 4)).collect();
    let batches = packer(1, 1000).pack(&rows, 0).micro_batches;
    let rows_in = |batch: &MicroBatch| batch.segments.iter().filter(|segment| segment.prefix.len() == 500).count();
    assert_eq!((batches.len(), batches.iter().map(rows_in).max()), (7, Some(15)));
}

#[test]
fn interleaved_families_are_brought_together() {
    let mut random = fastrand::Rng::with_seed(6);
    let rows: Vec<_> = (0..24).map(|index| row(&mut random, index % 4, 500, 20)).collect();
    let own: usize = rows.iter().map(|row| computed_length(row) - 500).sum();
    for (ranks, budget) in [(1, 4096), (1, 700), (2, 1400), (4, 700)] {
        let total: usize = (0..ranks).map(|rank| computed(&packer(ranks, budget).pack(&rows, rank))).sum();
        assert_eq!(total, 4 * 500 + own, "{ranks} ranks, budget {budget}");
    }
}
